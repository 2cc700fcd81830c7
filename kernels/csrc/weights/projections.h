// Dense products.
#pragma once

#include <span>

#include "core/cpu.h"

namespace moeray {

// Up to this many, threads may share a panel's columns: alike for a step with drafts and without.
constexpr int kSlicedTokens = kRewindTokens;

struct Projection {
  Matrix matrix;
  Rows<float> out;
};

// out = x @ matrix.T, for each.
void project(Cpu& cpu, Rows<float> x, std::span<const Projection> projections);

// Each head of x, for at most kGroupTokens tokens, times its own rows of the matrix.
void project_heads(Cpu& cpu, Heads x, const Matrix& matrix, Heads out);

// The same for any number of tokens, shared out by panel: for heads that are few or large.
void project_groups(Cpu& cpu, Heads x, const Matrix& matrix, Heads out);

// Where a panel's result will go, fetched while it is computed.
inline void prefetch_row(const float* row) {
  __builtin_prefetch(row, 1, 2);
  __builtin_prefetch(row + 16, 1, 2);
}

// The size of the fewest equal groups that hold `tokens`.
inline int group_size(int tokens) {
  return tokens ? ceil_div(tokens, ceil_div(tokens, kGroupTokens)) : 1;
}

}  // namespace moeray

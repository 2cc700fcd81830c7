// Attention straight from the KV cache's pages.
#pragma once

#include <span>
#include <vector>

#include "cache.h"

namespace moeray {

// Adjacent tokens of one sequence.
struct Piece {
  int first_token;
  int tokens;
  int first_position;
  const int32_t* pages;

  int length() const { return first_position + tokens; }
};

struct Batch {
  std::span<const int32_t> positions;
  std::span<const int32_t> owners;
  Rows<int32_t> page_table;

  // Checks every page that the tokens reach.
  std::vector<Piece> pieces(const Cache& cache) const;
};

void store(Cpu& cpu, Rows<float> x, const Batch& batch, const Cache& cache);

// Key head h starts at h * queries.dims of a cached row, and its values `values_at` further on.
struct KeyHeads {
  int count;
  int values_at;
};

void attend_pages(Cpu& cpu, Heads queries, const Cache& cache, KeyHeads key_heads,
                  std::span<const Piece> pieces, float scale, Heads out);

void attend_grouped(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch, float scale,
                    Heads out);

}  // namespace moeray

// State of a fixed size for each sequence. kernels/ops.py says how a step may use it.
#pragma once

#include <span>
#include <vector>

#include "core/cpu.h"

namespace moeray {

constexpr int kRingRows = 2 * kRewindTokens;

// A step's adjacent tokens that have one slot.
struct Run {
  int first_token, tokens;
  int start, slot;

  int stop() const { return start + tokens; }
  int token_at(int position) const { return first_token + position - start; }
};

struct SlotBatch {
  std::span<const int32_t> positions, slots, snapshots;  // by token

  // Checks every slot that the tokens name.
  std::vector<Run> runs(int slot_count) const;
};

// [slots][rows][dims] floats. Only a slot's own values need be adjacent.
struct Slots {
  float* data;
  int count, rows, dims;
  ptrdiff_t stride;

  float* at(ptrdiff_t slot, ptrdiff_t row) const { return data + slot * stride + row * dims; }
};

}  // namespace moeray

// The KV cache's pages, in either element type. kernels/kv.py describes both.
#pragma once

#include <span>

#include "core/cpu.h"

namespace moeray {

// Where one head's keys and values lie in a cached row. The values may be the keys' first part.
struct Columns {
  int keys_at, key_dims;
  int values_at, value_dims;
};

// [pages][rows][dims] values, of one kind. Where a row stands for several tokens, the positions
// and places below count rows, and runs of kPageTokens rows.
struct Cache {
  uint16_t* data;  // bfloat16, or null
  int pages;
  int dims;
  ByteGroup* groups = nullptr;
  int rows = kPageTokens;

  int tokens_per_row() const { return kPageTokens / rows; }

  void write(size_t page, int row, const float* values) const;

  // A sequence's page as bfloat16, until this thread's next read. The sequence has `length`
  // tokens, and the page at `next_place` is read next, if it has one there.
  Keys read(const Kernels& kernels, const int32_t* sequence, int place, int length, int next_place,
            Columns columns) const;

  // The same, for a sequence of just these positions.
  Keys gather(const Kernels& kernels, const int32_t* sequence, std::span<const int32_t> positions,
              int place, Columns columns) const;
};

}  // namespace moeray

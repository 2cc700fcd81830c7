// Attention over a sliding window, and in the same softmax over compressed rows.
#pragma once

#include "attention/paged.h"
#include "recurrent/slots.h"

namespace moeray {

// kernels/ops.py describes both.
struct SlidingWindow {
  Rows<float> rows;
  Slots ring;
  int size, first;
};

struct CompressedRows {
  Cache cache{};
  int group = 0;           // 0 if there are none
  Rows<int32_t> chosen{};  // null if a token sees all
};

void attend_window(Cpu& cpu, Heads queries, const SlidingWindow& window,
                   const CompressedRows& compressed, const Batch& batch, const SlotBatch& slots,
                   Sinks sinks, float scale, Heads out);

}  // namespace moeray

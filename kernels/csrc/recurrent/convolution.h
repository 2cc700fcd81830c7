// A causal convolution of each channel by itself.
#pragma once

#include "recurrent/slots.h"

namespace moeray {

// `history` is a ring: a position's input lies in row position % kRingRows.
void convolve(Cpu& cpu, Rows<float> x, Rows<float> taps, int dilation, bool silu,
              const Slots& history, const SlotBatch& batch, Rows<float> out);

}  // namespace moeray

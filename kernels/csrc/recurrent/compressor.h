// Turns each group of tokens into one row. kernels/ops.py says how.
#pragma once

#include "recurrent/slots.h"

namespace moeray {

void compress(Cpu& cpu, Rows<float> x, Rows<float> biases, const Slots& history,
              const SlotBatch& batch, Rows<float> out);

}  // namespace moeray

// Residual streams that mix with each other: manifold-constrained hyper-connections.
// kernels/ops.py says what each does.
#pragma once

#include <span>

#include "core/cpu.h"

namespace moeray {

constexpr int kMostStreams = 4;

struct StreamWeighing {
  std::span<const float> scales, biases;
  int rounds;
  float eps, norm_eps;
};

void weigh_streams(Cpu& cpu, Heads streams, Heads products, const StreamWeighing& how,
                   Rows<float> out);
// `mixes` may have no values.
void read_streams(Cpu& cpu, Heads streams, Rows<float> reads, Rows<float> mixes, Rows<float> out);

}  // namespace moeray

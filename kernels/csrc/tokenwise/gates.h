// Gates, and the residual streams that are read and written through them. kernels/ops.py says what
// each does.
#pragma once

#include <span>

#include "core/cpu.h"

namespace moeray {

void gate(Cpu& cpu, Rows<float> gates, bool silu, Rows<float> x);
void gelu(Cpu& cpu, Rows<float> x, bool exact);
void gate_by_dot(Cpu& cpu, Rows<float> hidden, std::span<const float> weight, Rows<float> x);
void gate_by_match(Cpu& cpu, Heads keys, Heads queries, Rows<float> value, Heads out);
void sum_streams(Cpu& cpu, Heads streams, Rows<float> out);
void add_to_streams(Cpu& cpu, Rows<float> x, Rows<float> gates, Heads streams);

}  // namespace moeray

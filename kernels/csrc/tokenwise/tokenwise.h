// The small operations that treat each token alone. kernels/ops.py says what each does.
#pragma once

#include <span>

#include "core/cpu.h"

namespace moeray {

struct Router {
  enum Scoring { kSoftmax, kSigmoid, kRootOfSoftplus } scoring;
  bool normalize;
  float scale;
  int groups, kept_groups, group_best;
};

float dot(const float* x, const float* y, int count);

void embed(Cpu& cpu, const Matrix& table, std::span<const int32_t> tokens, float scale,
           Rows<float> out);
void gather(Cpu& cpu, Rows<float> x, std::span<const int32_t> rows, Rows<float> out);
void copy(Cpu& cpu, Rows<float> x, Rows<float> out);
void add(Cpu& cpu, Rows<float> x, float scale, Rows<float> out);
void add_bias(Cpu& cpu, std::span<const float> bias, Rows<float> out);
void rms_norm(Cpu& cpu, Rows<float> x, std::span<const float> weight, float eps, Rows<float> out);
void rotate(Cpu& cpu, Heads x, Rows<float> cos_sin, bool adjacent_pairs);
void route(Cpu& cpu, Rows<float> logits, std::span<const float> bias, const Router& router,
           Rows<int32_t> ids, Rows<float> weights);
void route_by_token(Cpu& cpu, Rows<float> logits, Rows<float> table,
                    std::span<const int32_t> tokens, const Router& router, Rows<int32_t> ids,
                    Rows<float> weights);
void add_rows(Cpu& cpu, Rows<float> table, Rows<int32_t> ids, Rows<float> weights, Rows<float> out);
void defer(Cpu& cpu, Rows<float> weights, int count, Rows<int32_t> ids, Rows<int32_t> late);

}  // namespace moeray

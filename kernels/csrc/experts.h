// The fused feed-forward: group by expert, gate and up, activation, down, combine.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "cpu.h"

namespace moeray {

// Or a slice of one's intermediate dimension, which may be empty.
struct Expert {
  Matrix gate, up, down;

  void check(int width) const;
};

struct Routed {
  Rows<float> hidden;   // [tokens, width]
  Rows<int32_t> ids;    // [tokens, active]; a negative one is skipped
  Rows<float> weights;  // [tokens, active]
};

// One expert worker's share of the model.
struct Shard {
  int width;
  std::map<int, std::vector<Expert>> layers;

  // out = the weighted sum of each token's experts, added in the order of their ids.
  void compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out) const;
};

// out = down(silu(gate(x)) * up(x))
void mlp(Cpu& cpu, const Expert& expert, Rows<float> x, Rows<float> out);

}  // namespace moeray

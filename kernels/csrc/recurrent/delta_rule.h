// The gated delta rule. kernels/ops.py has its equations.
//
// A head's matrix advances a whole chunk of kRewindTokens at a time, at fixed positions. The tokens
// since then are in a log, by position, so a step that does not count needs no undoing, and most
// decode steps only read the matrix.
#pragma once

#include "recurrent/slots.h"

namespace moeray {

struct DeltaState {
  Slots matrices;  // [heads] x [dims / 32][dims][32]: by panels of value columns, then by key
  Slots folded;    // [heads] x [dims / 32]: the position that each panel has reached
  Slots log;       // [heads] x [kRingRows][DeltaChunk::stride]
};

struct DeltaInputs {
  Heads queries, keys, values;
  Rows<float> rates, decays;  // as projected
  std::span<const float> decay_scales, decay_biases;
  bool tiled;         // value head j reads key head j % key heads, and not j / (values to a key)
  float decay_floor;  // if not 0, each key channel has a decay of its own

  bool by_channel() const { return decay_floor != 0; }
};

void delta_rule(Cpu& cpu, const DeltaInputs& x, const DeltaState& state, const SlotBatch& batch,
                Heads out);

}  // namespace moeray

// Multi-head latent attention.
#pragma once

#include "paged.h"

namespace moeray {

// kernels/ops.py describes the matrices.
struct LatentMatrices {
  Matrix absorb, value, expand;
};

void attend_latent(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                   const Batch& batch, float scale, Heads out);

}  // namespace moeray

// Multi-head latent attention.
#pragma once

#include "attention/paged.h"

namespace moeray {

// kernels/ops.py describes the matrices.
struct LatentMatrices {
  Matrix absorb, value, expand;
};

void attend_latent(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                   const Batch& batch, float scale, Heads out);

// The same, but a token sees only the positions in its row of `chosen`.
void attend_sparse(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                   const Batch& batch, Rows<int32_t> chosen, int group, float scale, Heads out);

}  // namespace moeray

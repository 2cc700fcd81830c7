// Sparse attention's indexer, which chooses the positions that a token attends to.
#pragma once

#include "attention/paged.h"

namespace moeray {

void layer_norm(Cpu& cpu, Rows<float> x, std::span<const float> weight, std::span<const float> bias,
                float eps, Rows<float> out);

// kernels/ops.py says what the scores are.
void choose(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache, const Batch& batch,
            Rows<int32_t> chosen);

struct Blocks {
  Rows<int32_t> chosen{};
  int size = 0;  // rows; 0 if there are no blocks
};

void choose_rows(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache,
                 const Batch& batch, Rows<int32_t> chosen, const Blocks& among);

void choose_blocks(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache,
                   const Batch& batch, const Blocks& blocks);

}  // namespace moeray

// AVX-512 with bfloat16 dot products, which are twice as fast as float32 on Zen 4 and later.
#pragma once

#include "isa/bf16_pairs.h"

// The fewest tokens for which a format's product leaves the plain vector loops.
constexpr int tile_tokens(const Layout& l) {
  const bool pairs = l.kind == Kind::kBF16 || l.kind == Kind::kFP8;
  return pairs ? kRewindTokens + 1 : kGroupTokens + 1;
}

inline void configure_tiles() {}

template <int Vectors>
MOERAY_INLINE void pair_product(const uint16_t* a, ptrdiff_t stride, const U (*b)[Vectors],
                                int depth, F (*c)[Vectors], int rows, bool add, auto meanwhile) {
  for (int first = 0; first < rows; first += 8, a += 8 * stride, c += 8) {
    F sums[8][Vectors];
    MOERAY_UNROLL
    for (int i = 0; i < 8 * Vectors; ++i)
      sums[i / Vectors][i % Vectors] = add ? c[i / Vectors][i % Vectors] : F{};
    for (int k = 0; k < depth / 2; ++k) {
      if (k % 64 == 0) meanwhile();
      MOERAY_UNROLL
      for (int i = 0; i < 8 * Vectors; ++i) {
        const I two = splat(load<int32_t>(a + i / Vectors * stride + 2 * k));
        F& sum = sums[i / Vectors][i % Vectors];
        sum =
            F(_mm512_dpbf16_ps(__m512(sum), __m512bh(two), __m512bh(load<U>(&b[k][i % Vectors]))));
      }
    }
    MOERAY_UNROLL
    for (int i = 0; i < 8 * Vectors; ++i)
      c[i / Vectors][i % Vectors] = sums[i / Vectors][i % Vectors];
  }
}

// What AVX-512 BF16 and AMX share. Each also supplies
//
//   pair_product(a, stride, b, depth, c, rows, add)
//
// which sets or adds to c[m] the sum over k < depth of a[m * stride + k] times half k % 2 of
// b[k / 2]. Depth is a multiple of 32, and rows are read and written up to a multiple of 16.
#pragma once

#include "isa/avx512.h"

using Shorts = uint16_t __attribute__((vector_size(64)));

MOERAY_INLINE Shorts to_bf16(F first, F second) {
  return Shorts(_mm512_cvtne2ps_pbh(__m512(second), __m512(first)));
}

// The part that a bfloat16 holds exactly.
MOERAY_INLINE F leading(F x) { return F(U(x) & 0xffff0000); }

// Each lane's two values, as bfloat16.
MOERAY_INLINE U pair(F even, F odd) {
  const Shorts both = to_bf16(even, odd);
  return U(__builtin_shufflevector(both, both, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                   23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                                   31));
}

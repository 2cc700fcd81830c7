// What AVX-512 BF16 and AMX share. Each also supplies
//
//   pair_product(a, stride, b, depth, c, rows, add, meanwhile)
//
// which sets or adds to c[m] the sum over k < depth of a[m * stride + k] times half k % 2 of
// b[k / 2]. Depth is a multiple of 32, and rows are read and written up to a multiple of 16.
// It calls meanwhile() about once for each 32 rows by 32 of the depth, to spread prefetches over
// the work.
#pragma once

#include "isa/avx512.h"

using Shorts = uint16_t __attribute__((vector_size(64)));

MOERAY_INLINE Shorts to_bf16(F first, F second) {
  return Shorts(_mm512_cvtne2ps_pbh(__m512(second), __m512(first)));
}

// The part that a bfloat16 holds exactly.
MOERAY_INLINE F leading(F x) { return F(U(x) & 0xffff0000); }

// The upper halves of each lane's two values: their leading parts, as bfloat16.
MOERAY_INLINE U leading_pair(F even, F odd) {
  const __m512i upper = _mm512_set4_epi32(0x0f0e0f0e, 0x0b0a0b0a, 0x07060706, 0x03020302);
  return U(_mm512_mask_shuffle_epi8(__m512i(odd), 0x3333333333333333, __m512i(even), upper));
}

// Each lane's two values, as bfloat16.
MOERAY_INLINE U pair(F even, F odd) {
  const Shorts both = to_bf16(even, odd);
  return U(__builtin_shufflevector(both, both, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7,
                                   23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                                   31));
}

// The nearest bfloat16. Some NaNs become zero.
MOERAY_INLINE F nearest(F x) { return leading(F(U(x) + 0x8000)); }

// pair(), in half the time, for values whose NaNs have no payload.
MOERAY_INLINE U quick_pair(F even, F odd) {
  return leading_pair(F(U(even) + 0x8000), F(U(odd) + 0x8000));
}

// One of each lane's bytes. A shift would take the port that multiplies.
MOERAY_INLINE I byte_of(I lanes, int index) {
  const I places = I(_mm512_set4_epi32(12, 8, 4, 0)) + index + int32_t(0x80808000);
  return I(_mm512_shuffle_epi8(__m512i(lanes), __m512i(places)));
}

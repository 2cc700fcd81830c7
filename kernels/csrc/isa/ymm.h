// What AVX2 and AVX-VNNI share.
#pragma once

constexpr int kLanes = 8;
constexpr int kIntegerTokens = 4;
constexpr int kFloatTokens = 6;
constexpr int kShortSums = 12;

#include "isa/vectors.h"

MOERAY_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }

template <class T>
MOERAY_INLINE I widen(const void* at) {
  if constexpr (sizeof(T) == 2) return I(_mm256_cvtepu16_epi32(load<__m128i>(at)));
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i*>(at));
  return I(T(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
}

MOERAY_INLINE Halves sign_extend(const void* bytes) {
  return Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes))));
}

MOERAY_INLINE F from_halves(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

MOERAY_INLINE I lookup(const uint8_t* table, I codes) {
  return I(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(codes)));
}

// For each byte.
MOERAY_INLINE I by_top_bits(U chooser, I if_clear, I if_set) {
  return I(_mm256_blendv_epi8(__m256i(if_clear), __m256i(if_set), __m256i(chooser)));
}

MOERAY_INLINE I gather(const uint32_t* table, I at) {
  return I(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(at), 4));
}

// Stores 32 lanes as bytes.
MOERAY_INLINE void narrow(const I* values, int8_t* out) {
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(__m256i(values[0]), __m256i(values[1])),
                         _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3])));
  store(out, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// Keeps gcc from regrouping a chain of additions, which spills every product.
MOERAY_INLINE I pinned(__m256i value) {
  I sum = I(value);  // in the type that loops carry, or gcc keeps a copy in each
  asm volatile("" : "+x"(sum));
  return sum;
}

MOERAY_INLINE F pinned(F sum) {
  asm volatile("" : "+x"(sum));
  return sum;
}

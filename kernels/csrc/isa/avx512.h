// AVX-512 with VNNI.
#pragma once

constexpr int kLanes = 16;
constexpr int kIntegerTokens = 6;
constexpr int kFloatTokens = 12;
constexpr int kShortSums = 16;

#include "isa/vectors.h"

MOERAY_INLINE F fma(F a, F b, F c) { return F(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c))); }

template <class T>
MOERAY_INLINE I widen(const void* at) {
  if constexpr (sizeof(T) == 2) return I(_mm512_cvtepu16_epi32(load<__m256i>(at)));
  const auto bytes = load<__m128i>(at);
  return I(T(-1) < 0 ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
}

MOERAY_INLINE Halves sign_extend(const void* bytes) {
  return Halves(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
}

MOERAY_INLINE F from_halves(Halves halves) { return F(_mm512_cvtph_ps(__m256i(halves))); }

MOERAY_INLINE I lookup(const uint8_t* table, I codes) {
  return I(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}

MOERAY_INLINE I by_top_bits(U chooser, I if_clear, I if_set) {
  const auto set = _mm512_movepi8_mask(__m512i(chooser));
  return I(_mm512_mask_blend_epi8(set, __m512i(if_clear), __m512i(if_set)));
}

MOERAY_INLINE I gather(const uint32_t* table, I at) {
  return I(_mm512_i32gather_epi32(__m512i(at), table, 4));
}

// Looks up each 16-bit half. Up to this many entries, that is faster than gathering.
#define MOERAY_PERMUTED_ENTRIES 512

template <int Entries>
MOERAY_INLINE __m512i permute(const uint16_t* table, __m512i at) {
  constexpr int half = Entries / 2;
  if constexpr (half == 32) {
    return _mm512_permutex2var_epi16(load<__m512i>(table), at, load<__m512i>(table + half));
  } else {
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(at, _mm512_set1_epi16(half)),
                                   permute<half>(table, at), permute<half>(table + half, at));
  }
}

template <int Entries>
MOERAY_INLINE U look_up_halves(const uint16_t* table, U at) {
  return U(permute<Entries>(table, __m512i(at)));
}

MOERAY_INLINE void narrow(const I* values, int8_t* out) {
  store(out, _mm512_cvtsepi32_epi8(__m512i(values[0])));
  store(out + 16, _mm512_cvtsepi32_epi8(__m512i(values[1])));
}

// Or gcc copies each sum to another register and back.
template <class V>
MOERAY_INLINE V pinned(V sum) {
#ifdef __AVX512F__
  asm volatile("" : "+v"(sum));
#endif
  return sum;
}

MOERAY_INLINE I dot2(I sum, I pairs, I others) {
  return pinned(I(_mm512_dpwssd_epi32(__m512i(sum), __m512i(pairs), __m512i(others))));
}

MOERAY_INLINE I dot4(I sum, I w, I x) {
  return pinned(I(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x))));
}

#include "isa/paired_dot.h"

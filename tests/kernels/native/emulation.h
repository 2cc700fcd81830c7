// Lets an AVX2 machine run the kernels of newer instruction sets, from the same source: SIMDe for
// AVX-512, plain loops for what SIMDe 0.7 lacks, and a strict model of AMX.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <array>
#include <bit>
#include <cstdint>

#include "tile_model.h"

namespace emulation {

template <class Lane, class To, class From, class Map>
[[gnu::noinline]] To map_lanes(From from, Map map) {
  const auto lanes = std::bit_cast<std::array<Lane, sizeof(From) / sizeof(Lane)>>(from);
  std::array<decltype(map(lanes[0])), lanes.size()> out;
  for (size_t i = 0; i < lanes.size(); ++i) out[i] = map(lanes[i]);
  return std::bit_cast<To>(out);
}

template <class Lane, class From>
__m512i extend(From from) {
  return map_lanes<Lane, __m512i>(from, [](Lane lane) { return int32_t{lane}; });
}

inline __m512 from_halves(__m256i halves) {
  return map_lanes<uint16_t, __m512>(halves, [](uint16_t half) { return _cvtsh_ss(half); });
}

inline __m512i gather(__m512i indices, const void* base, int scale) {
  return map_lanes<int32_t, __m512i>(indices, [=](int32_t index) {
    return *reinterpret_cast<const int32_t*>(static_cast<const char*>(base) + index * scale);
  });
}

// Rounds to even, quiets a NaN, and takes a subnormal for zero.
inline __m512i to_bf16(__m512 high, __m512 low) {
  const struct {
    __m512 low, high;
  } both{low, high};
  return map_lanes<uint32_t, __m512i>(both, [](uint32_t bits) -> uint16_t {
    if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
    return (bits & 0x7f800000 ? bits + 0x7fff + (bits >> 16 & 1) : bits & 0x80000000) >> 16;
  });
}

// Not inlined, which keeps the build short.
[[gnu::noinline]] inline __m256i dot4(__m256i sum, __m256i w, __m256i x) {
  return simde_mm256_dpbusd_epi32(sum, w, x);
}

[[gnu::noinline]] inline __m512i dot4(__m512i sum, __m512i w, __m512i x) {
  return simde_mm512_dpbusd_epi32(sum, w, x);
}

[[gnu::noinline]] inline __m512i dot2(__m512i sum, __m512i a, __m512i b) {
  return simde_mm512_add_epi32(sum, simde_mm512_madd_epi16(a, b));
}

[[gnu::noinline]] inline __m512 dot2(__m512 sum, __m512i a, __m512i b) {
  return simde_mm512_dpbf16_ps(sum, std::bit_cast<simde__m512bh>(a),
                               std::bit_cast<simde__m512bh>(b));
}

[[gnu::noinline]] inline __m512i permute(__m512i low, __m512i at, __m512i high) {
  return simde_mm512_permutex2var_epi16(low, at, high);
}

[[gnu::noinline]] inline uint32_t test(__m512i a, __m512i b) {
  return simde_mm512_test_epi16_mask(a, b);
}

[[gnu::noinline]] inline __m512i blend(uint32_t mask, __m512i a, __m512i b) {
  return simde_mm512_mask_blend_epi16(mask, a, b);
}

[[gnu::noinline]] inline uint64_t top_bits(__m512i a) { return simde_mm512_movepi8_mask(a); }

[[gnu::noinline]] inline __m512i blend_bytes(uint64_t mask, __m512i a, __m512i b) {
  return simde_mm512_mask_blend_epi8(mask, a, b);
}

}  // namespace emulation

#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_dpbf16_ps
#undef _mm512_i32gather_epi32
#undef _mm512_permutex2var_epi16
#undef _mm512_test_epi16_mask
#undef _mm512_mask_blend_epi16
#undef _mm512_movepi8_mask
#undef _mm512_mask_blend_epi8
#define _mm512_movepi8_mask emulation::top_bits
#define _mm512_mask_blend_epi8 emulation::blend_bytes
#define _mm512_permutex2var_epi16 emulation::permute
#define _mm512_test_epi16_mask emulation::test
#define _mm512_mask_blend_epi16 emulation::blend
#define _mm256_dpbusd_avx_epi32 emulation::dot4
#define _mm512_dpbusd_epi32 emulation::dot4
#define _mm256_dpwssd_avx_epi32(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#define _mm512_dpwssd_epi32 emulation::dot2
#define _mm512_dpbf16_ps(sum, a, b) emulation::dot2(sum, __m512i(a), __m512i(b))
#define _mm512_cvtepi8_epi32 emulation::extend<int8_t>
#define _mm512_cvtepu8_epi32 emulation::extend<uint8_t>
#define _mm512_cvtepu16_epi32 emulation::extend<uint16_t>
#define _mm512_cvtph_ps emulation::from_halves
#define _mm512_i32gather_epi32 emulation::gather
#define _mm512_cvtne2ps_pbh emulation::to_bf16

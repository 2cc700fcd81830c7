// AMX. Tiles 0 to 3 hold sums, and the others factors. A factor that is read only once is loaded as
// a stream, so that it does not push the other out of the core's first cache.
#pragma once

#include "isa/bf16_pairs.h"

#define MOERAY_AMX

// A value times a sub-scale is a 16-bit integer, so 8-bit tiles can be exact.
constexpr bool fits_byte_tiles(const Layout& l) { return l.arithmetic().has_subs(); }

// The fewest tokens for which a format's product leaves the plain vector loops.
constexpr int tile_tokens(const Layout& l) {
  if (l.kind == Kind::kF32) return kGroupTokens + 1;
  const bool slow_to_stage = l.kind == Kind::kInteger && (l.index_bits || !fits_byte_tiles(l));
  return slow_to_stage ? 24 : kRewindTokens + 1;
}

// gcc 12 does not know that the tile loads and the configuration read memory.
MOERAY_INLINE void publish(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

// For each call, since another library may have used this thread's tiles in between. Loading a
// configuration takes as long as twelve tile products, so it looks first.
inline void configure_tiles() {
  struct alignas(64) Config {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Config config;
  Config present;
  publish(&present), publish(&config);
  _tile_storeconfig(&present);
  publish(&present);
  if (__builtin_memcmp(&present, &config, sizeof config)) _tile_loadconfig(&config);
}

MOERAY_INLINE void zero_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

template <int Vectors, bool Tall>
MOERAY_INLINE void pair_tiles(const uint16_t* a, ptrdiff_t stride, const U (*b)[Vectors], int depth,
                              F (*c)[Vectors], bool add, auto meanwhile) {
  constexpr bool wide = Vectors == 2;
  constexpr int line = 64 * Vectors;
  if (add) {
    _tile_loadd(0, c[0], line);
    if (wide) _tile_loadd(1, c[0] + 1, line);
    if (Tall) _tile_loadd(2, c[16], line);
    if (Tall && wide) _tile_loadd(3, c[16] + 1, line);
  } else {
    zero_sums();
  }
  for (int k = 0; k < depth; k += 32) {
    _tile_stream_loadd(4, a + k, 2 * stride);
    _tile_loadd(6, b[k / 2], line);
    _tile_dpbf16ps(0, 4, 6);
    if (wide) _tile_loadd(7, b[k / 2] + 1, line);
    if (wide) _tile_dpbf16ps(1, 4, 7);
    if (Tall) _tile_stream_loadd(5, a + 16 * stride + k, 2 * stride);
    if (Tall) _tile_dpbf16ps(2, 5, 6);
    if (Tall && wide) _tile_dpbf16ps(3, 5, 7);
    meanwhile();
  }
  _tile_stored(0, c[0], line);
  if (wide) _tile_stored(1, c[0] + 1, line);
  if (Tall) _tile_stored(2, c[16], line);
  if (Tall && wide) _tile_stored(3, c[16] + 1, line);
}

template <int Vectors>
MOERAY_INLINE void pair_product(const uint16_t* a, ptrdiff_t stride, const U (*b)[Vectors],
                                int depth, F (*c)[Vectors], int rows, bool add, auto meanwhile) {
  publish(a), publish(b), publish(c);
  for (; rows > 16; rows -= 32, a += 32 * stride, c += 32) {
    pair_tiles<Vectors, true>(a, stride, b, depth, c, add, meanwhile);
  }
  if (rows > 0) pair_tiles<Vectors, false>(a, stride, b, depth, c, add, meanwhile);
  publish(c);
}

// Sets vector `v` of c's first `rows`, up to 64, as pair_product would. But `b` is the sum of two
// parts, which lie one after the other. The rest of the 64 rows get garbage.
template <int Vectors>
MOERAY_INLINE void two_part_product(const uint16_t* a, ptrdiff_t stride, const U (*b)[Vectors],
                                    int depth, F (*c)[Vectors], int rows, int v, auto meanwhile) {
  constexpr int line = 64 * Vectors;
  publish(a), publish(b), publish(c);
  zero_sums();
  for (int k = 0; k < depth; k += 32) {
    _tile_stream_loadd(6, b[k / 2] + v, line);
    _tile_loadd(4, a + k, 2 * stride);
    _tile_dpbf16ps(0, 4, 6);
    _tile_stream_loadd(7, b[(depth + k) / 2] + v, line);
    if (rows > 16) _tile_loadd(5, a + 16 * stride + k, 2 * stride);
    _tile_dpbf16ps(0, 4, 7);
    _tile_dpbf16ps(1, 5, 6);
    if (rows > 32) _tile_loadd(4, a + 32 * stride + k, 2 * stride);
    _tile_dpbf16ps(1, 5, 7);
    _tile_dpbf16ps(2, 4, 6);
    if (rows > 48) _tile_loadd(5, a + 48 * stride + k, 2 * stride);
    _tile_dpbf16ps(3, 5, 6);
    _tile_dpbf16ps(2, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
    meanwhile();
  }
  _tile_stored(0, c[0] + v, line);
  _tile_stored(1, c[16] + v, line);
  _tile_stored(2, c[32] + v, line);
  _tile_stored(3, c[48] + v, line);
  publish(c);
}

// Each unsigned byte, less `zero`, times its lane's factor, as a low byte and a signed high one.
MOERAY_INLINE void split_product(I values, int zero, I factors, I& low, I& high) {
  const auto twice = Shorts(U(factors) << 16 | (U(factors) & 0xffff));
  const auto times = [&](Shorts bytes) {
    const auto product = Shorts(_mm512_maddubs_epi16(__m512i(values), __m512i(bytes)));
    return __m512i(product - twice * uint16_t(zero));
  };
  const __m512i even = times(twice & 255), odd = times(twice << 8);
  const __m512i swapped = _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
  low = I(_mm512_mask_shuffle_epi8(even, 0xaaaaaaaaaaaaaaaa, odd, swapped));
  high = I(_mm512_mask_shuffle_epi8(odd, 0x5555555555555555, even, swapped));
}

// Adds 16 tokens' 64 signed bytes, times low (unsigned) and high (signed) ones, to tiles 0 to 3.
MOERAY_INLINE void add_byte_product(const int8_t* a, ptrdiff_t stride, const I (*b)[16]) {
  publish(a), publish(b);
  _tile_stream_loadd(4, a, stride);
  _tile_loadd(5, b[0], 64);
  _tile_dpbsud(0, 4, 5);
  _tile_loadd(6, b[1], 64);
  _tile_dpbsud(1, 4, 6);
  _tile_loadd(7, b[2], 64);
  _tile_dpbssd(2, 4, 7);
  _tile_loadd(5, b[3], 64);
  _tile_dpbssd(3, 4, 5);
}

MOERAY_INLINE void store_sums(I (&sums)[4][16]) {
  publish(sums);
  _tile_stored(0, sums[0], 64);
  _tile_stored(1, sums[1], 64);
  _tile_stored(2, sums[2], 64);
  _tile_stored(3, sums[3], 64);
  publish(sums);
}

// For 16 rows of signed bytes, in chunks of 64, times two vectors of unsigned ones.
MOERAY_INLINE void chunk_product(const int8_t (*a)[16][64], const I (*b)[2], int depth,
                                 I (&sums)[16][2]) {
  publish(a), publish(b);
  _tile_zero(0);
  _tile_zero(1);
  for (; depth > 0; depth -= 64, ++a, b += 16) {
    _tile_loadd(4, *a, 64);
    _tile_loadd(6, &b[0][0], 128);
    _tile_dpbsud(0, 4, 6);
    _tile_loadd(7, &b[0][1], 128);
    _tile_dpbsud(1, 4, 7);
  }
  _tile_stored(0, &sums[0][0], 128);
  _tile_stored(1, &sums[0][1], 128);
  publish(sums);
}

// AMX. Tiles 0 to 3 hold sums, 4 and 5 tokens, and 6 and 7 weights.
#pragma once

#include "isa/bf16_pairs.h"

#define MOERAY_AMX

// Whether a sub-scale times a code splits into two bytes, so that 8-bit tiles can be exact.
constexpr bool fits_byte_tiles(const Layout& l) { return l.has_min && l.subs != Subs::kNone; }

// The fewest tokens for which a format's product leaves the plain vector loops. The more it costs
// to stage a stretch, the more are needed.
constexpr int tile_tokens(const Layout& l) {
  if (l.kind == Kind::kF32) return kGroupTokens + 1;
  if (l.kind != Kind::kInteger || fits_byte_tiles(l)) return kRewindTokens + 1;
  return l.index_bits ? 80 : 56;
}

// gcc 12 does not know that the tile loads and the configuration read memory.
MOERAY_INLINE void publish(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

// For each call, since another library may have used this thread's tiles in between.
inline void configure_tiles() {
  struct alignas(64) Config {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static constexpr Config config;
  publish(&config);
  _tile_loadconfig(&config);
}

template <int Vectors, bool Tall>
MOERAY_INLINE void pair_tiles(const uint16_t* a, ptrdiff_t stride, const U (*b)[Vectors], int depth,
                              F (*c)[Vectors], bool add) {
  constexpr bool wide = Vectors == 2;
  constexpr int line = 64 * Vectors;
  if (add) {
    _tile_loadd(0, c[0], line);
    if (wide) _tile_loadd(1, c[0] + 1, line);
    if (Tall) _tile_loadd(2, c[16], line);
    if (Tall && wide) _tile_loadd(3, c[16] + 1, line);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int k = 0; k < depth; k += 32) {
    _tile_loadd(4, a + k, 2 * stride);
    _tile_loadd(6, b[k / 2], line);
    _tile_dpbf16ps(0, 4, 6);
    if (wide) _tile_loadd(7, b[k / 2] + 1, line);
    if (wide) _tile_dpbf16ps(1, 4, 7);
    if (Tall) _tile_loadd(5, a + 16 * stride + k, 2 * stride);
    if (Tall) _tile_dpbf16ps(2, 5, 6);
    if (Tall && wide) _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, c[0], line);
  if (wide) _tile_stored(1, c[0] + 1, line);
  if (Tall) _tile_stored(2, c[16], line);
  if (Tall && wide) _tile_stored(3, c[16] + 1, line);
}

template <int Vectors>
MOERAY_INLINE void pair_product(const uint16_t* a, ptrdiff_t stride, const U (*b)[Vectors],
                                int depth, F (*c)[Vectors], int rows, bool add) {
  publish(a), publish(b), publish(c);
  for (; rows > 16; rows -= 32, a += 32 * stride, c += 32) {
    pair_tiles<Vectors, true>(a, stride, b, depth, c, add);
  }
  if (rows > 0) pair_tiles<Vectors, false>(a, stride, b, depth, c, add);
  publish(c);
}

// For 16 tokens' 256 signed bytes, times each of two planes of unsigned bytes.
MOERAY_INLINE void byte_product(const int8_t* a, ptrdiff_t stride, const I (&planes)[2][64][2],
                                I (&sums)[2][16][2]) {
  publish(a), publish(planes);
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int quad = 0; quad < 64; quad += 16) {
    _tile_loadd(4, a + 4 * quad, stride);
    _tile_loadd(5, &planes[0][quad][0], 128);
    _tile_dpbsud(0, 4, 5);
    _tile_loadd(6, &planes[0][quad][1], 128);
    _tile_dpbsud(1, 4, 6);
    _tile_loadd(7, &planes[1][quad][0], 128);
    _tile_dpbsud(2, 4, 7);
    _tile_loadd(5, &planes[1][quad][1], 128);
    _tile_dpbsud(3, 4, 5);
  }
  _tile_stored(0, &sums[0][0][0], 128);
  _tile_stored(1, &sums[0][0][1], 128);
  _tile_stored(2, &sums[1][0][0], 128);
  _tile_stored(3, &sums[1][0][1], 128);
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

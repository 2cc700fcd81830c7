// Vectors of kLanes 32-bit lanes, and what the compiler's vector extensions do well everywhere.
#pragma once

using F = float __attribute__((vector_size(4 * kLanes)));
using I = int32_t __attribute__((vector_size(4 * kLanes)));
using U = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

#define MOERAY_INLINE [[gnu::always_inline]] inline
#define MOERAY_UNROLL _Pragma("GCC unroll 16")

template <class V>
MOERAY_INLINE V load(const void* at) {
  V value;
  __builtin_memcpy(&value, at, sizeof value);
  return value;
}

template <class V>
MOERAY_INLINE void store(void* at, V value) {
  __builtin_memcpy(at, &value, sizeof value);
}

MOERAY_INLINE F splat(float value) { return value - F{}; }
MOERAY_INLINE I splat(int32_t value) { return value + I{}; }
MOERAY_INLINE F to_float(I value) { return __builtin_convertvector(value, F); }

template <class V>
MOERAY_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
MOERAY_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// Combines all lanes, by halves.
template <class V, class Combine>
MOERAY_INLINE auto fold(V value, Combine combine) {
  if constexpr (sizeof value == 16) {
    value = combine(value, __builtin_shufflevector(value, value, 2, 3, 0, 1));
    return combine(value, __builtin_shufflevector(value, value, 1, 0, 3, 2))[0];
  } else if constexpr (sizeof value == 32) {
    return fold(combine(__builtin_shufflevector(value, value, 0, 1, 2, 3),
                        __builtin_shufflevector(value, value, 4, 5, 6, 7)),
                combine);
  } else {
    return fold(combine(__builtin_shufflevector(value, value, 0, 1, 2, 3, 4, 5, 6, 7),
                        __builtin_shufflevector(value, value, 8, 9, 10, 11, 12, 13, 14, 15)),
                combine);
  }
}

template <class V>
MOERAY_INLINE auto lane_sum(V value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

template <class V>
MOERAY_INLINE auto lane_max(V value) {
  return fold(value, [](auto a, auto b) { return larger(a, b); });
}

template <int First, class V, int... Lane>
MOERAY_INLINE V interleave(V a, V b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

// Adds lanes that lie `Width` apart: a's in the lanes without that bit, and b's in the others.
template <int Width, int... Lane>
MOERAY_INLINE F add_apart(F a, F b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (Lane & Width ? Lane + kLanes : Lane)...) +
         __builtin_shufflevector(a, b, (Lane & Width ? Lane + kLanes - Width : Lane + Width)...);
}

// Lane i of the result is lane_sum(rows[i]).
template <int Width = 1>
MOERAY_INLINE F lane_sums(const F* rows) {
  if constexpr (Width == kLanes) {
    return *rows;
  } else {
    return add_apart<Width>(lane_sums<2 * Width>(rows), lane_sums<2 * Width>(rows + Width),
                            std::make_integer_sequence<int, kLanes>{});
  }
}

template <class V>
MOERAY_INLINE void transpose(V (&rows)[kLanes]) {
  constexpr int half = kLanes / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  MOERAY_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    V mixed[kLanes];
    MOERAY_UNROLL
    for (int i = 0; i < half; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[half + i], lanes);
      mixed[2 * i + 1] = interleave<half>(rows[i], rows[half + i], lanes);
    }
    MOERAY_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

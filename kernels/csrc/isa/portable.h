// No intrinsics: whatever 128-bit vectors the compiler has.
#pragma once

constexpr int kLanes = 4;
constexpr int kIntegerTokens = 2;
constexpr int kFloatTokens = 4;

#include "isa/vectors.h"

MOERAY_INLINE F fma(F a, F b, F c) { return a * b + c; }

template <class T>
MOERAY_INLINE I widen(const void* at) {
  const auto lane = [at](int i) { return load<T>(static_cast<const T*>(at) + i); };
  return I{lane(0), lane(1), lane(2), lane(3)};
}

MOERAY_INLINE Halves sign_extend(const void* bytes) {
  return __builtin_convertvector(widen<int8_t>(bytes), Halves);
}

MOERAY_INLINE F from_halves(Halves halves) {
  const U bits = __builtin_convertvector(halves, U), rest = (bits & 0x7fff) << 13;
  const U special = U(I(rest) >= 0x0f800000) & 0x7f800000;
  return F((bits & 0x8000) << 16 | U(F(rest) * 0x1p112f) | special);
}

MOERAY_INLINE I lookup(const uint8_t* table, I codes) {
  uint8_t bytes[16];
  store(bytes, codes);
  for (uint8_t& byte : bytes) byte = table[byte & 15];
  return load<I>(bytes);
}

MOERAY_INLINE I by_top_bits(U chooser, I if_clear, I if_set) {
  return I(Bytes(chooser) < 128 ? Bytes(if_clear) : Bytes(if_set));
}

MOERAY_INLINE F pinned(F sum) { return sum; }

MOERAY_INLINE I gather(const uint32_t* table, I at) {
  return I(U{table[at[0]], table[at[1]], table[at[2]], table[at[3]]});
}

MOERAY_INLINE void narrow(const I* values, int8_t* out) {
  for (int i = 0; i < 32; ++i) out[i] = values[i / kLanes][i % kLanes];
}

MOERAY_INLINE I dot4(I sum, I w, I x) {
  using Signed = int16_t __attribute__((vector_size(16)));
  using Unsigned = uint16_t __attribute__((vector_size(16)));
  const I even = I(Signed(Unsigned(w) & 255) * (Signed(Unsigned(x) << 8) >> 8));
  const I odd = I(Signed(Unsigned(w) >> 8) * (Signed(x) >> 8));
  return sum + (I(U(even) << 16) >> 16) + (even >> 16) + (I(U(odd) << 16) >> 16) + (odd >> 16);
}

#include "isa/wide_dot.h"

template <Arithmetic A>
using Dot = WideDot<A.zero>;

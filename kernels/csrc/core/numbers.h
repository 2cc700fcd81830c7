// Scalar conversions between the float types.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/layouts.h"

namespace moeray {

template <class T>
T read(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void write(uint8_t* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

inline float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline float from_half(uint16_t bits) {
  const uint32_t rest = (bits & 0x7fffu) << 13;
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) * 0x1p112f);
  const uint32_t special = rest >= 0x0f800000 ? 0x7f800000 : 0;
  return std::bit_cast<float>((bits & 0x8000u) << 16 | finite | special);
}

inline uint16_t to_half(float value) {
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (!(size < 65520.f)) return sign | (size == size ? 0x7c00 : 0x7e00);
  // Beside 0.5, a float's last bit is worth as much as a subnormal half's.
  if (size < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7ff);
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline float float_at(Kind kind, const uint8_t* floats, int index) {
  if (kind == Kind::kF32) return read<float>(floats + 4 * index);
  const auto bits = read<uint16_t>(floats + 2 * index);
  return kind == Kind::kF16 ? from_half(bits) : from_bf16(bits);
}

inline float from_e4m3(uint8_t bits) {
  return from_half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

}  // namespace moeray

// What a reader makes of one row's block in a checkpoint. Readers only move bits.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "core/numbers.h"

namespace moeray {

// An integer block, in the terms of core/layouts.h.
struct alignas(16) Block {
  uint8_t codes[256];  // with indices, only the high plane's bit, as 0 or 1
  uint16_t indices[128];
  uint8_t scales[16];
  uint8_t mins[16];
  uint16_t shifts;
  uint32_t d;  // its bits. If the row has a scale, that is here before the reader runs.
  uint16_t dmin;
};

namespace readers {

constexpr uint64_t kEachByte = 0x0101010101010101;

// ORs `count` fields, each `width` bits at `shift` of a source byte, into codes at bit `to`.
[[gnu::always_inline]] inline void merge(const uint8_t* source, int count, int shift, int width,
                                         uint8_t* codes, int to) {
  const auto some = [&]<class Word>(int i) {
    const Word fields = read<Word>(source + i) >> shift & kEachByte * ((1 << width) - 1);
    write(codes + i, to ? read<Word>(codes + i) | fields << to : fields);
  };
  using Wide [[gnu::vector_size(16)]] = uint64_t;
  for (int i = 0; i + 16 <= count; i += 16) some.template operator()<Wide>(i);
  if (count % 16) some.template operator()<uint64_t>(count - 8);
}

// Low halves are the first `count` codes, high halves the next.
inline void nibbles(const uint8_t* source, int count, uint8_t* codes) {
  merge(source, count, 0, 4, codes, 0);
  merge(source, count, 4, 4, codes + count, 0);
}

inline constexpr auto kSpread = [] {
  std::array<uint64_t, 256> table{};
  for (int i = 0; i < 256 * 8; ++i) table[i / 8] |= uint64_t(i / 8 >> i % 8 & 1) << i % 8 * 8;
  return table;
}();

// Bit i becomes byte i.
inline uint64_t spread(uint8_t bits) { return kSpread[bits]; }

inline void two_bit_codes(const uint8_t* source, uint8_t* codes) {
  for (int i = 0; i < 8; ++i) merge(source + i / 4 * 32, 32, i % 4 * 2, 2, codes + 32 * i, 0);
}

// Bit i of 32 bytes becomes bit `to` of the codes of columns 32i and on.
inline void high_bits(const uint8_t* source, uint8_t* codes, int to) {
  for (int i = 0; i < 8; ++i) merge(source, 32, i, 1, codes + 32 * i, to);
}

// Field `index`, where they fill one byte after another.
template <int Width>
int field(const uint8_t* source, int index) {
  return source[index * Width / 8] >> index * Width % 8 & ((1 << Width) - 1);
}

inline int nibble(const uint8_t* source, int index) { return field<4>(source, index); }

// Field `index`, where they are dealt in turn to `bytes` bytes that lie `step` apart.
template <int Width>
int dealt(const uint8_t* source, int bytes, int index, int step = 1) {
  return source[index % bytes * step] >> index / bytes * Width & ((1 << Width) - 1);
}

}  // namespace readers
}  // namespace moeray

// Reads one row's block as checkpoints store it. Each reader only moves bits.
#pragma once

#include <algorithm>
#include <bit>
#include <string_view>

#include "core/layouts.h"
#include "core/numbers.h"

namespace moeray {

// An integer block, in the terms of layouts.h.
struct Block {
  uint8_t codes[256];  // with a codebook, only the fourth bit, as 0 or 1
  uint16_t indices[64];
  uint8_t scales[16];
  uint8_t mins[16];
  uint16_t d;
  uint16_t dmin;
};

namespace formats {

constexpr uint64_t kEachByte = 0x0101010101010101;

// ORs `count` fields, each `width` bits at `shift` of a source byte, into codes at bit `to`.
inline void merge(const uint8_t* source, int count, int shift, int width, uint8_t* codes, int to) {
  for (int i = 0; i < count; i += 8) {
    const uint64_t fields = read<uint64_t>(source + i) >> shift & kEachByte * ((1 << width) - 1);
    write(codes + i, (to ? read<uint64_t>(codes + i) : 0) | fields << to);
  }
}

// Low halves are the first `count` codes, high halves the next.
inline void nibbles(const uint8_t* source, int count, uint8_t* codes) {
  merge(source, count, 0, 4, codes, 0);
  merge(source, count, 4, 4, codes + count, 0);
}

// Bit i becomes byte i.
inline uint64_t spread(uint8_t bits) {
  return (((bits * kEachByte & 0x8040201008040201) + 0x7f * kEachByte) >> 7) & kEachByte;
}

inline void fifth_bits(const uint8_t* source, uint8_t* codes) {
  for (int i = 0; i < 4; ++i) {
    write(codes + 8 * i, read<uint64_t>(codes + 8 * i) | spread(source[i]) << 4);
  }
}

inline void two_bit_codes(const uint8_t* source, uint8_t* codes) {
  for (int i = 0; i < 8; ++i) merge(source + i / 4 * 32, 32, i % 4 * 2, 2, codes + 32 * i, 0);
}

inline void six_bit_subs(const uint8_t* s, Block& b) {
  for (int i = 0; i < 4; ++i) {
    b.scales[i] = s[i] & 63;
    b.mins[i] = s[i + 4] & 63;
    b.scales[i + 4] = (s[i + 8] & 15) | (s[i] >> 6 << 4);
    b.mins[i + 4] = (s[i + 8] >> 4) | (s[i + 4] >> 6 << 4);
  }
}

inline int nibble(const uint8_t* source, int index) {
  return source[index / 2] >> (index % 2 * 4) & 15;
}

// The eighth sign is stored as the parity of the other seven.
inline void seven_signs(unsigned bits, uint8_t* codes) {
  bits &= 127;
  write(codes, spread(bits | (std::popcount(bits) & 1) << 7));
}

inline void signs_and_scale(uint32_t word, int group, Block& b) {
  for (int i = 0; i < 4; ++i) seven_signs(word >> 7 * i, b.codes + 32 * group + 8 * i);
  b.scales[group] = word >> 28;
}

// GGUF stores a minimum that is added; layouts subtract theirs.
inline uint16_t negated(const uint8_t* half) { return read<uint16_t>(half) ^ 0x8000; }

inline void q8_0(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 32; ++i) b.codes[i] = s[2 + i] ^ 0x80;
}

inline void q4_0(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  nibbles(s + 2, 16, b.codes);
}

inline void q4_1(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  b.dmin = negated(s + 2);
  nibbles(s + 4, 16, b.codes);
}

inline void q5_0(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  nibbles(s + 6, 16, b.codes);
  fifth_bits(s + 2, b.codes);
}

inline void q5_1(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  b.dmin = negated(s + 2);
  nibbles(s + 8, 16, b.codes);
  fifth_bits(s + 4, b.codes);
}

inline void q2_k(const uint8_t* s, Block& b) {
  merge(s, 16, 0, 4, b.scales, 0);
  merge(s, 16, 4, 4, b.mins, 0);
  two_bit_codes(s + 16, b.codes);
  b.d = read<uint16_t>(s + 80);
  b.dmin = read<uint16_t>(s + 82);
}

inline void q3_k(const uint8_t* s, Block& b) {
  two_bit_codes(s + 32, b.codes);
  for (int i = 0; i < 8; ++i) merge(s, 32, i, 1, b.codes + 32 * i, 2);
  for (int i = 0; i < 16; ++i) {
    const int low = s[96 + i % 8] >> (i / 8 * 4) & 15, high = s[104 + i % 4] >> (i / 4 * 2) & 3;
    b.scales[i] = (low | high << 4) - 32;
  }
  b.d = read<uint16_t>(s + 108);
}

inline void k_header_and_nibbles(const uint8_t* s, int codes_at, Block& b) {
  b.d = read<uint16_t>(s);
  b.dmin = read<uint16_t>(s + 2);
  six_bit_subs(s + 4, b);
  for (int i = 0; i < 4; ++i) nibbles(s + codes_at + 32 * i, 32, b.codes + 64 * i);
}

inline void q4_k(const uint8_t* s, Block& b) { k_header_and_nibbles(s, 16, b); }

inline void q5_k(const uint8_t* s, Block& b) {
  k_header_and_nibbles(s, 48, b);
  for (int i = 0; i < 8; ++i) merge(s + 16, 32, i, 1, b.codes + 32 * i, 4);
}

inline void q6_k(const uint8_t* s, Block& b) {
  for (int i = 0; i < 2; ++i) nibbles(s + 64 * i, 64, b.codes + 128 * i);
  for (int i = 0; i < 8; ++i) merge(s + 128 + i / 4 * 32, 32, i % 4 * 2, 2, b.codes + 32 * i, 4);
  std::copy_n(s + 192, 16, b.scales);
  b.d = read<uint16_t>(s + 208);
}

inline void iq4_xs(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 8; ++i) {
    b.scales[i] = (nibble(s + 4, i) | (read<uint16_t>(s + 2) >> 2 * i & 3) << 4) - 32;
    nibbles(s + 8 + 16 * i, 16, b.codes + 32 * i);
  }
}

inline void mxfp4(const uint8_t* s, Block& b) {
  b.d = s[0] < 2 ? 0x20 << s[0] : (s[0] - 1) << 7;  // halved, as the table's values are doubled
  nibbles(s + 1, 16, b.codes);
}

// A bfloat16 scale, then the nibbles in column order.
inline void int4(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 4; ++i) {
    uint64_t eight = read<uint32_t>(s + 2 + 4 * i);
    eight = (eight | eight << 16) & 0x0000ffff0000ffff;
    eight = (eight | eight << 8) & 0x00ff00ff00ff00ff;
    write(b.codes + 8 * i, (eight | eight << 4) & kEachByte * 15);
  }
}

// In the IQ1 types, the sign of the values' small offset becomes the index's twelfth bit.
inline void iq1_s(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 32; ++i) {
    const int high = read<uint16_t>(s + 34 + i / 4 * 2);
    b.indices[i] = s[2 + i] | (high >> (i % 4 * 3) & 7) << 8 | high >> 15 << 11;
    b.scales[i / 4] = high >> 12 & 7;
  }
}

inline void iq1_m(const uint8_t* s, Block& b) {
  for (int i = 0; i < 32; ++i) b.indices[i] = s[i] | nibble(s + 32, i) << 8;
  b.d = 0;
  for (int i = 0; i < 4; ++i) {
    const int word = read<uint16_t>(s + 48 + 2 * i);
    for (int j = 0; j < 4; ++j) b.scales[4 * i + j] = word >> 3 * j & 7;
    b.d |= word >> 12 << 4 * i;
  }
}

inline void iq2_xxs(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 8; ++i) {
    std::copy_n(s + 2 + 8 * i, 4, b.indices + 4 * i);
    signs_and_scale(read<uint32_t>(s + 6 + 8 * i), i, b);
  }
}

inline void iq2_xs(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 32; ++i) {
    const int word = read<uint16_t>(s + 2 + 2 * i);
    b.indices[i] = word & 511;
    seven_signs(word >> 9, b.codes + 8 * i);
  }
  for (int i = 0; i < 16; ++i) b.scales[i] = nibble(s + 66, i);
}

inline void iq2_s(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 32; ++i) {
    b.indices[i] = s[2 + i] | (s[66 + i / 4] >> (i % 4 * 2) & 3) << 8;
    write(b.codes + 8 * i, spread(s[34 + i]));
  }
  for (int i = 0; i < 16; ++i) b.scales[i] = nibble(s + 74, i);
}

inline void iq3_xxs(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  std::copy_n(s + 2, 64, b.indices);
  for (int i = 0; i < 8; ++i) signs_and_scale(read<uint32_t>(s + 66 + 4 * i), i, b);
}

inline void iq3_s(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 64; ++i) b.indices[i] = s[2 + i] | (s[66 + i / 8] >> i % 8 & 1) << 8;
  for (int i = 0; i < 32; ++i) write(b.codes + 8 * i, spread(s[74 + i]));
  for (int i = 0; i < 8; ++i) b.scales[i] = nibble(s + 106, i);
}

}  // namespace formats

using Reader = void (*)(const uint8_t*, Block&);

constexpr Reader reader_of(std::string_view name) {
  using namespace formats;
  constexpr std::pair<std::string_view, Reader> readers[] = {
      {"Q8_0", q8_0},       {"Q4_0", q4_0},     {"Q4_1", q4_1},   {"Q5_0", q5_0},
      {"Q5_1", q5_1},       {"Q2_K", q2_k},     {"Q3_K", q3_k},   {"Q4_K", q4_k},
      {"Q5_K", q5_k},       {"Q6_K", q6_k},     {"IQ4_NL", q4_0}, {"IQ4_XS", iq4_xs},
      {"MXFP4", mxfp4},     {"INT4", int4},     {"IQ1_S", iq1_s}, {"IQ1_M", iq1_m},
      {"IQ2_XXS", iq2_xxs}, {"IQ2_XS", iq2_xs}, {"IQ2_S", iq2_s}, {"IQ3_XXS", iq3_xxs},
      {"IQ3_S", iq3_s},
  };
  for (const auto& [format, reader] : readers) {
    if (format == name) return reader;
  }
  throw "a format without a reader";
}

}  // namespace moeray

// llama.cpp's types, and those of safetensors.
#pragma once

#include "weights/readers/block.h"

namespace moeray::readers {

inline void fifth_bits(const uint8_t* source, uint8_t* codes) {
  for (int i = 0; i < 4; ++i) {
    write(codes + 8 * i, read<uint64_t>(codes + 8 * i) | spread(source[i]) << 4);
  }
}

inline void six_bit_subs(const uint8_t* s, Block& b) {
  for (int i = 0; i < 4; ++i) {
    b.scales[i] = s[i] & 63;
    b.mins[i] = s[i + 4] & 63;
    b.scales[i + 4] = (s[i + 8] & 15) | (s[i] >> 6 << 4);
    b.mins[i + 4] = (s[i + 8] >> 4) | (s[i + 4] >> 6 << 4);
  }
}

// The eighth sign is stored as the parity of the other seven.
inline void seven_signs(unsigned bits, uint8_t* codes) {
  const uint64_t seven = spread(bits & 127);
  write(codes, seven | (seven * kEachByte & uint64_t{1} << 56));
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

inline void q2_0(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  for (int i = 0; i < 16; ++i) {
    const uint32_t twice = s[2 + i] | s[2 + i] << 12;
    write(b.codes + 4 * i, (twice | twice << 6) & 0x03030303);
  }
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
  high_bits(s, b.codes, 2);
  for (int i = 0; i < 16; ++i) {
    b.scales[i] = (dealt<4>(s + 96, 8, i) | dealt<2>(s + 104, 4, i) << 4) - 32;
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
  high_bits(s + 16, b.codes, 4);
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

// As a bfloat16, and halved, as the table's values are doubled.
inline uint16_t power_of_two(uint8_t exponent) {
  return exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7;
}

inline void mxfp4(const uint8_t* s, Block& b) {
  b.d = power_of_two(s[0]);
  nibbles(s + 1, 16, b.codes);
}

// The matrix's float32 scale, then two of GGUF's blocks.
inline void nvfp4(const uint8_t* s, Block& b) {
  b.d = read<uint32_t>(s);
  for (int i = 0; i < 8; ++i) {
    const uint8_t* half = s + 4 + i / 4 * 36;
    b.scales[i] = half[i % 4] & 127;
    if (b.scales[i] == 127) b.d = std::bit_cast<uint32_t>(NAN);  // the loops would read 480
    nibbles(half + 4 + i % 4 * 8, 8, b.codes + 16 * i);
  }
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
    for (int j = 0; j < 4; ++j) b.scales[4 * i + j] = 2 * (word >> 3 * j & 7) + 1;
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

}  // namespace moeray::readers

// ik_llama.cpp's own types.
#pragma once

#include "weights/readers/block.h"

namespace moeray::readers {

inline void q6_0(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  nibbles(s + 10, 16, b.codes);
  for (int i = 0; i < 4; ++i) merge(s + 2, 8, i % 2 * 4 + i / 2 * 2, 2, b.codes + 8 * i, 4);
}

// Each `width` bytes hold the codes of twice as many columns.
inline void nibble_runs(const uint8_t* s, int width, Block& b) {
  for (int at = 0; at < 128; at += width) nibbles(s + at, width, b.codes + 2 * at);
}

inline void scale_and_shifts(const uint8_t* s, Block& b) {
  b.d = read<uint16_t>(s);
  b.shifts = read<uint16_t>(s + 2);
}

inline void six_bit_scales(const uint8_t* s, Block& b) {
  for (int i = 0; i < 16; ++i) b.scales[i] = (nibble(s + 4, i) | field<2>(s, i) << 4) - 32;
}

inline int signed_odd(int size, bool negative) { return (2 * size + 1) * (negative ? -1 : 1); }

inline void iq2_k(const uint8_t* s, Block& b) {
  scale_and_shifts(s, b);
  for (int i = 0; i < 16; ++i) b.scales[i] = nibble(s + 4, i);
  two_bit_codes(s + 12, b.codes);
}

inline void iq3_k(const uint8_t* s, Block& b) {
  scale_and_shifts(s, b);
  for (int i = 0; i < 16; ++i) b.scales[i] = signed_odd(nibble(s + 6, i), field<1>(s + 4, i));
  two_bit_codes(s + 14, b.codes);
  high_bits(s + 78, b.codes, 2);
}

inline void iq4_k(const uint8_t* s, Block& b) {
  scale_and_shifts(s, b);
  six_bit_scales(s + 4, b);
  nibble_runs(s + 16, 16, b);
}

inline void iq5_k(const uint8_t* s, Block& b) {
  scale_and_shifts(s, b);
  six_bit_scales(s + 4, b);
  nibble_runs(s + 16, 32, b);
  high_bits(s + 144, b.codes, 4);
}

inline void iq6_k(const uint8_t* s, Block& b) {
  scale_and_shifts(s, b);
  std::copy_n(s + 4, 16, b.scales);
  nibble_runs(s + 20, 32, b);
  for (int i = 0; i < 8; ++i) merge(s + 148 + i / 4 * 32, 32, i % 4 * 2, 2, b.codes + 32 * i, 4);
}

inline void iq2_ks(const uint8_t* s, Block& b) {
  b.shifts = s[0];
  for (int i = 0; i < 8; ++i) b.scales[i] = (nibble(s + 2, i) | field<1>(s + 1, i) << 4) - 16;
  two_bit_codes(s + 6, b.codes);
}

inline void iq3_ks(const uint8_t* s, Block& b) {
  b.shifts = s[1];
  for (int i = 0; i < 8; ++i) b.scales[i] = (dealt<4>(s + 2, 4, i) | field<1>(s, i) << 4) - 16;
  two_bit_codes(s + 6, b.codes);
  high_bits(s + 70, b.codes, 2);
}

// Each group's byte is an odd scale, with the shift in place of its last bit.
inline void odd_scales(const uint8_t* bytes, int step, Block& b) {
  b.shifts = 0;
  for (int i = 0; i < 8; ++i) {
    b.scales[i] = (bytes[i * step] | 1) - 128;
    b.shifts |= (bytes[i * step] & 1) << i;
  }
}

inline void iq4_ks(const uint8_t* s, Block& b) {
  odd_scales(s, 1, b);
  nibble_runs(s + 8, 16, b);
}

inline void iq5_ks(const uint8_t* s, Block& b) {
  odd_scales(s, 1, b);
  nibble_runs(s + 8, 32, b);
  high_bits(s + 136, b.codes, 4);
}

// IQ4_KS, with a group's byte in the last bits of its eight words. Their other bits are a Gray
// code.
inline void iq4_kss(const uint8_t* s, Block& b) {
  uint8_t plain[136] = {};
  for (int i = 0; i < 64; ++i) {
    const int word = read<uint16_t>(s + 2 * i), rest = word & ~1;
    plain[i / 8] |= (word & 1) << i % 8;
    write<uint16_t>(plain + 8 + 2 * i, rest ^ rest >> 1);
  }
  iq4_ks(plain, b);
}

inline void iq2_kl(const uint8_t* s, Block& b) {
  uint8_t pairs[128];
  for (int i = 0; i < 8; ++i) {
    b.scales[i] = (dealt<4>(s + 2, 4, i) | field<2>(s, i) << 4) - 32;
    merge(s + 6 + i / 2 * 16, 16, i % 2 * 4, 4, pairs + 16 * i, 0);
    merge(s + 70, 16, i, 1, pairs + 16 * i, 4);
  }
  for (int i = 0; i < 128; i += 4) {
    for (int j = 0; j < 4; ++j) b.indices[i + j] = pairs[i + j % 2 * 2 + j / 2];
  }
}

inline void iq1_kt(const uint8_t* s, Block& b) {
  for (int i = 0; i < 32; ++i) {
    b.scales[i / 4] = s[i / 4] & 15;
    b.indices[i] = s[8 + i] | dealt<4>(s + 40, 16, i) << 8 | (s[i / 4] >> (4 + i % 4) & 1) << 12;
  }
}

// ik_llama.cpp's products raise these two types' scales, though its plain dequantizers do not.
inline void whole_seeds(const uint8_t* s, float gain, Block& b) {
  b.d = std::bit_cast<uint32_t>(std::bit_cast<float>(b.d) * gain);
  for (int i = 0; i < 8; ++i) b.scales[i] = dealt<4>(s, 4, i);
  std::memcpy(b.indices, s + 4, 64);
}

inline void iq2_kt(const uint8_t* s, Block& b) { whole_seeds(s, 1.05f, b); }

inline void iq3_kt(const uint8_t* s, Block& b) {
  whole_seeds(s, 1.01f, b);
  high_bits(s + 68, b.codes, 0);
}

// A bit of each group is the sixteenth of all its seeds.
inline void iq4_kt(const uint8_t* s, Block& b) {
  for (int i = 0; i < 64; ++i) {
    const auto word = read<uint32_t>(s + i / 8 * 4);
    const int top = (word >> (8 + i % 8 * 3) & 7) | (word & 1) << 3;
    b.scales[i / 8] = (word >> 1 & 127) - 64;
    b.indices[i] = s[32 + i] | dealt<4>(s + 96, 32, i) << 8 | top << 12;
  }
}

}  // namespace moeray::readers

// ik_llama.cpp's _R4 and _R8 types, whose blocks hold four or eight rows.
#pragma once

#include "weights/readers/ik.h"
#include "weights/readers/llama_cpp.h"

namespace moeray::readers {

// Which of a chunk's eight quads each field of a row's words holds.
using Order = int[8];
constexpr Order kInOrder = {0, 1, 2, 3, 4, 5, 6, 7}, kEvenFirst = {0, 2, 4, 6, 1, 3, 5, 7},
                kByHalves = {0, 4, 1, 5, 2, 6, 3, 7}, kMiddlesSwapped = {0, 2, 1, 3, 4, 6, 5, 7};

// One row of such a block. Each part of the block deals its bytes or words to the rows in turn.
// Offsets count one row's bytes.
struct Interleaved {
  const uint8_t* block;
  int row, rows;

  template <class T = uint8_t>
  T get(int at, int index = 0) const {
    return read<T>(block + at * rows + (index * rows + row) * sizeof(T));
  }

  uint8_t byte_of_words(int at, int index) const {
    return get<uint32_t>(at, index / 4) >> index % 4 * 8;
  }

  template <int Width>
  int dealt(int at, int bytes, int index) const {
    return readers::dealt<Width>(block + at * rows + row, bytes, index, rows);
  }

  // As `readers::merge`, for whole chunks.
  template <int Width>
  void merge(int at, int chunks, const Order& order, uint8_t* codes, int to = 0) const {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      for (int i = 0; i < 8; ++i) {
        const auto word = get<uint32_t>(at, chunk * Width + i * Width / 8);
        const uint32_t fields = word >> i * Width % 8 & 0x01010101u * ((1 << Width) - 1);
        uint8_t* quad = codes + 32 * chunk + 4 * order[i];
        write(quad, (to ? read<uint32_t>(quad) : 0) | fields << to);
      }
    }
  }
};

inline void q4_0_r8(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  s.merge<4>(2, 1, kByHalves, b.codes);
}

inline void mxfp4_r8(Interleaved s, Block& b) {
  b.d = power_of_two(s.get(0));
  s.merge<4>(1, 1, kByHalves, b.codes);
}

template <int Columns>
void q8_r8(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  for (int i = 0; i < Columns / 4; ++i) write(b.codes + 4 * i, s.get<uint32_t>(2, i) ^ 0x80808080);
}

inline void iq4_nl_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  s.merge<4>(2, 1, kEvenFirst, b.codes);
}

inline void q5_0_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  s.merge<4>(6, 1, kEvenFirst, b.codes);
  s.merge<1>(2, 1, kByHalves, b.codes, 4);
}

inline void q6_0_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  s.merge<4>(10, 1, kEvenFirst, b.codes);
  s.merge<2>(2, 1, kInOrder, b.codes, 4);
}

// The high two bits of each, and then the low four.
inline void six_bit_scales(Interleaved s, int at, int count, Block& b) {
  for (int i = 0; i < count; ++i) {
    const int low = s.dealt<4>(at + count / 4, count / 2, i);
    b.scales[i] = (low | s.dealt<2>(at, count / 4, i) << 4) - 32;
  }
}

inline void q2_k_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0), b.dmin = s.get<uint16_t>(2);
  for (int i = 0; i < 16; ++i) b.scales[i] = s.get(4, i) & 15, b.mins[i] = s.get(4, i) >> 4;
  s.merge<2>(20, 8, kInOrder, b.codes);
}

inline void q3_k_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  six_bit_scales(s, 2, 16, b);
  s.merge<2>(46, 8, kInOrder, b.codes);
  s.merge<1>(14, 8, kInOrder, b.codes, 2);
}

inline void k_header_and_nibbles(Interleaved s, int codes_at, Block& b) {
  b.d = s.get<uint16_t>(0), b.dmin = s.get<uint16_t>(2);
  for (int i = 0; i < 8; ++i) {
    const int low = s.get(8, i), high = s.dealt<4>(4, 4, i);
    b.scales[i] = (low & 15) | (high & 3) << 4;
    b.mins[i] = low >> 4 | high >> 2 << 4;
  }
  s.merge<4>(codes_at, 8, kEvenFirst, b.codes);
}

inline void q4_k_r4(Interleaved s, Block& b) { k_header_and_nibbles(s, 16, b); }

inline void q5_k_r4(Interleaved s, Block& b) {
  k_header_and_nibbles(s, 48, b);
  s.merge<1>(16, 8, kMiddlesSwapped, b.codes, 4);
}

inline void q6_k_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  for (int i = 0; i < 16; ++i) b.scales[i] = s.get(2, i);
  s.merge<4>(82, 8, kEvenFirst, b.codes);
  s.merge<2>(18, 8, kMiddlesSwapped, b.codes, 4);
}

inline void iq4_xs_r8(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  six_bit_scales(s, 2, 8, b);
  s.merge<4>(8, 8, kInOrder, b.codes);
}

inline void scale_and_shifts(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0), b.shifts = 0;
  for (int i = 0; i < 16; ++i) b.shifts |= s.dealt<1>(2, 2, i) << i;
}

inline void iq2_k_r4(Interleaved s, Block& b) {
  scale_and_shifts(s, b);
  for (int i = 0; i < 16; ++i) b.scales[i] = s.dealt<4>(4, 8, i);
  s.merge<2>(12, 8, kInOrder, b.codes);
}

inline void iq3_k_r4(Interleaved s, Block& b) {
  scale_and_shifts(s, b);
  for (int i = 0; i < 16; ++i) b.scales[i] = signed_odd(s.dealt<4>(6, 8, i), s.dealt<1>(4, 2, i));
  s.merge<2>(14, 8, kInOrder, b.codes);
  s.merge<1>(78, 8, kInOrder, b.codes, 2);
}

inline void iq4_k_r4(Interleaved s, Block& b) {
  scale_and_shifts(s, b);
  six_bit_scales(s, 4, 16, b);
  s.merge<4>(16, 8, kEvenFirst, b.codes);
}

inline void iq5_k_r4(Interleaved s, Block& b) {
  iq4_k_r4(s, b);
  s.merge<1>(144, 8, kEvenFirst, b.codes, 4);
}

inline void iq4_ks_r4(Interleaved s, Block& b) {
  odd_scales(s.block + s.row, s.rows, b);
  s.merge<4>(8, 8, kEvenFirst, b.codes);
}

inline void iq5_ks_r4(Interleaved s, Block& b) {
  iq4_ks_r4(s, b);
  s.merge<1>(136, 8, kEvenFirst, b.codes, 4);
}

// A group's word has a bit of its scale in each byte, below seven bits of signs in a Gray code.
inline void signs_and_scales(Interleaved s, Block& b) {
  for (int group = 0; group < 8; ++group) {
    b.scales[group] = 0;
    for (int i = 0; i < 4; ++i) {
      const int byte = s.byte_of_words(2, 4 * group + i), rest = byte & ~1;
      b.scales[group] |= (byte & 1) << i;
      write(b.codes + 32 * group + 8 * i, spread(rest ^ rest >> 1));
    }
  }
}

inline void iq2_xxs_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  signs_and_scales(s, b);
  for (int i = 0; i < 32; ++i) b.indices[i] = s.byte_of_words(34, i);
}

inline void iq3_xxs_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  signs_and_scales(s, b);
  for (int i = 0; i < 64; ++i) b.indices[i] = s.get<uint64_t>(34, i / 8) >> i % 8 * 8 & 255;
}

inline void paired_scales(Interleaved s, int at, Block& b) {
  for (int i = 0; i < 16; ++i) b.scales[i] = s.get(at, i / 2) >> i % 2 * 4 & 15;
}

inline void iq2_xs_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  for (int i = 0; i < 32; ++i) {
    const uint16_t word = s.get<uint64_t>(2, i / 4) >> i % 4 * 16;
    b.indices[i] = word & 511;
    write(b.codes + 8 * i, spread(word >> 9 ^ word >> 9 << 1));
  }
  paired_scales(s, 66, b);
}

inline void iq2_s_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  for (int i = 0; i < 32; ++i) {
    b.indices[i] = s.byte_of_words(2, i) | (s.get(34, i / 4) >> i % 4 * 2 & 3) << 8;
    write(b.codes + 8 * i, spread(s.byte_of_words(42, i)));
  }
  paired_scales(s, 74, b);
}

inline void iq3_s_r4(Interleaved s, Block& b) {
  b.d = s.get<uint16_t>(0);
  for (int i = 0; i < 64; ++i) {
    const int low = s.get(2, i / 8 * 8 + i % 4 * 2 + i / 4 % 2);
    b.indices[i] = low | (s.get(66, i / 8) >> i % 8 & 1) << 8;
  }
  s.merge<1>(74, 8, kInOrder, b.codes);
  for (int i = 0; i < 8; ++i) b.scales[i] = s.dealt<4>(106, 4, i);
}

// The IQ1 types have blocks of 32 columns, which are read eight at a time.
inline void iq1_s_r4(Interleaved s, Block& b) {
  for (int i = 0; i < 32; ++i) {
    const int at = i / 4 * 6, high = s.get<uint16_t>(at + 4);
    b.indices[i] = s.get(at, i % 4) | (high >> i % 4 * 3 & 7) << 8 | high >> 15 << 11;
    b.scales[i / 4] = high >> 12 & 7;
  }
}

inline void iq1_m_r4(Interleaved s, Block& b) {
  for (int i = 0; i < 32; ++i) {
    const int at = i / 4 * 7, half = i / 2 % 2;
    b.indices[i] = s.get(at, i % 4) | (s.get(at + 4, half) >> i % 2 * 4 & 15) << 8;
    b.scales[i / 2] = s.get(at + 6) >> half * 4 & 15;
  }
}

}  // namespace moeray::readers

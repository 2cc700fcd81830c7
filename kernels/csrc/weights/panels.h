// Interleaving the rows of one block of a panel, as core/layouts.h describes.
#pragma once

#include <utility>

#include "core/layouts.h"
#include "weights/readers/block.h"

namespace moeray {

// As many rows as fill a vector with one `Unit` of each.
template <class Unit>
struct Square {
  static constexpr int kSize = 16 / sizeof(Unit);
  using Vector [[gnu::vector_size(16)]] = Unit;
  Vector lines[kSize];

  // Line i gets unit i of each of the rows that `bytes_of` points to.
  template <class BytesOf>
  [[gnu::always_inline]] explicit Square(BytesOf bytes_of) {
    for (int row = 0; row < kSize; ++row) lines[row] = read<Vector>(bytes_of(row));
#pragma GCC unroll 4
    for (int round = 1; round < kSize; round *= 2) mix(std::make_integer_sequence<int, kSize>{});
  }

 private:
  template <int... I>
  [[gnu::always_inline]] void mix(std::integer_sequence<int, I...>) {
    const Square before = *this;
#pragma GCC unroll 8
    for (int i = 0; i < kSize / 2; ++i) {
      const Vector a = before.lines[i], b = before.lines[kSize / 2 + i];
      lines[2 * i] = __builtin_shufflevector(a, b, (I / 2 + I % 2 * kSize)...);
      lines[2 * i + 1] = __builtin_shufflevector(a, b, (kSize / 2 + I / 2 + I % 2 * kSize)...);
    }
  }
};

// The 32 bytes of each of four rows, by quad.
struct Quads {
  Square<uint32_t> halves[2];

  template <class BytesOf>
  [[gnu::always_inline]] explicit Quads(BytesOf bytes_of)
      : halves{Square<uint32_t>(bytes_of),
               Square<uint32_t>([&](int row) { return bytes_of(row) + 16; })} {}

  // Their share of a plane, from `Width` bits at `shift` of each byte.
  template <int Width>
  [[gnu::always_inline]] void write_plane(int shift, uint8_t* rows) const {
    constexpr uint32_t mask = 0x01010101u * ((1 << Width) - 1);
    Square<uint32_t>::Vector words[Width] = {};
#pragma GCC unroll 8
    for (int quad = 0; quad < 8; ++quad) {
      const auto fields = halves[quad / 4].lines[quad % 4] >> shift & mask;
      words[quad * Width / 8] |= fields << quad * Width % 8;
    }
    for (int word = 0; word < Width; ++word) write(rows + word * kVectorBytes, words[word]);
  }
};

// The planes of four rows' 32 indices from `first` on, and from this bit on.
template <Layout L, int Bit = 0>
void write_indices(const Block* four, int first, uint8_t* rows) {
  if constexpr (Bit < L.index_bits) {
    uint8_t fields[4][32];
    for (int row = 0; row < 4; ++row) {
      for (int i = 0; i < 32; ++i) fields[row][i] = four[row].indices[first + i] >> Bit;
    }
    const Quads quads([&](int row) { return fields[row]; });
    quads.write_plane<L.plane_bits(Bit)>(0, rows + Bit * kVectorBytes);
    write_indices<L, Bit + L.plane_bits(Bit)>(four, first, rows);
  }
}

template <Layout L>
void write_subs(const Block (&blocks)[kPanelRows], uint8_t* subs) {
  for (int first = 0; first < kPanelRows; first += 16, subs += 16) {
    const Square<uint8_t> scales([&](int row) { return blocks[first + row].scales; });
    const Square<uint8_t> mins([&](int row) { return blocks[first + row].mins; });
    for (int g = 0; g < L.groups(); ++g) {
      if (L.subs == Subs::kNibbles) {
        write(subs + g * kPanelRows, scales.lines[g] | mins.lines[g] << 4);
      } else if (L.subs == Subs::kIndexed) {
        if (g % 2) write(subs + g / 2 * kPanelRows, scales.lines[g - 1] | scales.lines[g] << 4);
      } else {
        write(subs + g * kPanelRows, scales.lines[g]);
        if (L.has_min) write(subs + (L.groups() + g) * kPanelRows, mins.lines[g]);
      }
    }
  }
}

template <Layout L>
void write_integers(const Block (&blocks)[kPanelRows], uint8_t* out) {
  for (int chunk = 0; L.bits() && chunk < L.block / 32; ++chunk) {
    for (int first = 0; first < kPanelRows; first += 4) {
      const Quads quads([&](int row) { return blocks[first + row].codes + 32 * chunk; });
      uint8_t* low = out + chunk * L.bits() * kVectorBytes + 4 * first;
      if constexpr (L.low_bits > 0) quads.write_plane<L.low_bits>(0, low);
      if constexpr (L.high_bits > 0)
        quads.write_plane<L.high_bits>(L.low_bits, low + L.low_bits * kVectorBytes);
    }
  }
  for (int i = 0; L.index_bits && i < L.block / L.entry_columns / 32; ++i) {
    uint8_t* planes = out + L.indices_at() + i * L.index_bits * kVectorBytes;
    for (int first = 0; first < kPanelRows; first += 4)
      write_indices<L>(blocks + first, 32 * i, planes + 4 * first);
  }
  if constexpr (L.subs != Subs::kNone) write_subs<L>(blocks, out + L.subs_at());
  for (int row = 0; row < kPanelRows; ++row) {
    const Block& b = blocks[row];
    if (L.shift) write(out + L.shifts_at() + 2 * row, b.shifts);
    std::memcpy(out + L.d_at() + L.d_bytes() * row, &b.d, L.d_bytes());
    if (L.has_min) write(out + L.d_at() + 2 * (kPanelRows + row), b.dmin);
  }
}

// An FP8 row starts with its scale.
template <Layout L>
void write_floats(const uint8_t* const (&rows)[kPanelRows], uint8_t* out) {
  constexpr int skipped = L.kind == Kind::kFP8 ? 4 : 0;
  using Unit = std::conditional_t<L.kind == Kind::kFP8, uint8_t,
                                  std::conditional_t<L.kind == Kind::kF16, uint16_t, uint32_t>>;
  constexpr int size = Square<Unit>::kSize;
  for (int at = 0; at < L.block * L.bits() / 8; at += 16) {
    for (int first = 0; first < kPanelRows; first += size) {
      const Square<Unit> square([&](int row) { return rows[first + row] + skipped + at; });
      for (int i = 0; i < size; ++i)
        write(out + at * kPanelRows + (i * kPanelRows + first) * sizeof(Unit), square.lines[i]);
    }
  }
  for (int row = 0; L.kind == Kind::kFP8 && row < kPanelRows; ++row) {
    // The loops would read a NaN's code as 480, so its block's scale carries it.
    uint8_t largest = 0;
    for (int i = 0; i < L.block; ++i) largest = std::max<uint8_t>(largest, rows[row][4 + i] & 0x7f);
    write(out + L.d_at() + 4 * row, largest == 0x7f ? NAN : read<float>(rows[row]));
  }
}

}  // namespace moeray

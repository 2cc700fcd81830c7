// The AMX instructions in software. Whatever would fault on the hardware aborts here.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace tile_model {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct Tile {
  int rows, row_bytes;
  uint8_t bytes[16][64];

  template <class T>
  T at(int row, int index) const {
    T value;
    std::memcpy(&value, bytes[row] + index * sizeof(T), sizeof value);
    return value;
  }
};

inline thread_local Config present;
inline thread_local Tile tiles[8];

inline void expect(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "tile fault: %s\n", rule);
  std::abort();
}

inline void configure(const void* memory) {
  std::memcpy(&present, memory, sizeof present);
  const Config& config = present;
  expect(config.palette == 1 && config.start_row == 0, "palette 1 and start row 0");
  for (uint8_t byte : config.reserved) expect(byte == 0, "reserved bytes are zero");
  for (int i = 0; i < 16; ++i) {
    const int rows = config.rows[i], row_bytes = config.row_bytes[i];
    expect(rows <= (i < 8 ? 16 : 0) && row_bytes <= 64 && !rows == !row_bytes,
           "eight tiles of at most 16 rows of 64 bytes");
    if (i < 8) tiles[i] = {rows, row_bytes, {}};
  }
}

inline void report(void* memory) { std::memcpy(memory, &present, sizeof present); }

inline Tile& tile(int index) {
  expect(index >= 0 && index < 8 && tiles[index].rows, "a tile is configured on its thread");
  expect(tiles[index].row_bytes % 4 == 0, "rows are whole words");
  return tiles[index];
}

inline void zero(int index) { std::memset(tile(index).bytes, 0, sizeof(Tile::bytes)); }

inline void load(int index, const void* base, long stride) {
  Tile& t = tile(index);
  for (int row = 0; row < t.rows; ++row) {
    std::memcpy(t.bytes[row], static_cast<const char*>(base) + row * stride, t.row_bytes);
  }
}

inline void store(int index, void* base, long stride) {
  const Tile& t = tile(index);
  for (int row = 0; row < t.rows; ++row) {
    std::memcpy(static_cast<char*>(base) + row * stride, t.bytes[row], t.row_bytes);
  }
}

template <class Sum, class A, class B, class Term>
[[gnu::noinline]] void product(int sums, int left, int right, Term term) {
  expect(sums != left && sums != right && left != right, "a product takes three different tiles");
  Tile& c = tile(sums);
  const Tile &a = tile(left), &b = tile(right);
  expect(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
         "a product's shapes agree");
  constexpr int per_word = 4 / sizeof(A);
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) {
      Sum sum = c.at<Sum>(m, n);
      for (int k = 0; k < b.rows * per_word; ++k) {
        sum += term(a.at<A>(m, k), b.at<B>(k / per_word, n * per_word + k % per_word));
      }
      std::memcpy(c.bytes[m] + 4 * n, &sum, 4);
    }
  }
}

template <class Byte>
void signed_by(int sums, int left, int right) {
  product<uint32_t, int8_t, Byte>(sums, left, right, [](int a, int b) { return a * b; });
}

inline void bf16_by_bf16(int sums, int left, int right) {
  const auto value = [](uint32_t bits) {
    return std::bit_cast<float>((bits & 0x7f80 ? bits : bits & 0x8000) << 16);  // no subnormals
  };
  product<float, uint16_t, uint16_t>(sums, left, right,
                                     [=](uint16_t a, uint16_t b) { return value(a) * value(b); });
}

}  // namespace tile_model

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbsud
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig tile_model::configure
#define _tile_storeconfig tile_model::report
#define _tile_zero tile_model::zero
#define _tile_loadd tile_model::load
#define _tile_stream_loadd tile_model::load
#define _tile_stored tile_model::store
#define _tile_dpbsud tile_model::signed_by<uint8_t>
#define _tile_dpbssd tile_model::signed_by<int8_t>
#define _tile_dpbf16ps tile_model::bf16_by_bf16

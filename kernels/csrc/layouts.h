// How packed weights lie in memory.
//
// A matrix is a run of panels of 32 rows, and a panel is a run of blocks of columns. Rows are
// interleaved, so that a vector's lanes are outputs and no horizontal sum is needed.
//
// An integer block holds, in this order:
//   codes  For each 32 columns, a low bit plane and then a high one (which may be absent).
//          A plane of w bits is u8[w][32 rows][4]. Column 4k + c of a row is the w-bit field
//          at bit (k * w) % 8 of byte [k * w / 8][row][c].
//   subs   [groups][32 rows] scales, then as many minimums, as `Subs` says.
//   d      [32 rows] float16 or bfloat16.
//   dmin   [32 rows] float16, if `has_min`.
// weight = d * sub_scale * (value - zero) - dmin * sub_min, where value is the code, or its
// entry in the table if there is one. Without subs, sub_scale and sub_min are 1.
//
// A float block is 32 columns: F32 and F16 as [32][32 rows], BF16 as [16][32 rows][2].
#pragma once

#include <cstddef>
#include <cstdint>

namespace moeray {

constexpr int kPanelRows = 32;
constexpr int kVectorBytes = 4 * kPanelRows;

enum class Kind { kInteger, kF32, kF16, kBF16 };

enum class Subs {
  kNone,
  kBytes,    // i8 scales, and with `has_min` as many u8 minimums
  kNibbles,  // one byte: the scale in its low half, the minimum in its high half
};

enum class Table { kNone, kNonLinear, kFloat4 };

// Indexed by Table. Entries include the layout's zero.
inline constexpr uint8_t kTables[3][16] = {
    {},
    {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
};

struct Layout {
  Kind kind = Kind::kInteger;
  int low_bits = 0;
  int high_bits = 0;
  int group = 32;  // columns that share a scale
  int block = 32;
  int zero = 0;
  bool has_min = false;
  Subs subs = Subs::kNone;
  Table table = Table::kNone;
  bool bf16_scale = false;

  constexpr int groups() const { return block / group; }
  constexpr int bits() const { return low_bits + high_bits; }
  constexpr int subs_at() const { return block * bits() * kPanelRows / 8; }
  constexpr int d_at() const {
    const int arrays = subs == Subs::kNone ? 0 : subs == Subs::kBytes && has_min ? 2 : 1;
    return subs_at() + arrays * groups() * kPanelRows;
  }
  constexpr int block_bytes() const {
    return kind == Kind::kInteger ? d_at() + (has_min ? 4 : 2) * kPanelRows : subs_at();
  }
  constexpr size_t panel_bytes(size_t columns) const { return columns / block * block_bytes(); }
};

struct Format {
  const char* name;
  Layout layout;
};

// clang-format off
inline constexpr Format kFormats[] = {
    {"F32",    {.kind = Kind::kF32, .low_bits = 32}},
    {"F16",    {.kind = Kind::kF16, .low_bits = 16}},
    {"BF16",   {.kind = Kind::kBF16, .low_bits = 16}},
    {"Q8_0",   {.low_bits = 8, .zero = 128}},
    {"Q4_0",   {.low_bits = 4, .zero = 8}},
    {"Q4_1",   {.low_bits = 4, .has_min = true}},
    {"Q5_0",   {.low_bits = 4, .high_bits = 1, .zero = 16}},
    {"Q5_1",   {.low_bits = 4, .high_bits = 1, .has_min = true}},
    {"Q2_K",   {.low_bits = 2, .group = 16, .block = 256, .has_min = true, .subs = Subs::kNibbles}},
    {"Q3_K",   {.low_bits = 2, .high_bits = 1, .group = 16, .block = 256, .zero = 4, .subs = Subs::kBytes}},
    {"Q4_K",   {.low_bits = 4, .block = 256, .has_min = true, .subs = Subs::kBytes}},
    {"Q5_K",   {.low_bits = 4, .high_bits = 1, .block = 256, .has_min = true, .subs = Subs::kBytes}},
    {"Q6_K",   {.low_bits = 4, .high_bits = 2, .group = 16, .block = 256, .zero = 32, .subs = Subs::kBytes}},
    {"IQ4_NL", {.low_bits = 4, .zero = 128, .table = Table::kNonLinear}},
    {"IQ4_XS", {.low_bits = 4, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear}},
    {"MXFP4",  {.low_bits = 4, .zero = 12, .table = Table::kFloat4, .bf16_scale = true}},
    {"INT4",   {.low_bits = 4, .zero = 8, .bf16_scale = true}},
};
// clang-format on

constexpr int kFormatCount = sizeof(kFormats) / sizeof(Format);

}  // namespace moeray

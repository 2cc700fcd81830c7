// How packed weights lie in memory.
//
// A matrix is a run of panels of 32 rows, and a panel is a run of blocks of columns. Rows are
// interleaved, so that a vector's lanes are outputs and no horizontal sum is needed.
//
// A plane holds 32 fields of w bits for each row, as u8[w][32 rows][4]. Field 4k + c of a row is
// at bit (k * w) % 8 of byte [k * w / 8][row][c].
//
// An integer block holds, in this order:
//   codes    For each 32 columns, a plane of low bits and then one of high bits. Either may be
//            absent.
//   indices  If there is a codebook: for each 32 indices, a plane of 8 bits and one of the rest.
//            An entry holds the low three bits of `entry_columns` codes, column 4k + c at bit 4k
//            of byte c. The high plane, if any, is the fourth bit.
//   subs     Scales and minimums of the block's groups, as `Subs` says.
//   d        [32 rows] float16 or bfloat16.
//   dmin     [32 rows] float16, if `has_min`.
// weight = d / divisor * sub_scale * (value - zero) - dmin * sub_min, where value is the code, or
// its entry in the table if there is one. Without subs, sub_scale and sub_min are 1.
//
// A float block is 32 columns: F32 and F16 as [32][32 rows], BF16 as [16][32 rows][2].
// An FP8 block is e4m3 [128][32 rows], then a float32 scale for each row.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moeray {

constexpr int kPanelRows = 32;
constexpr int kVectorBytes = 4 * kPanelRows;

enum class Kind { kInteger, kF32, kF16, kBF16, kFP8 };

enum class Subs {
  kNone,
  kBytes,    // [groups][32 rows] i8 scales, and with `has_min` as many u8 minimums
  kNibbles,  // [groups][32 rows]: the scale in a byte's low half, the minimum in its high half
  kOdd,      // [groups / 2][32 rows]: a nibble s for each group, low half first, meaning 2s + 1
};

enum class Table { kNone, kNonLinear, kFloat4, kIq1, kIq2, kIq3Xxs, kIq3 };

// Indexed by Table. Entries include the layout's zero.
inline constexpr uint8_t kTables[7][16] = {
    {},
    {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {2, 10, 18, 0, 0, 8, 16},
    {136, 153, 171, 0, 0, 0, 0, 0, 120, 103, 85},
    {132, 140, 148, 156, 164, 172, 180, 190, 124, 116, 108, 100, 92, 84, 76, 66},
    {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0},
};

struct Layout {
  Kind kind = Kind::kInteger;
  int low_bits = 0;
  int high_bits = 0;
  int index_bits = 0;
  int entry_columns = 8;
  int group = 32;  // columns that share a scale
  int block = 32;
  int zero = 0;
  bool has_min = false;
  Subs subs = Subs::kNone;
  Table table = Table::kNone;
  bool bf16_scale = false;
  int divisor = 1;

  constexpr int groups() const { return block / group; }
  constexpr int bits() const { return low_bits + high_bits; }
  constexpr int indices_at() const { return block * bits() * kPanelRows / 8; }
  constexpr int subs_at() const {
    return indices_at() + block / entry_columns * index_bits * kPanelRows / 8;
  }
  constexpr int d_at() const {
    if (subs == Subs::kNone) return subs_at();
    const int bits = subs == Subs::kOdd ? 4 : subs == Subs::kBytes && has_min ? 16 : 8;
    return subs_at() + bits * groups() * kPanelRows / 8;
  }
  constexpr int block_bytes() const {
    if (kind == Kind::kInteger) return d_at() + (has_min ? 4 : 2) * kPanelRows;
    return d_at() + (kind == Kind::kFP8 ? 4 * kPanelRows : 0);
  }
  constexpr size_t panel_bytes(size_t columns) const { return columns / block * block_bytes(); }
  // An IQ2 or IQ3 entry fits 16 bits if its high half is shifted this far down into its gaps.
  constexpr int fold_shift() const { return entry_columns == 4 ? 12 : 14; }
  // The largest |value - zero|.
  constexpr int magnitude() const {
    return zero ? zero : table == Table::kNone ? (1 << bits()) - 1 : 255;
  }
};

struct Format {
  const char* name;
  int source_bytes;  // of one row's block in a checkpoint
  Layout layout;
};

// clang-format off
inline constexpr Format kFormats[] = {
    {"F32",     128, {.kind = Kind::kF32, .low_bits = 32}},
    {"F16",      64, {.kind = Kind::kF16, .low_bits = 16}},
    {"BF16",     64, {.kind = Kind::kBF16, .low_bits = 16}},
    {"FP8",     132, {.kind = Kind::kFP8, .low_bits = 8, .block = 128}},
    {"Q8_0",     34, {.low_bits = 8, .zero = 128}},
    {"Q4_0",     18, {.low_bits = 4, .zero = 8}},
    {"Q4_1",     20, {.low_bits = 4, .has_min = true}},
    {"Q5_0",     22, {.low_bits = 4, .high_bits = 1, .zero = 16}},
    {"Q5_1",     24, {.low_bits = 4, .high_bits = 1, .has_min = true}},
    {"Q2_K",     84, {.low_bits = 2, .group = 16, .block = 256, .has_min = true, .subs = Subs::kNibbles}},
    {"Q3_K",    110, {.low_bits = 2, .high_bits = 1, .group = 16, .block = 256, .zero = 4, .subs = Subs::kBytes}},
    {"Q4_K",    144, {.low_bits = 4, .block = 256, .has_min = true, .subs = Subs::kBytes}},
    {"Q5_K",    176, {.low_bits = 4, .high_bits = 1, .block = 256, .has_min = true, .subs = Subs::kBytes}},
    {"Q6_K",    210, {.low_bits = 4, .high_bits = 2, .group = 16, .block = 256, .zero = 32, .subs = Subs::kBytes}},
    {"IQ4_NL",   18, {.low_bits = 4, .zero = 128, .table = Table::kNonLinear}},
    {"IQ4_XS",  136, {.low_bits = 4, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear}},
    {"MXFP4",    17, {.low_bits = 4, .zero = 12, .table = Table::kFloat4, .bf16_scale = true}},
    {"INT4",     18, {.low_bits = 4, .zero = 8, .bf16_scale = true}},
    {"IQ1_S",    50, {.index_bits = 12, .block = 256, .zero = 9, .subs = Subs::kOdd, .table = Table::kIq1, .divisor = 8}},
    {"IQ1_M",    56, {.index_bits = 12, .group = 16, .block = 256, .zero = 9, .subs = Subs::kOdd, .table = Table::kIq1, .divisor = 8}},
    {"IQ2_XXS",  66, {.high_bits = 1, .index_bits = 8, .block = 256, .zero = 128, .subs = Subs::kOdd, .table = Table::kIq2, .divisor = 8}},
    {"IQ2_XS",   74, {.high_bits = 1, .index_bits = 9, .group = 16, .block = 256, .zero = 128, .subs = Subs::kOdd, .table = Table::kIq2, .divisor = 8}},
    {"IQ2_S",    82, {.high_bits = 1, .index_bits = 10, .group = 16, .block = 256, .zero = 128, .subs = Subs::kOdd, .table = Table::kIq2, .divisor = 8}},
    {"IQ3_XXS",  98, {.high_bits = 1, .index_bits = 8, .entry_columns = 4, .block = 256, .zero = 128, .subs = Subs::kOdd, .table = Table::kIq3Xxs, .divisor = 4}},
    {"IQ3_S",   110, {.high_bits = 1, .index_bits = 9, .entry_columns = 4, .block = 256, .zero = 15, .subs = Subs::kOdd, .table = Table::kIq3}},
};
// clang-format on

constexpr int kFormatCount = sizeof(kFormats) / sizeof(Format);
constexpr int kBF16Format = 2;
static_assert(kFormats[kBF16Format].layout.kind == Kind::kBF16);

// By format. Filled from the `gguf` package before a matrix of that format is packed.
constexpr int kCodebookEntries = 4096;
extern uint32_t codebooks[kFormatCount][kCodebookEntries];
extern uint16_t folded_codebooks[kFormatCount][kCodebookEntries];  // see Layout::fold_shift

}  // namespace moeray

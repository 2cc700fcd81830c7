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
//   indices  If the layout has `Entries`: for each 32 indices, planes of their bits from the lowest
//            on, each the widest that the bits left can fill. An index gives `entry_columns`
//            values.
//   subs     Scales and minimums of the block's groups, as `Subs` says.
//   shifts   [32 rows] u16, if `shift`. Bit g adds `shift` to the values of group g.
//   d        [32 rows] of `d_kind`.
//   dmin     [32 rows] float16, if `has_min`.
// weight = d / divisor * sub_scale * (value - zero) - dmin * sub_min, where value is the code, or
// its entry in the table if there is one. Without subs, sub_scale and sub_min are 1.
//
// A float block is 32 columns: F32 and F16 as [32][32 rows], BF16 as [16][32 rows][2].
// An FP8 block is e4m3 [128][32 rows], then a float32 scale for each row.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/tables.h"

namespace moeray {

constexpr int kPanelRows = 32;
constexpr int kVectorBytes = 4 * kPanelRows;

enum class Kind { kInteger, kF32, kF16, kBF16, kFP8 };

enum class Subs {
  kNone,
  kBytes,    // [groups][32 rows] i8 scales, and with `has_min` as many u8 minimums
  kNibbles,  // [groups][32 rows]: the scale in a byte's low half, the minimum in its high half
  kIndexed,  // [groups / 2][32 rows]: a nibble for each group, low half first, into `sub_table`
  kFloat8,   // [groups][32 rows] e4m3
};

enum class Entries {
  kNone,
  // An entry holds the low three bits of its codes, column 4k + c at bit 4k of byte c. The high
  // plane, if any, is the fourth bit.
  kCodebook,
  // The table has 32 first values, and then their seconds. Four indices go to columns 0, 4, 2, 6.
  kPairs,
  // An index is a seed. With a high plane, that has the signs, and the trellis only the sizes.
  kTrellis,
};

// All that the loops know of a layout once its values are decoded.
struct Arithmetic {
  int group;
  int span;  // columns that share a float scale
  int zero;
  int magnitude;  // the largest |value - zero|
  bool has_min;

  constexpr bool has_subs() const { return span > group; }
  // Columns whose activations share a scale.
  constexpr int token_block() const { return has_subs() ? span : 32; }
};

struct Layout {
  Kind kind = Kind::kInteger;
  int low_bits = 0;
  int high_bits = 0;
  Entries entries = Entries::kNone;
  int index_bits = 0;
  int entry_columns = 8;
  int group = 32;  // columns that share a scale
  int block = 32;
  int zero = 0;
  bool has_min = false;
  Subs subs = Subs::kNone;
  Table sub_table = Table::kNone;
  Table table = Table::kNone;
  int shift = 0;
  Kind d_kind = Kind::kF16;
  int divisor = 1;

  constexpr int groups() const { return block / group; }
  constexpr int bits() const { return low_bits + high_bits; }
  constexpr int indices_at() const { return block * bits() * kPanelRows / 8; }
  constexpr int subs_at() const {
    return indices_at() + block / entry_columns * index_bits * kPanelRows / 8;
  }
  constexpr int shifts_at() const {
    if (subs == Subs::kNone) return subs_at();
    const int bits = subs == Subs::kIndexed ? 4 : subs == Subs::kBytes && has_min ? 16 : 8;
    return subs_at() + bits * groups() * kPanelRows / 8;
  }
  constexpr int d_at() const { return shifts_at() + (shift ? 2 * kPanelRows : 0); }
  constexpr int d_bytes() const { return d_kind == Kind::kF32 ? 4 : 2; }
  constexpr int block_bytes() const {
    if (kind == Kind::kInteger) return d_at() + (d_bytes() + 2 * has_min) * kPanelRows;
    return d_at() + (kind == Kind::kFP8 ? 4 * kPanelRows : 0);
  }
  constexpr size_t panel_bytes(size_t columns) const { return columns / block * block_bytes(); }
  // The width of the plane that starts at this bit of the indices.
  constexpr int plane_bits(int from) const {
    int width = 8;
    while (width > index_bits - from) width /= 2;
    return width;
  }
  // An IQ2 or IQ3 entry fits 16 bits if its high half is shifted this far down into its gaps.
  constexpr int fold_shift() const { return entry_columns == 4 ? 12 : 14; }

  constexpr Arithmetic arithmetic() const {
    int top = table == Table::kNone ? (1 << bits()) - 1 : 0;
    for (int value : kTables[int(table)]) top = value + shift > top ? value + shift : top;
    const bool whole = subs != Subs::kNone && subs != Subs::kFloat8;
    return {group, whole ? block : group, zero, top > 2 * zero ? top - zero : zero, has_min};
  }
};

// One set of kernels. weights/types.h has the stored types that are packed into each.
struct Format {
  const char* name;
  Layout layout;
};

// clang-format off
inline constexpr Format kFormats[] = {
    {"F32",      {.kind = Kind::kF32, .low_bits = 32}},
    {"F16",      {.kind = Kind::kF16, .low_bits = 16}},
    {"BF16",     {.kind = Kind::kBF16, .low_bits = 16}},
    {"FP8",      {.kind = Kind::kFP8, .low_bits = 8, .block = 128}},
    {"Q8_0",     {.low_bits = 8, .zero = 128}},
    {"Q4_0",     {.low_bits = 4, .zero = 8}},
    {"Q4_1",     {.low_bits = 4, .has_min = true}},
    {"Q5_0",     {.low_bits = 4, .high_bits = 1, .zero = 16}},
    {"Q5_1",     {.low_bits = 4, .high_bits = 1, .has_min = true}},
    {"Q6_0",     {.low_bits = 4, .high_bits = 2, .zero = 32}},
    {"Q2_0",     {.low_bits = 2, .block = 64, .zero = 1}},
    {"Q2_K",     {.low_bits = 2, .group = 16, .block = 256, .has_min = true, .subs = Subs::kNibbles}},
    {"Q3_K",     {.low_bits = 2, .high_bits = 1, .group = 16, .block = 256, .zero = 4, .subs = Subs::kBytes}},
    {"Q4_K",     {.low_bits = 4, .block = 256, .has_min = true, .subs = Subs::kBytes}},
    {"Q5_K",     {.low_bits = 4, .high_bits = 1, .block = 256, .has_min = true, .subs = Subs::kBytes}},
    {"Q6_K",     {.low_bits = 4, .high_bits = 2, .group = 16, .block = 256, .zero = 32, .subs = Subs::kBytes}},
    {"Q8_K_R8",  {.low_bits = 8, .block = 256, .zero = 128}},
    {"IQ4_NL",   {.low_bits = 4, .zero = 128, .table = Table::kNonLinear4}},
    {"IQ4_XS",   {.low_bits = 4, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear4}},
    {"MXFP4",    {.low_bits = 4, .zero = 12, .table = Table::kFloat4, .d_kind = Kind::kBF16}},
    {"NVFP4",    {.low_bits = 4, .group = 16, .block = 128, .zero = 12, .subs = Subs::kFloat8, .table = Table::kFloat4, .d_kind = Kind::kF32, .divisor = 2}},
    {"INT4",     {.low_bits = 4, .zero = 8, .d_kind = Kind::kBF16}},

    {"IQ1_S",    {.entries = Entries::kCodebook, .index_bits = 12, .block = 256, .zero = 9, .subs = Subs::kIndexed, .sub_table = Table::kOdd, .table = Table::kIq1, .divisor = 8}},
    {"IQ1_M",    {.entries = Entries::kCodebook, .index_bits = 12, .group = 16, .block = 256, .zero = 9, .subs = Subs::kIndexed, .sub_table = Table::kUnsigned, .table = Table::kIq1, .divisor = 8}},
    {"IQ2_XXS",  {.high_bits = 1, .entries = Entries::kCodebook, .index_bits = 8, .block = 256, .zero = 64, .subs = Subs::kIndexed, .sub_table = Table::kOdd, .table = Table::kIq2, .divisor = 8}},
    {"IQ2_XS",   {.high_bits = 1, .entries = Entries::kCodebook, .index_bits = 9, .group = 16, .block = 256, .zero = 64, .subs = Subs::kIndexed, .sub_table = Table::kOdd, .table = Table::kIq2, .divisor = 8}},
    {"IQ2_S",    {.high_bits = 1, .entries = Entries::kCodebook, .index_bits = 10, .group = 16, .block = 256, .zero = 64, .subs = Subs::kIndexed, .sub_table = Table::kOdd, .table = Table::kIq2, .divisor = 8}},
    {"IQ3_XXS",  {.high_bits = 1, .entries = Entries::kCodebook, .index_bits = 8, .entry_columns = 4, .block = 256, .zero = 64, .subs = Subs::kIndexed, .sub_table = Table::kOdd, .table = Table::kIq3Xxs, .divisor = 4}},
    {"IQ3_S",    {.high_bits = 1, .entries = Entries::kCodebook, .index_bits = 9, .entry_columns = 4, .block = 256, .zero = 15, .subs = Subs::kIndexed, .sub_table = Table::kOdd, .table = Table::kIq3}},

    {"IQ2_K",    {.low_bits = 2, .group = 16, .block = 256, .zero = 32, .subs = Subs::kIndexed, .sub_table = Table::kSigned, .table = Table::kNonLinear2, .shift = 5}},
    {"IQ3_K",    {.low_bits = 2, .high_bits = 1, .group = 16, .block = 256, .zero = 64, .subs = Subs::kBytes, .table = Table::kNonLinear3, .shift = 4}},
    {"IQ4_K",    {.low_bits = 4, .group = 16, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear4, .shift = 4}},
    {"IQ5_K",    {.low_bits = 4, .high_bits = 1, .group = 16, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear5, .shift = 2}},
    {"IQ6_K",    {.low_bits = 4, .high_bits = 2, .group = 16, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear6, .shift = 1}},
    {"IQ2_KS",   {.low_bits = 2, .block = 256, .zero = 32, .subs = Subs::kBytes, .table = Table::kNonLinear2, .shift = 5}},
    {"IQ3_KS",   {.low_bits = 2, .high_bits = 1, .block = 256, .zero = 64, .subs = Subs::kBytes, .table = Table::kNonLinear3, .shift = 4}},
    {"IQ4_KS",   {.low_bits = 4, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear4, .shift = 4, .d_kind = Kind::kF32}},
    {"IQ5_KS",   {.low_bits = 4, .high_bits = 1, .block = 256, .zero = 128, .subs = Subs::kBytes, .table = Table::kNonLinear5, .shift = 2, .d_kind = Kind::kF32}},
    {"IQ2_KL",   {.entries = Entries::kPairs, .index_bits = 5, .entry_columns = 2, .block = 256, .zero = 64, .subs = Subs::kBytes, .table = Table::kPairs}},

    {"IQ1_KT",   {.entries = Entries::kTrellis, .index_bits = 13, .block = 256, .zero = 128, .subs = Subs::kIndexed, .sub_table = Table::kNonLinear4, .d_kind = Kind::kF32}},
    {"IQ2_KT",   {.entries = Entries::kTrellis, .index_bits = 16, .block = 256, .zero = 128, .subs = Subs::kIndexed, .sub_table = Table::kNonLinear4, .d_kind = Kind::kF32}},
    {"IQ3_KT",   {.high_bits = 1, .entries = Entries::kTrellis, .index_bits = 16, .block = 256, .zero = 128, .subs = Subs::kIndexed, .sub_table = Table::kUnsigned, .d_kind = Kind::kF32}},
    {"IQ4_KT",   {.entries = Entries::kTrellis, .index_bits = 16, .entry_columns = 4, .block = 256, .zero = 128, .subs = Subs::kBytes, .d_kind = Kind::kF32}},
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

#include "weights/unpack.h"

#include "core/numbers.h"

namespace moeray {
namespace {

int field(const uint8_t* plane, int width, int row, int index) {
  if (width == 0) return 0;
  const int bit = index / 4 * width;
  return plane[bit / 8 * kVectorBytes + 4 * row + index % 4] >> bit % 8 & ((1 << width) - 1);
}

int index_at(const Layout& l, const uint8_t* block, int row, int at) {
  const uint8_t* planes = block + l.indices_at() + at / 32 * l.index_bits * kVectorBytes;
  int index = 0;
  for (int bit = 0; bit < l.index_bits; bit += l.plane_bits(bit)) {
    index |= field(planes + bit * kVectorBytes, l.plane_bits(bit), row, at % 32) << bit;
  }
  return index;
}

int trellis_value(uint32_t seed, int steps) {
  const uint32_t fields = (seed + kTrellisStart) * trellis_factor(steps) & kTrellisMask;
  return (fields * 0x01010101 >> 24) + kTrellisOffset;
}

// With the zero still in, and without the shift.
int value_at(int format, const uint8_t* block, int row, int column) {
  const Layout& l = kFormats[format].layout;
  const uint8_t* table = kTables[int(l.table)];
  const uint8_t* low = block + column / 32 * l.bits() * kVectorBytes;
  const int high = field(low + l.low_bits * kVectorBytes, l.high_bits, row, column % 32);
  const int at = column / l.entry_columns, within = column % l.entry_columns;
  switch (l.entries) {
    case Entries::kCodebook: {
      const uint32_t entry = codebooks[format][index_at(l, block, row, at)];
      return table[(entry >> (within % 4 * 8 + within / 4 * 4) & 7) | high << 3];
    }
    case Entries::kPairs:
      return table[32 * within + index_at(l, block, row, at / 4 * 4 + at % 2 * 2 + at / 2 % 2)];
    case Entries::kTrellis: {
      const int value = trellis_value(index_at(l, block, row, at), within + 1);
      return l.high_bits ? l.zero + std::abs(value - l.zero) * (high ? -1 : 1) : value;
    }
    default:
      const int code = field(low, l.low_bits, row, column % 32) | high << l.low_bits;
      return l.table == Table::kNone ? code : table[code];
  }
}

void unpack_integers(int format, const uint8_t* block, int row, float* out) {
  const Layout& l = kFormats[format].layout;
  const float d = float_at(l.d_kind, block + l.d_at(), row) / l.divisor;
  const float dmin = l.has_min ? float_at(Kind::kF16, block + l.d_at(), kPanelRows + row) : 0;
  const int shifts = l.shift ? read<uint16_t>(block + l.shifts_at() + 2 * row) : 0;
  const auto sub = [&](int index) { return block[l.subs_at() + index * kPanelRows + row]; };
  for (int g = 0; g < l.groups(); ++g) {
    float scale = 1, minimum = 1;
    if (l.subs == Subs::kNibbles) scale = sub(g) & 15, minimum = sub(g) >> 4;
    if (l.subs == Subs::kIndexed)
      scale = kTables[int(l.sub_table)][sub(g / 2) >> (g % 2 * 4) & 15] - kScaleZero;
    if (l.subs == Subs::kFloat8) scale = from_e4m3(sub(g));
    if (l.subs == Subs::kBytes) scale = int8_t(sub(g));
    if (l.subs == Subs::kBytes && l.has_min) minimum = sub(l.groups() + g);
    const int zero = l.zero - (shifts >> g & 1) * l.shift;
    for (int column = g * l.group; column < (g + 1) * l.group; ++column) {
      out[column] = d * scale * (value_at(format, block, row, column) - zero) - dmin * minimum;
    }
  }
}

float unpack_float(const Layout& l, const uint8_t* block, int row, int column) {
  if (l.kind == Kind::kFP8) {
    return from_e4m3(block[column * kPanelRows + row]) *
           float_at(Kind::kF32, block + l.d_at(), row);
  }
  const int together = l.kind == Kind::kBF16 ? 2 : 1;
  return float_at(l.kind, block,
                  (column / together * kPanelRows + row) * together + column % together);
}

}  // namespace

void unpack_row(const Matrix& matrix, int row, float* out) {
  const Layout& l = matrix.layout();
  const uint8_t* block = matrix.panel(row / kPanelRows);
  row %= kPanelRows;
  for (int first = 0; first < matrix.columns; first += l.block, block += l.block_bytes()) {
    if (l.kind == Kind::kInteger) {
      unpack_integers(matrix.format, block, row, out + first);
    } else {
      for (int i = 0; i < l.block; ++i) out[first + i] = unpack_float(l, block, row, i);
    }
  }
}

}  // namespace moeray

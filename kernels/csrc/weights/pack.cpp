#include "weights/pack.h"

#include <algorithm>
#include <array>
#include <utility>

#include "weights/formats.h"

namespace moeray {

uint32_t codebooks[kFormatCount][kCodebookEntries];
alignas(64) uint16_t folded_codebooks[kFormatCount][kCodebookEntries];

namespace {

// One row's share of a plane, from `Width` bits at `shift` of 32 bytes.
template <int Width>
void write_plane(const uint8_t* fields, int shift, uint8_t* row) {
  constexpr uint32_t mask = 0x01010101u * ((1 << Width) - 1);
  for (int word = 0; word < Width; ++word) {
    uint32_t bits = 0;
    for (int i = 0; i * Width < 8; ++i) {
      bits |= (read<uint32_t>(fields + 4 * (word * 8 / Width + i)) >> shift & mask) << i * Width;
    }
    write(row + word * kVectorBytes, bits);
  }
}

template <Layout L>
void write_indices(const uint16_t* indices, uint8_t* row) {
  for (int first = 0; first < L.block / L.entry_columns; first += 32) {
    uint8_t low[32], high[32];
    for (int i = 0; i < 32; ++i) low[i] = indices[first + i], high[i] = indices[first + i] >> 8;
    write_plane<8>(low, 0, row);
    if constexpr (L.index_bits > 8) write_plane<L.index_bits - 8>(high, 0, row + 8 * kVectorBytes);
    row += L.index_bits * kVectorBytes;
  }
}

template <Layout L>
void write_block(const Block& b, int row, uint8_t* out) {
  for (int chunk = 0; chunk < L.block / 32; ++chunk) {
    const uint8_t* codes = b.codes + 32 * chunk;
    uint8_t* low = out + chunk * L.bits() * kVectorBytes + 4 * row;
    if constexpr (L.low_bits > 0) write_plane<L.low_bits>(codes, 0, low);
    if constexpr (L.high_bits > 0) {
      write_plane<L.high_bits>(codes, L.low_bits, low + L.low_bits * kVectorBytes);
    }
  }
  if constexpr (L.index_bits > 0) write_indices<L>(b.indices, out + L.indices_at() + 4 * row);
  uint8_t* subs = out + L.subs_at() + row;
  for (int g = 0; g < L.groups(); ++g) {
    if (L.subs == Subs::kNibbles) subs[g * kPanelRows] = b.scales[g] | b.mins[g] << 4;
    if (L.subs == Subs::kOdd && g % 2)
      subs[g / 2 * kPanelRows] = b.scales[g - 1] | b.scales[g] << 4;
    if (L.subs == Subs::kBytes) subs[g * kPanelRows] = b.scales[g];
    if (L.subs == Subs::kBytes && L.has_min) subs[(L.groups() + g) * kPanelRows] = b.mins[g];
  }
  write(out + L.d_at() + 2 * row, b.d);
  if (L.has_min) write(out + L.d_at() + 2 * (kPanelRows + row), b.dmin);
}

template <Layout L>
void write_floats(const uint8_t* source, int row, uint8_t* out) {
  if constexpr (L.kind == Kind::kFP8) {
    // The loops would read a NaN's code as 480, so its block's scale carries it.
    const auto is_nan = [](uint8_t code) { return (code & 0x7f) == 0x7f; };
    const bool broken = std::count_if(source + 4, source + 4 + L.block, is_nan);
    write(out + L.d_at() + 4 * row, broken ? NAN : read<float>(source));
    source += 4;
  }
  constexpr int unit = L.kind == Kind::kBF16 ? 4 : L.bits() / 8;
  for (int i = 0; i < L.block * L.bits() / 8 / unit; ++i) {
    std::memcpy(out + (i * kPanelRows + row) * unit, source + i * unit, unit);
  }
}

template <Kind From>
float float_at(const uint8_t* source, int index) {
  if (From == Kind::kF32) return read<float>(source + 4 * index);
  const auto bits = read<uint16_t>(source + 2 * index);
  return From == Kind::kF16 ? from_half(bits) : from_bf16(bits);
}

template <Kind From, Layout To>
void quantize(const uint8_t* source, Block& b) {
  float values[32], least = 0, most = 0;
  for (int i = 0; i < 32; ++i) values[i] = float_at<From>(source, i);
  for (float value : values) least = std::min(least, value), most = std::max(most, value);
  // The largest value gets the end of the range that has one more step. Q8_0 leaves -128 unused.
  const float extreme = most > -least ? most : least;
  b.d = to_half(To.bits() == 8 ? std::fabs(extreme) / 127 : extreme / -To.zero);
  if (std::count_if(values, values + 32, [](float x) { return x != x; })) b.d = to_half(NAN);
  const float d = from_half(b.d), inverse = d == 0 ? 0 : 1 / d, top = (1 << To.bits()) - 1;
  for (int i = 0; i < 32; ++i) {
    b.codes[i] = int(std::min(top, std::max(0.f, values[i] * inverse + (To.zero + 0.5f))));
  }
}

template <int From, int To>
void pack_panel(Rows<const uint8_t> source, int columns, uint8_t* panel) {
  constexpr Layout L = kFormats[To].layout;
  if (source.count < kPanelRows) std::memset(panel, 0, L.panel_bytes(columns));
  for (size_t index = 0; index < size_t(columns / L.block); ++index, panel += L.block_bytes()) {
    for (int row = 0; row < source.count; ++row) {
      const uint8_t* stored = source[row] + index * kFormats[From].source_bytes;
      if constexpr (L.kind == Kind::kInteger) {
        Block block;
        if constexpr (From == To) {
          constexpr Reader reader = reader_of(kFormats[From].name);
          reader(stored, block);
        } else {
          quantize<kFormats[From].layout.kind, L>(stored, block);
        }
        write_block<L>(block, row, panel);
      } else if constexpr (From == To) {
        write_floats<L>(stored, row, panel);
      } else {
        uint16_t rounded[32];
        for (int i = 0; i < 32; ++i) {
          const float value = float_at<Kind::kF32>(stored, i);
          rounded[i] = L.kind == Kind::kF16 ? to_half(value) : to_bf16(value);
        }
        write_floats<L>(reinterpret_cast<const uint8_t*>(rounded), row, panel);
      }
    }
  }
}

template <int From, int To>
constexpr Packer packer_if_any() {
  constexpr std::string_view from = kFormats[From].name, to = kFormats[To].name;
  constexpr bool plain = from == "F32" || from == "F16" || from == "BF16";
  constexpr bool halved = from == "F32" && (to == "F16" || to == "BF16");
  if constexpr (From == To || halved || (plain && (to == "Q8_0" || to == "Q4_0"))) {
    return pack_panel<From, To>;
  }
  return nullptr;
}

int field(const uint8_t* plane, int width, int row, int index) {
  if (width == 0) return 0;
  const int bit = index / 4 * width;
  return plane[bit / 8 * kVectorBytes + 4 * row + index % 4] >> bit % 8 & ((1 << width) - 1);
}

int code_at(int format, const uint8_t* block, int row, int column) {
  const Layout& l = kFormats[format].layout;
  const uint8_t* low = block + column / 32 * l.bits() * kVectorBytes;
  const int high = field(low + l.low_bits * kVectorBytes, l.high_bits, row, column % 32);
  if (!l.index_bits) return field(low, l.low_bits, row, column % 32) | high << l.low_bits;
  const int at = column / l.entry_columns, within = column % l.entry_columns;
  const uint8_t* planes = block + l.indices_at() + at / 32 * l.index_bits * kVectorBytes;
  const int index = field(planes, 8, row, at % 32) |
                    field(planes + 8 * kVectorBytes, l.index_bits - 8, row, at % 32) << 8;
  return (codebooks[format][index] >> (within % 4 * 8 + within / 4 * 4) & 7) | high << 3;
}

void unpack_integers(int format, const uint8_t* block, int row, float* out) {
  const Layout& l = kFormats[format].layout;
  const auto d_bits = read<uint16_t>(block + l.d_at() + 2 * row);
  const float d = (l.bf16_scale ? from_bf16(d_bits) : from_half(d_bits)) / l.divisor;
  const float dmin = l.has_min ? float_at<Kind::kF16>(block + l.d_at(), kPanelRows + row) : 0;
  const auto sub = [&](int index) { return block[l.subs_at() + index * kPanelRows + row]; };
  for (int g = 0; g < l.groups(); ++g) {
    int scale = 1, minimum = 1;
    if (l.subs == Subs::kNibbles) scale = sub(g) & 15, minimum = sub(g) >> 4;
    if (l.subs == Subs::kOdd) scale = 2 * (sub(g / 2) >> (g % 2 * 4) & 15) + 1;
    if (l.subs == Subs::kBytes) scale = int8_t(sub(g));
    if (l.subs == Subs::kBytes && l.has_min) minimum = sub(l.groups() + g);
    for (int column = g * l.group; column < (g + 1) * l.group; ++column) {
      const int code = code_at(format, block, row, column);
      const int value = l.table == Table::kNone ? code : kTables[int(l.table)][code];
      out[column] = d * scale * (value - l.zero) - dmin * minimum;
    }
  }
}

float unpack_float(const Layout& l, const uint8_t* block, int row, int column) {
  switch (l.kind) {
    case Kind::kF32:
      return float_at<Kind::kF32>(block, column * kPanelRows + row);
    case Kind::kF16:
      return float_at<Kind::kF16>(block, column * kPanelRows + row);
    case Kind::kBF16:
      return float_at<Kind::kBF16>(block, (column / 2 * kPanelRows + row) * 2 + column % 2);
    default:
      return from_e4m3(block[column * kPanelRows + row]) *
             float_at<Kind::kF32>(block + l.d_at(), row);
  }
}

}  // namespace

Packer packer(int source_format, int packed_format) {
  static constexpr auto packers = []<int... Pair>(std::integer_sequence<int, Pair...>) {
    return std::array{packer_if_any<Pair / kFormatCount, Pair % kFormatCount>()...};
  }(std::make_integer_sequence<int, kFormatCount * kFormatCount>{});
  const Packer found = packers.at(source_format * kFormatCount + packed_format);
  require(found, "only floats can be converted: to Q8_0 or Q4_0, or from 32 to 16 bits");
  return found;
}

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

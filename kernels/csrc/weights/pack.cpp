#include "weights/pack.h"

#include <algorithm>
#include <array>
#include <utility>

#include "weights/types.h"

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

// The planes of 32 indices, from this bit on.
template <Layout L, int Bit = 0>
void write_indices(const uint16_t* indices, uint8_t* row) {
  if constexpr (Bit < L.index_bits) {
    uint8_t fields[32];
    for (int i = 0; i < 32; ++i) fields[i] = indices[i] >> Bit;
    write_plane<L.plane_bits(Bit)>(fields, 0, row + Bit * kVectorBytes);
    write_indices<L, Bit + L.plane_bits(Bit)>(indices, row);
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
  for (int i = 0; L.index_bits && i < L.block / L.entry_columns / 32; ++i) {
    uint8_t* planes = out + L.indices_at() + i * L.index_bits * kVectorBytes;
    write_indices<L>(b.indices + 32 * i, planes + 4 * row);
  }
  uint8_t* subs = out + L.subs_at() + row;
  for (int g = 0; g < L.groups(); ++g) {
    if (L.subs == Subs::kNibbles) subs[g * kPanelRows] = b.scales[g] | b.mins[g] << 4;
    if (L.subs == Subs::kIndexed && g % 2)
      subs[g / 2 * kPanelRows] = b.scales[g - 1] | b.scales[g] << 4;
    if (L.subs == Subs::kBytes || L.subs == Subs::kFloat8) subs[g * kPanelRows] = b.scales[g];
    if (L.subs == Subs::kBytes && L.has_min) subs[(L.groups() + g) * kPanelRows] = b.mins[g];
  }
  if (L.shift) write(out + L.shifts_at() + 2 * row, b.shifts);
  std::memcpy(out + L.d_at() + L.d_bytes() * row, &b.d, L.d_bytes());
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

template <Kind From, Layout To>
void quantize(const uint8_t* source, Block& b) {
  float values[32], least = 0, most = 0;
  for (int i = 0; i < 32; ++i) values[i] = float_at(From, source, i);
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
void pack_block(Rows<const uint8_t> source, int row, size_t index, uint8_t* out) {
  constexpr Type T = kTypes[From];
  constexpr Layout L = kFormats[To].layout;
  constexpr bool lossless = format_named(T.format) == To;
  const int within = row % T.interleaved_rows;
  const uint8_t* scales = source[row - within];
  const uint8_t* stored = scales + T.interleaved_rows * (T.row_scale_bytes + index * T.block_bytes);
  if constexpr (L.kind == Kind::kInteger) {
    Block block;
    std::memcpy(&block.d, scales + within * T.row_scale_bytes, T.row_scale_bytes);
    if constexpr (!lossless) {
      quantize<T.layout().kind, L>(stored, block);
    } else if constexpr (T.interleaved_rows > 1) {
      T.read_interleaved({stored, within, T.interleaved_rows}, block);
    } else {
      T.read(stored, block);
    }
    write_block<L>(block, row, out);
  } else if constexpr (lossless) {
    write_floats<L>(stored, row, out);
  } else {
    uint16_t rounded[32];
    for (int i = 0; i < 32; ++i) {
      const float value = float_at(Kind::kF32, stored, i);
      rounded[i] = L.kind == Kind::kF16 ? to_half(value) : to_bf16(value);
    }
    write_floats<L>(reinterpret_cast<const uint8_t*>(rounded), row, out);
  }
}

template <int From, int To>
void pack_panel(Rows<const uint8_t> source, int first, int columns, uint8_t* panel) {
  constexpr Layout L = kFormats[To].layout;
  if (source.count < kPanelRows) std::memset(panel, 0, L.panel_bytes(columns));
  for (int index = first / L.block; index < (first + columns) / L.block; ++index) {
    for (int row = 0; row < source.count; ++row) pack_block<From, To>(source, row, index, panel);
    panel += L.block_bytes();
  }
}

template <int From>
Packer packer_from(int format) {
  constexpr std::string_view name = kTypes[From].name;
  constexpr int own = format_named(kTypes[From].format), q8 = format_named("Q8_0"),
                q4 = format_named("Q4_0"), f16 = format_named("F16");
  if constexpr (name == "F32" || name == "F16" || name == "BF16") {
    if (format == q8) return pack_panel<From, q8>;
    if (format == q4) return pack_panel<From, q4>;
  }
  if constexpr (name == "F32") {
    if (format == f16) return pack_panel<From, f16>;
    if (format == kBF16Format) return pack_panel<From, kBF16Format>;
  }
  require(format == own, "only floats can be converted: to Q8_0 or Q4_0, or from 32 to 16 bits");
  return pack_panel<From, own>;
}

}  // namespace

Packer packer(int type, int format) {
  static constexpr auto packers = []<int... From>(std::integer_sequence<int, From...>) {
    return std::array{packer_from<From>...};
  }(std::make_integer_sequence<int, kTypeCount>{});
  return packers.at(type)(format);
}

}  // namespace moeray

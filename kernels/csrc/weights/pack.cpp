#include "weights/pack.h"

#include <algorithm>
#include <array>
#include <utility>

#include "weights/panels.h"
#include "weights/types.h"

namespace moeray {

uint32_t codebooks[kFormatCount][kCodebookEntries];
alignas(64) uint16_t folded_codebooks[kFormatCount][kCodebookEntries];

namespace {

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

// A panel's rows are too many for the CPU to prefetch, so the next panel's are asked for, in order.
template <int From>
class NextPanel {
 public:
  NextPanel(Rows<const uint8_t> source, int first, int columns)
      : step_(source.stride * T.interleaved_rows),
        bytes_(bytes_of(columns)),
        rows_(uintptr_t(source.data) + kPanelRows * source.stride + bytes_of(first)) {}

  // For each row's block.
  void pull() {
    for (int i = 0; i < T.block_bytes; i += 64)
      __builtin_prefetch(reinterpret_cast<void*>(rows_ + at_ + i), 0, 2);
    if ((at_ += T.block_bytes) >= bytes_) at_ = 0, rows_ += step_;
  }

 private:
  static constexpr Type T = kTypes[From];

  static size_t bytes_of(size_t columns) {
    constexpr int block = T.layout().block;
    return columns / block * T.block_bytes * T.interleaved_rows;
  }

  size_t step_, bytes_, rows_, at_ = 0;
};

template <int From, int To>
[[gnu::flatten]] void pack_integers(Rows<const uint8_t> source, int first, int columns,
                                    uint8_t* panel) {
  constexpr Type T = kTypes[From];
  constexpr Layout L = kFormats[To].layout;
  constexpr int together = T.interleaved_rows, share = L.block_bytes() / kPanelRows;
  Block blocks[kPanelRows] = {};
  NextPanel<From> ahead(source, first, columns);
  for (size_t index = first / L.block; index < size_t(first + columns) / L.block; ++index) {
    for (int row = 0; row < source.count; ++row) {
      const uint8_t* scales = source[row - row % together];
      const uint8_t* stored = scales + together * (T.row_scale_bytes + index * T.block_bytes);
      ahead.pull();
      for (int i = 0; i < share; i += 64) __builtin_prefetch(panel + row * share + i, 1);
      Block& block = blocks[row];
      std::memcpy(&block.d, scales + row % together * T.row_scale_bytes, T.row_scale_bytes);
      if constexpr (format_named(T.format) != To) {
        quantize<T.layout().kind, L>(stored, block);
      } else if constexpr (together > 1) {
        T.read_interleaved({stored, row % together, together}, block);
      } else {
        T.read(stored, block);
      }
    }
    write_integers<L>(blocks, std::exchange(panel, panel + L.block_bytes()));
  }
}

template <int From, int To>
void pack_floats(Rows<const uint8_t> source, int first, int columns, uint8_t* panel) {
  constexpr Type T = kTypes[From];
  constexpr Layout L = kFormats[To].layout;
  static constexpr uint8_t zeros[T.block_bytes] = {};
  NextPanel<From> ahead(source, first, columns);
  for (size_t index = first / L.block; index < size_t(first + columns) / L.block; ++index) {
    const uint8_t* rows[kPanelRows];
    uint16_t rounded[kPanelRows][32];
    for (int row = 0; row < kPanelRows; ++row) {
      ahead.pull();
      rows[row] = row < source.count ? source[row] + index * T.block_bytes : zeros;
      if constexpr (format_named(T.format) == To) continue;
      for (int i = 0; i < 32; ++i) {
        const float value = float_at(Kind::kF32, rows[row], i);
        rounded[row][i] = L.kind == Kind::kF16 ? to_half(value) : to_bf16(value);
      }
      rows[row] = reinterpret_cast<const uint8_t*>(rounded[row]);
    }
    write_floats<L>(rows, std::exchange(panel, panel + L.block_bytes()));
  }
}

template <int From>
Packer packer_from(int format) {
  constexpr std::string_view name = kTypes[From].name;
  constexpr int own = format_named(kTypes[From].format), q8 = format_named("Q8_0"),
                q4 = format_named("Q4_0"), f16 = format_named("F16");
  if constexpr (name == "F32" || name == "F16" || name == "BF16") {
    if (format == q8) return pack_integers<From, q8>;
    if (format == q4) return pack_integers<From, q4>;
  }
  if constexpr (name == "F32") {
    if (format == f16) return pack_floats<From, f16>;
    if (format == kBF16Format) return pack_floats<From, kBF16Format>;
  }
  require(format == own, "only floats can be converted: to Q8_0 or Q4_0, or from 32 to 16 bits");
  if constexpr (kFormats[own].layout.kind == Kind::kInteger) {
    return pack_integers<From, own>;
  } else {
    return pack_floats<From, own>;
  }
}

}  // namespace

Packer packer(int type, int format) {
  static constexpr auto packers = []<int... From>(std::integer_sequence<int, From...>) {
    return std::array{packer_from<From>...};
  }(std::make_integer_sequence<int, kTypeCount>{});
  return packers.at(type)(format);
}

}  // namespace moeray

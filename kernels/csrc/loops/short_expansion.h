// A BF16 panel times tokens that bfloat16 holds exactly, on 16-bit integers.
#pragma once

// A group is [stretches][tokens] of these.
struct alignas(64) Shortened {
  I pairs[kStretch / 2 / kLanes];
  float unit;
};

inline size_t shortened_bytes(int columns, int tokens) {
  return (stretches(columns) * tokens + kShortSums) * sizeof(Shortened);
}

inline void shorten_token(const float* x, int columns, int token, int tokens, std::byte* group) {
  auto* out = reinterpret_cast<Shortened*>(group) + token;
  for (int first = 0; first < columns; first += kStretch, x += kStretch, out += tokens) {
    const int count = smaller(columns - first, kStretch);
    uint16_t row[kStretch];
    for (int i = 0; i < count; i += kLanes) {
      store(row + i, __builtin_convertvector(load<U>(x + i) >> 16, Halves));
    }
    out->unit = shorten_row(row, count, out->pairs);
  }
}

inline void multiply_shorts(const uint8_t* panel, int columns, const std::byte* group, int tokens,
                            PanelRow* out) {
  const auto* x = reinterpret_cast<const Shortened*>(group);
  const auto* stored = reinterpret_cast<const uint16_t*>(panel);
  __builtin_memset(out, 0, tokens * sizeof(PanelRow));
  for (int first = 0; first < columns; first += kStretch, x += tokens) {
    const int depth = smaller(columns - first, kStretch) / 2;
    const ShortRows<sizeof *x / 4, 16> rows{reinterpret_cast<const int32_t*>(x), 16};
    const int bytes = depth * kVectorBytes;
    const Upcoming next{reinterpret_cast<const std::byte*>(stored) + bytes, 1, bytes, bytes};
    PageLookahead ahead(next, depth * kStrips * tokens);
    for (int strip = 0; strip < kStrips; strip += 2) {
      I weights[kStretch / 2][2];
      F units[2];
      for (int v = 0; v < 2; ++v) {
        units[v] = shorten(stored + 2 * kLanes * (strip + v), depth, 2 * kPanelRows, short_units,
                           [&](int k, I pairs) { weights[k][v] = pairs; });
      }
      short_product(rows, weights, depth, tokens, ahead, [&](int t, int v, F sum) {
        float* row = out[t] + (strip + v) * kLanes;
        store(row, fma(sum, units[v] * x[t].unit, load<F>(row)));
      });
    }
    stored += depth * 2 * kPanelRows;
  }
}

constexpr Product kShortExpansion = {shortened_bytes, shorten_token, multiply_shorts};

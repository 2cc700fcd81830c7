// Float weights times float32 activations.
#pragma once

using FloatStretch = float[kStretch];

inline size_t float_bytes(int columns, int tokens) {
  return stretches(columns) * tokens * sizeof(FloatStretch);
}

inline void copy_floats(const float* x, int columns, int token, int tokens, std::byte* group) {
  auto* out = reinterpret_cast<FloatStretch*>(group) + token;
  for (int first = 0; first < columns; first += kStretch, out += tokens) {
    __builtin_memcpy(out, x + first, sizeof(float) * smaller(columns - first, kStretch));
  }
}

// Column `within` of the quad that starts at `quad`.
template <Kind K>
MOERAY_INLINE F float_column(const uint8_t* quad, int within, int strip) {
  const int index = within * kPanelRows + strip * kLanes;
  if (K == Kind::kF32) return load<F>(quad + 4 * index);
  if (K == Kind::kF16) return from_halves(load<Halves>(quad + 2 * index));
  if (K == Kind::kFP8) return from_halves(sign_extend(quad + index) << 7 & 0xbf80);
  const U pair = load<U>(quad + within / 2 * kVectorBytes + 4 * kLanes * strip);
  return F(within % 2 ? pair & 0xffff0000 : pair << 16);
}

// `scales` are FP8's, or null.
template <Layout L, int Tokens, int Strips>
MOERAY_INLINE void float_tile(const uint8_t* w, const uint8_t* scales, int columns, int strip,
                              const float* x, PanelRow* out, Lookahead& ahead) {
  F sums[Tokens][Strips] = {};
  for (int column = 0; column < columns; column += 4, w += L.bits() * kPanelRows / 2) {
    for (int s = 0; s < Strips; s += 2) ahead.pull();
    MOERAY_UNROLL
    for (int within = 0; within < 4; ++within) {
      F weights[Strips];
      MOERAY_UNROLL
      for (int s = 0; s < Strips; ++s) weights[s] = float_column<L.kind>(w, within, strip + s);
      MOERAY_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const F value = splat(x[t * kStretch + column + within]);
        MOERAY_UNROLL
        for (int s = 0; s < Strips; ++s) sums[t][s] = pinned(fma(weights[s], value, sums[t][s]));
      }
    }
  }
  for_each_sum<Tokens, Strips>([&](int t, int s) {
    const int row = (strip + s) * kLanes;
    if (scales) sums[t][s] *= load<F>(scales + 4 * row) * kFp8Factor;
    store(out[t] + row, load<F>(out[t] + row) + sums[t][s]);
  });
}

template <Layout L>
[[gnu::noinline, gnu::flatten]] void float_tiles(const uint8_t* w, const uint8_t* scales,
                                                 int columns, const float* x, int tokens,
                                                 PanelRow* out, Lookahead ahead) {
  const int tiles = (tokens + kFloatTokens - 1) / kFloatTokens, size = (tokens + tiles - 1) / tiles;
  for (int first = 0; first < tokens; first += size) {
    with_constant<kFloatTokens>(smaller(size, tokens - first), [&]<int Tokens>() {
      constexpr int strips = Tokens <= 2 && kStrips <= 4 ? kStrips : 2;
#pragma GCC unroll 1
      for (int strip = 0; strip < kStrips; strip += strips) {
        float_tile<L, Tokens, strips>(w, scales, columns, strip, x + first * kStretch, out + first,
                                      ahead);
      }
    });
  }
}

template <Layout L>
void multiply_floats(const uint8_t* panel, int columns, const std::byte* group, int tokens,
                     PanelRow* out) {
  constexpr bool fp8 = L.kind == Kind::kFP8;
  constexpr int piece = fp8 ? L.block : kStretch;
  const auto* all = reinterpret_cast<const FloatStretch*>(group);
  const int tiles = (tokens + kFloatTokens - 1) / kFloatTokens;
  Lookahead ahead(L.panel_bytes(piece), tiles * piece / 4 * kStrips / 2);
  __builtin_memset(out, 0, tokens * sizeof(PanelRow));
  for (int column = 0; column < columns; column += piece, panel += L.panel_bytes(piece)) {
    const int count = smaller(columns - column, piece);
    const float* x = all[column / kStretch * tokens] + column % kStretch;
    const uint8_t* scales = fp8 ? panel + L.d_at() : nullptr;
    ahead.aim(panel, tokens <= 2 && kStrips <= 4 ? kPrefetchBytes : L.panel_bytes(count));
    if (fp8 && tiles > 2) {  // widening takes four instructions, so it is done once for all tiles
      F staged[piece][kStrips];
      for (int i = 0; i < piece * kStrips; ++i)
        staged[i / kStrips][i % kStrips] = float_column<L.kind>(panel, 0, i);
      float_tiles<Layout{.kind = Kind::kF32, .low_bits = 32}>(
          reinterpret_cast<const uint8_t*>(staged), scales, count, x, tokens, out, ahead);
    } else {
      float_tiles<L>(panel, scales, count, x, tokens, out, ahead);
    }
  }
}

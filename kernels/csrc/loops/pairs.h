// Any format's weights times bfloat16 activations: each stretch is first rounded to bfloat16.
#pragma once

using PairStretch = U[kStretch / 2][kStrips];

// A group is [stretches][tokens] of these.
struct alignas(64) Rounded {
  uint16_t values[kStretch];
};

inline size_t rounded_bytes(int columns, int tokens) {
  return (stretches(columns) * tokens + 16) * sizeof(Rounded);  // tiles read past the last token
}

inline void round_tokens(const float* x, int columns, int token, int tokens, std::byte* group) {
  auto* out = reinterpret_cast<Rounded*>(group) + token;
  for (unsigned i = 0; i < unsigned(columns); i += 32) {
    store(out[i / kStretch * tokens].values + i % kStretch,
          to_bf16(load<F>(x + i), load<F>(x + i + 16)));
  }
}

template <int Format>
MOERAY_INLINE void stage_integer_chunk(const uint8_t* stretch, unsigned chunk, int strip,
                                       PairStretch& out) {
  constexpr Layout L = kFormats[Format].layout;
  const Packed<Format> w{stretch};
  F scale = {}, offset = {};
  MOERAY_UNROLL
  for (int quad = 0; quad < 8; ++quad) {
    if (4 * quad % L.group == 0) {
      const unsigned group = (32 * chunk + 4 * quad) / L.group;
      scale = w.d(chunk, strip);
      if (L.subs != Subs::kNone) scale *= to_float(w.sub_scale(group, strip));
      offset = L.has_min ? -w.minimum(group, strip) : scale * float(-L.zero);
    }
    const U bytes = U(w.values(chunk, quad, strip));
    const auto column = [&](int c) {
      return fma(to_float(I(bytes >> 8 * c & 255)), scale, offset);
    };
    out[16 * chunk + 2 * quad][strip] = pair(column(0), column(1));
    out[16 * chunk + 2 * quad + 1][strip] = pair(column(2), column(3));
  }
}

template <Layout L>
MOERAY_INLINE void stage_float_chunk(const uint8_t* stretch, unsigned chunk, int strip,
                                     PairStretch& out) {
  const uint8_t* block = stretch + chunk * 32 / L.block * L.block_bytes();
  const uint8_t* quad = block + chunk * 32 % L.block * L.bits() * kPanelRows / 8;
  const F scale =
      L.kind == Kind::kFP8 ? load<F>(block + L.d_at() + 64 * strip) * kFp8Factor : splat(1.f);
  MOERAY_UNROLL
  for (int i = 0; i < 16; ++i) {
    const auto column = [&](int c) { return float_column<L.kind>(quad, c, strip) * scale; };
    out[16 * chunk + i][strip] = pair(column(2 * i), column(2 * i + 1));
  }
}

template <int Format>
[[gnu::flatten]] void multiply_pairs(const uint8_t* panel, int columns, const std::byte* group,
                                     int tokens, PanelRow* out) {
  constexpr Layout L = kFormats[Format].layout;
  constexpr int bytes = L.panel_bytes(kStretch), pulls = pulls_for(bytes, 8 * kStrips);
  const auto* x = reinterpret_cast<const Rounded*>(group);
  configure_tiles();
  for (int first = 0; first < columns; first += kStretch, panel += bytes, x += tokens) {
    const unsigned chunks = smaller(columns - first, kStretch) / 32;
    Lookahead ahead(panel, bytes, bytes, 8 * kStrips * pulls);
    PairStretch staged;
    for (unsigned chunk = 0; chunk < chunks; ++chunk) {
      for (int strip = 0; strip < kStrips; ++strip) {
        ahead.pull<pulls>();
        if constexpr (L.kind == Kind::kInteger) {
          stage_integer_chunk<Format>(panel, chunk, strip, staged);
        } else if constexpr (L.kind != Kind::kBF16) {
          stage_float_chunk<L>(panel, chunk, strip, staged);
        }
      }
    }
    const auto* weights =
        L.kind == Kind::kBF16 ? reinterpret_cast<const U(*)[kStrips]>(panel) : staged;
    pair_product<kStrips>(x->values, kStretch, weights, 32 * chunks,
                          reinterpret_cast<F(*)[kStrips]>(out), tokens, first > 0);
  }
}

// Any format's weights times activations, as bfloat16.
//
// Rounding to bfloat16 is small beside quantization, but would double the error of a model with
// float weights. For those, what the rounding lost is multiplied too.
#pragma once

constexpr bool keeps_remainders(const Layout& l) {
  return l.kind == Kind::kBF16 || l.kind == Kind::kF16;
}

using PairStretch = U[kStretch / 2][kStrips];

// A group is [stretches][tokens] of these.
template <bool Remainders>
struct alignas(64) Rounded {
  uint16_t values[1 + Remainders][kStretch];
  bool inexact;
};

template <bool Remainders>
size_t rounded_bytes(int columns, int tokens) {
  // Tiles read past the last token.
  return (stretches(columns) * tokens + 16) * sizeof(Rounded<Remainders>);
}

template <bool Remainders>
void round_tokens(const float* x, int columns, int token, int tokens, std::byte* group) {
  auto* out = reinterpret_cast<Rounded<Remainders>*>(group) + token;
  for (int first = 0; first < columns; first += kStretch, x += kStretch, out += tokens) {
    I lost = {};
    for (int i = 0; i < smaller(columns - first, kStretch); i += 32) {
      const F a = load<F>(x + i), b = load<F>(x + i + 16);
      if constexpr (Remainders) {
        store(out->values[0] + i, to_bf16(leading(a), leading(b)));
        store(out->values[1] + i, to_bf16(a - leading(a), b - leading(b)));
        lost |= (I(a) | I(b)) & 0xffff;
      } else {
        store(out->values[0] + i, to_bf16(a, b));
      }
    }
    out->inexact = lane_max(lost);
  }
}

// A file's NaN might not survive quick_pair, but this one does.
MOERAY_INLINE F with_plain_nan(F x) { return x == x ? x : splat(__builtin_nanf("")); }

template <int Format>
MOERAY_INLINE void stage_integer_chunk(const uint8_t* stretch, unsigned chunk, int strip,
                                       PairStretch& out) {
  constexpr Layout L = kFormats[Format].layout;
  static_assert(!L.arithmetic().has_subs());
  const Packed<Format> w{stretch};
  F scale = {}, offset = {};
  MOERAY_UNROLL
  for (int quad = 0; quad < 8; ++quad) {
    if (4 * quad % L.group == 0) {
      const unsigned group = (32 * chunk + 4 * quad) / L.group;
      scale = with_plain_nan(w.d(group * L.group / w.A.span, strip));
      offset = L.has_min ? with_plain_nan(-w.minimum(group, strip)) : scale * float(-L.zero);
    }
    const I bytes = w.values(chunk, quad, strip);
    const auto column = [&](int c) {
      const I value = byte_of(bytes, c);
      // With such a scale the offset would be rounded, and a weight of zero would not stay so.
      if (L.d_kind == Kind::kF32) return to_float(value - L.zero) * scale;
      return fma(to_float(value), scale, offset);
    };
    out[16 * chunk + 2 * quad][strip] = quick_pair(column(0), column(1));
    out[16 * chunk + 2 * quad + 1][strip] = quick_pair(column(2), column(3));
  }
}

template <Layout L>
MOERAY_INLINE void stage_float_chunk(const uint8_t* stretch, unsigned chunk, int strip,
                                     PairStretch* out) {
  const uint8_t* block = stretch + chunk * 32 / L.block * L.block_bytes();
  const uint8_t* quad = block + chunk * 32 % L.block * L.bits() * kPanelRows / 8;
  F scale = {};
  if (L.kind == Kind::kFP8)
    scale = with_plain_nan(load<F>(block + L.d_at() + 64 * strip) * kFp8Factor);
  MOERAY_UNROLL
  for (int i = 0; i < 16; ++i) {
    const F even = float_column<L.kind>(quad, 2 * i, strip),
            odd = float_column<L.kind>(quad, 2 * i + 1, strip);
    if constexpr (L.kind == Kind::kFP8) {
      out[0][16 * chunk + i][strip] = quick_pair(even * scale, odd * scale);
    } else {
      out[0][16 * chunk + i][strip] = leading_pair(even, odd);
      out[1][16 * chunk + i][strip] = pair(even - leading(even), odd - leading(odd));
    }
  }
}

template <int Format>
[[gnu::flatten]] void multiply_pairs(const uint8_t* panel, int columns, const std::byte* group,
                                     int tokens, PanelRow* out) {
  constexpr Layout L = kFormats[Format].layout;
  constexpr int bytes = L.panel_bytes(kStretch);
  const auto* x = reinterpret_cast<const Rounded<keeps_remainders(L)>*>(group);
  constexpr bool stages = L.kind != Kind::kBF16;
  Lookahead ahead(bytes, 8 * (stages * kStrips + (tokens + 31) / 32));
  configure_tiles();
  for (int first = 0; first < columns; first += kStretch, panel += bytes, x += tokens) {
    const unsigned chunks = smaller(columns - first, kStretch) / 32;
    ahead.aim(panel, bytes);
    PairStretch staged[L.kind == Kind::kF16 ? 2 : 1];
    for (unsigned chunk = 0; stages && chunk < chunks; ++chunk) {
      MOERAY_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        ahead.pull();
        if constexpr (L.kind == Kind::kInteger) {
          stage_integer_chunk<Format>(panel, chunk, strip, staged[0]);
        } else if constexpr (stages) {
          stage_float_chunk<L>(panel, chunk, strip, staged);
        }
      }
    }

    const auto multiply = [&](const uint16_t* values, const void* weights, bool add,
                              auto meanwhile) {
      pair_product<kStrips>(values, sizeof *x / 2, static_cast<const U(*)[kStrips]>(weights),
                            32 * chunks, reinterpret_cast<F(*)[kStrips]>(out), tokens, add,
                            meanwhile);
    };
    const void* weights = stages ? static_cast<const void*>(staged) : panel;
    multiply(x->values[0], weights, first > 0, [&] { ahead.pull(); });
    if constexpr (L.kind == Kind::kF16) multiply(x->values[0], staged[1], true, [] {});
    if constexpr (keeps_remainders(L)) {
      bool inexact = false;  // cached latents never are
      for (int t = 0; t < tokens; ++t) inexact |= x[t].inexact;
      if (inexact) multiply(x->values[1], weights, true, [] {});
    }
  }
}

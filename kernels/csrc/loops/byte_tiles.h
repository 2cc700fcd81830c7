// Weights with sub-scales on 8-bit tiles. A value times its sub-scale is two bytes, so two tile
// products sum a whole block exactly, with no stop between its groups.
//
// While tiles are at work, a core has one vector multiplier and not two. So the minimums, which
// would keep that one busy for longer than the tiles, are a bfloat16 product of their own.
#pragma once

// A group is the vector loops' one. If the weights have minimums, each token's terms follow it once
// more, as bfloat16: for 8 groups the nearest of each twice, and then what is left of each twice.
template <Arithmetic A>
struct ByteTokens {
  static constexpr int kTerms = A.has_min * 4 * kStretch / A.group;  // for a stretch

  static size_t terms_at(int columns, int tokens) { return quantized_bytes<A>(columns, tokens); }
  static size_t term_count(int columns) { return stretches(columns) * kTerms; }

  // Tiles read past the last token.
  static size_t bytes(int columns, int tokens) {
    return terms_at(columns, tokens + 16) + 2 * term_count(columns) * (tokens + 16);
  }

  static void split_terms(int columns, int token, int tokens, std::byte* group) {
    const auto* x = reinterpret_cast<const Quantized<A>*>(group) + token;
    auto* out =
        reinterpret_cast<U*>(group + terms_at(columns, tokens) + 2 * token * term_count(columns));
    for (size_t stretch = 0; stretch < stretches(columns); ++stretch, x += tokens) {
      for (int first = 0; first < kTerms / 4; first += 8) {
        const auto eight = load<__m256>(x->terms + first);
        const F terms =
            __builtin_shufflevector(eight, eight, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7);
        const F near = nearest(terms);
        const F parts = __builtin_shufflevector(near, terms - near, 0, 1, 2, 3, 4, 5, 6, 7, 24, 25,
                                                26, 27, 28, 29, 30, 31);
        *out++ = pair(parts, parts);
      }
    }
  }

  static void prepare(const float* x, int columns, int token, int tokens, std::byte* group) {
    quantize<A>(x, columns, token, tokens, group);
    split_terms(columns, token, tokens, group);
  }

  static bool copy(const std::byte* alone, int columns, int token, int tokens, std::byte* group) {
    copy_quantized<A>(alone, columns, token, tokens, group);
    split_terms(columns, token, tokens, group);
    return true;
  }
};

template <int Format>
MOERAY_INLINE void add_minimums(const uint8_t* panel, int columns, const std::byte* group,
                                int tokens, PanelRow* out) {
  constexpr Layout L = kFormats[Format].layout;
  using X = ByteTokens<L.arithmetic()>;
  const auto* terms = reinterpret_cast<const uint16_t*>(group + X::terms_at(columns, tokens));
  const int count = X::term_count(columns);
  for (int first = 0; first < count; first += kStretch) {
    const int depth = smaller(count - first, kStretch);
    PairStretch staged;
    for (int row = 0; row < depth / 2; row += 2 * L.groups(), panel += L.block_bytes()) {
      const Packed<Format> w{panel};
      F minimums[L.groups()][kStrips];
      for_each_sum<L.groups(), kStrips>([&](int g, int s) { minimums[g][s] = w.minimum(g, s); });
      for_each_sum<L.groups(), kStrips>([&](int g, int s) {
        const F near = nearest(minimums[g][s]);
        auto* eight = staged + row + g / 8 * 16;
        eight[g % 8][s] = eight[8 + g % 8][s] = leading_pair(near, minimums[g][s] - near);
      });
    }
    pair_product<kStrips>(terms + first, count, staged, depth, reinterpret_cast<F(*)[kStrips]>(out),
                          tokens, true, [] {});
  }
}

// By 64 columns: the low bytes of each strip, and then the high ones.
using BytePlanes = I[kStretch / 64][2 * kStrips][16];

template <int Format>
MOERAY_INLINE void stage_bytes(const Packed<Format>& w, unsigned chunk, BytePlanes& planes) {
  constexpr Layout L = kFormats[Format].layout;
  constexpr int quads = L.group / 4;
  for_each_sum<8 / quads, kStrips>([&](int group, int s) {
    const I scale = w.sub_scale(chunk * (8 / quads) + group, s);
    I values[quads];
    MOERAY_UNROLL
    for (int i = 0; i < quads; ++i) values[i] = w.values(chunk, group * quads + i, s);
    MOERAY_UNROLL
    for (int i = 0; i < quads; ++i) {
      const int row = chunk % 2 * 8 + group * quads + i;
      split_product(values[i], L.zero, scale, planes[chunk / 2][s][row],
                    planes[chunk / 2][kStrips + s][row]);
    }
  });
}

// A tile of tokens whose sums for a stretch wait to be scaled, while the next tile's are computed.
template <Arithmetic A>
struct Unscaled {
  int tokens = 0;
  const Quantized<A>* x;
  PanelRow* out;
  F d[kStrips];

  MOERAY_INLINE void add_quarter(int quarter, const I (&sums)[2 * kStrips][16]) const {
    MOERAY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int t = 4 * quarter + i;
      if (t >= tokens) break;
      MOERAY_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        const F total = to_float(sums[s][t] + 256 * sums[kStrips + s][t]);
        float* row = out[t] + s * kLanes;
        store(row, fma(total, d[s] * x[t].scales[0], load<F>(row)));
      }
    }
  }
};

template <int Format>
[[gnu::flatten]] void multiply_bytes(const uint8_t* panel, int columns, const std::byte* group,
                                     int tokens, PanelRow* out) {
  constexpr Layout L = kFormats[Format].layout;
  constexpr Arithmetic A = L.arithmetic();
  static_assert(L.block == kStretch);
  constexpr int bytes = L.block_bytes();
  const auto* x = reinterpret_cast<const Quantized<A>*>(group);
  __builtin_memset(out, 0, tokens * sizeof(PanelRow));
  Lookahead ahead(bytes, 8 + 4 * ((tokens + 15) / 16));
  configure_tiles();
  I sums[2 * kStrips][16];
  Unscaled<A> waiting;
  for (size_t stretch = 0; stretch < stretches(columns); ++stretch, x += tokens) {
    const Packed<Format> w{panel + stretch * bytes};
    ahead.aim(w.stretch, bytes + 1024);
    BytePlanes planes;
    for (unsigned chunk = 0; chunk < 8; ++chunk) ahead.pull(), stage_bytes(w, chunk, planes);
    for (int t = 0; t < tokens; t += 16) {
      zero_sums();
#pragma GCC unroll 1
      for (int quarter = 0; quarter < 4; ++quarter) {
        add_byte_product(x[t].values + 64 * quarter, sizeof *x, planes[quarter]);
        ahead.pull();
        waiting.add_quarter(quarter, sums);
      }
      store_sums(sums);
      waiting = {tokens - t, x + t, out + t, {w.d(0, 0), w.d(0, 1)}};
    }
  }
  for (int quarter = 0; quarter < 4; ++quarter) waiting.add_quarter(quarter, sums);
  if constexpr (L.has_min) add_minimums<Format>(panel, columns, group, tokens, out);
}

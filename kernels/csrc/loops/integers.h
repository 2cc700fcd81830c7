// Integer weights times 8-bit activations.
#pragma once

constexpr int kMinimumsPerPull = 4;  // they take about as long as a chunk, and memory must not idle

// The sums over one run of a chunk, for each token and strip.
template <Arithmetic A, int Tokens, int Strips, class Source>
MOERAY_INLINE void sum_run(const Source& w, unsigned chunk, int first, int run, int strip,
                           const Quantized<A>* x, I (&sums)[Tokens][Strips]) {
  using D = Dot<A>;
  MOERAY_UNROLL
  for (int quad = first / 4; quad < (first + run) / 4; ++quad) {
    typename D::Weights weights[Strips];
    MOERAY_UNROLL
    for (int s = 0; s < Strips; ++s) weights[s] = w.weights(chunk, quad, strip + s);
    MOERAY_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const I four = splat(load<int32_t>(x[t].values + size_t{chunk} * 32 + 4 * quad));
      const int32_t& term =
          x[t].terms[size_t{chunk} * (32 / kTermColumns<A>)+first / kTermColumns<A>];
      MOERAY_UNROLL
      for (int s = 0; s < Strips; ++s) {
        if (quad == first / 4) sums[t][s] = D::begin(term);
      }
      if constexpr (requires { D::multiply(four, four); }) {
        // Zen 3 runs two multiplications and then two additions a tenth faster than each in turn.
        I products[Strips];
        MOERAY_UNROLL
        for (int s = 0; s < Strips; ++s) products[s] = D::multiply(weights[s], four);
        MOERAY_UNROLL
        for (int s = 0; s < Strips; ++s) sums[t][s] = D::add(sums[t][s], products[s]);
      } else {
        MOERAY_UNROLL
        for (int s = 0; s < Strips; ++s) sums[t][s] = D::add(sums[t][s], weights[s], four);
      }
    }
  }
}

// Adds a stretch's share to `Strips` vectors of each token's row.
template <Arithmetic A, int Tokens, int Strips, class Source>
MOERAY_INLINE void integer_tile(const Source& w, unsigned chunks, int strip, const Quantized<A>* x,
                                PanelRow* out, Lookahead& ahead) {
  using D = Dot<A>;
  constexpr int run = kRun<A>;
  const auto each = [](auto body) { for_each_sum<Tokens, Strips>(body); };
  const auto row = [&](int t, int s) { return out[t] + (strip + s) * kLanes; };

  // With 16 registers, totals that stay in them would push the weights out.
  using Total = typename D::Total;
  std::conditional_t<(kLanes < 16 && Tokens * Strips > 6), volatile Total, Total> totals[Tokens]
                                                                                        [Strips];
  each([&](int t, int s) { totals[t][s] = Total{}; });
  F results[Tokens][Strips];
  if (!A.has_subs()) each([&](int t, int s) { results[t][s] = load<F>(row(t, s)); });
  for (unsigned chunk = 0; chunk < chunks; ++chunk) {
    for (int s = 0; s < Strips; s += 2) ahead.pull();
    MOERAY_UNROLL
    for (int first = 0; first < 32; first += run) {
      I sums[Tokens][Strips];
      sum_run<A>(w, chunk, first, run, strip, x, sums);
      MOERAY_UNROLL
      for (int s = 0; s < Strips; ++s) {
        if constexpr (!A.has_subs()) {
          const F d = w.d(chunk * (32 / A.group) + first / A.group, strip + s);
          MOERAY_UNROLL
          for (int t = 0; t < Tokens; ++t) {
            const F scale = d * x[t].scales[chunk];
            results[t][s] = fma(D::widen(sums[t][s]), scale, results[t][s]);
          }
        } else {
          const auto scale = w.scale(chunk * (32 / A.group) + first / A.group, strip + s);
          MOERAY_UNROLL
          for (int t = 0; t < Tokens; ++t) {
            totals[t][s] = D::add_scaled(totals[t][s], sums[t][s], scale);
          }
        }
      }
    }
  }
  if constexpr (A.has_subs()) {
    each([&](int t, int s) {
      const F scale = w.d(0, strip + s) * x[t].scales[0];
      results[t][s] = fma(D::finish(totals[t][s]), scale, load<F>(row(t, s)));
    });
  }
  for (unsigned group = 0; A.has_min && group < chunks * 32 / A.group; ++group) {
    for (int s = 0; group % kMinimumsPerPull == 0 && s < Strips; s += 2) ahead.pull();
    each([&](int t, int s) {
      const F sum = splat(load<float>(x[t].terms + group));
      results[t][s] = fma(w.minimum(group, strip + s), sum, results[t][s]);
    });
  }
  each([&](int t, int s) { store(row(t, s), results[t][s]); });
}

template <Arithmetic A, int Tokens, class Source>
[[gnu::noinline, gnu::flatten]] void integer_tiles(const Source& source, unsigned chunks,
                                                   const Quantized<A>* __restrict x,
                                                   PanelRow* __restrict out, Lookahead& shared) {
  constexpr int strips = Tokens == 1 && kStrips <= 4 ? kStrips : 2;
  if (A.has_subs()) chunks = 8;
  Lookahead ahead = shared;  // in registers
#pragma GCC unroll 1
  for (int strip = 0; strip < kStrips; strip += strips) {
    integer_tile<A, Tokens, strips>(source, chunks, strip, x, out, ahead);
  }
  shared.at = ahead.at;
}

// Calls serve.operator()<Tokens>(weights, chunks, x, out, ahead) for each stretch and tile of at
// most `Most` tokens. `Held` holds a stretch while its tiles read it.
template <int Format, int Most, class Held, class Serve>
MOERAY_INLINE void for_each_tile(const uint8_t* panel, int columns, const std::byte* group,
                                 int tokens, PanelRow* out, Serve serve) {
  constexpr Layout L = kFormats[Format].layout;
  constexpr unsigned bytes = L.panel_bytes(kStretch);
  const auto* x = reinterpret_cast<const Quantized<L.arithmetic()>*>(group);
  const int tiles = (tokens + Most - 1) / Most;
  const int size =
      (tokens + tiles - 1) / tiles;  // a last tile of one or two would wait on its sums
  // All of a stretch must be there when it begins, if it is read in several passes, or if its last
  // bytes are scales, which are needed at once.
  const unsigned needed = L.subs != Subs::kNone ? bytes + 1024 : tokens > 1 ? bytes : 0;
  const size_t distance = larger(needed, kPrefetchBytes);
  constexpr int pulls = 8 + L.has_min * kStretch / L.group / kMinimumsPerPull;
  Lookahead ahead(bytes, tiles * pulls * kStrips / 2);
  __builtin_memset(out, 0, tokens * sizeof(PanelRow));
  for (int first = 0; first < columns; first += kStretch, panel += bytes, x += tokens) {
    const unsigned chunks = L.block == kStretch ? 8 : smaller(columns - first, kStretch) / 32;
    ahead.aim(panel, distance);
    const Held held = [&] {
      if constexpr (std::is_same_v<Held, Packed<Format>>) {
        return Held(panel);
      } else {
        return Held(Packed<Format>(panel), chunks);
      }
    }();
    for (int t = 0; t < tokens; t += size) {
      with_constant<Most>(smaller(size, tokens - t), [&]<int Tokens>() {
        serve.template operator()<Tokens>(held, chunks, x + t, out + t, ahead);
      });
    }
  }
}

template <int Format>
void multiply_integers(const uint8_t* panel, int columns, const std::byte* group, int tokens,
                       PanelRow* out) {
  constexpr Layout L = kFormats[Format].layout;
  static constexpr Arithmetic A = L.arithmetic();
  constexpr int unstaged_tiles = L.index_bits ? 1 : 2;  // more repay staging
  const auto integers = []<int Tokens>(auto&&... all) { integer_tiles<A, Tokens>(all...); };
  if (tokens <= unstaged_tiles * kIntegerTokens)
    return for_each_tile<Format, kIntegerTokens, Packed<Format>>(panel, columns, group, tokens, out,
                                                                 integers);
#ifdef MOERAY_WIDENS_BYTES
  if constexpr (A.zero == 128 && A.has_subs()) {
    const auto widened = []<int Tokens>(auto&&... all) { widened_tiles<A, Tokens>(all...); };
    for_each_tile<Format, kWidenedTokens, Widened<A>>(panel, columns, group, tokens, out, widened);
  } else
#endif
    for_each_tile<Format, kIntegerTokens, Staged<A>>(panel, columns, group, tokens, out, integers);
}

// Weights of 8 bits with sub-scales, times many tokens, without VNNI. Scaled into 16-bit integers
// they need two multiplications where bytes need three. The sums are the same.
#pragma once

using Words = int16_t __attribute__((vector_size(4 * kLanes)));
constexpr int kWidenedTokens = kShortSums / 2;

// Columns 0 and 2 of each quad, or 1 and 3.
MOERAY_INLINE Words widen_columns(I signed_bytes, int odd) {
  return Words(U(signed_bytes) << (odd ? 0 : 8)) >> 8;
}

template <Arithmetic A>
struct Widened {
  I pairs[kStrips / 2][kStretch / 2][2];
  F d[kStrips];

  template <class Source>
  MOERAY_INLINE Widened(const Source& source, unsigned) {
    for (unsigned chunk = 0; chunk < 8; ++chunk) {
      for (int strip = 0; strip < kStrips; ++strip) {
        I bytes[8], scales[32 / A.group];
        MOERAY_UNROLL
        for (int quad = 0; quad < 8; ++quad) bytes[quad] = source.weights(chunk, quad, strip);
        for (int i = 0; i < 32 / A.group; ++i)
          scales[i] = source.scale(chunk * (32 / A.group) + i, strip);
        MOERAY_UNROLL
        for (int i = 0; i < 16; ++i) {
          pairs[strip / 2][16 * chunk + i][strip % 2] =
              I(widen_columns(bytes[i / 2], i % 2) * Words(scales[2 * i / A.group]));
        }
      }
    }
    for (int strip = 0; strip < kStrips; ++strip) d[strip] = source.d(0, strip);
  }
};

template <Arithmetic A, int Tokens>
[[gnu::noinline, gnu::flatten]] void widened_tiles(const Widened<A>& w, unsigned,
                                                   const Quantized<A>* __restrict x,
                                                   PanelRow* __restrict out, Lookahead& shared) {
  Lookahead ahead = shared;
  I inputs[8][Tokens][2];
  for (unsigned chunk = 0; chunk < 8; ++chunk) {
    for_each_sum<Tokens, 2>([&](int t, int odd) {
      inputs[chunk][t][odd] = I(widen_columns(load<I>(x[t].values + 32 * chunk), odd));
    });
  }
#pragma GCC unroll 1
  for (int half = 0; half < kStrips / 2; ++half) {
    I sums[Tokens][2] = {};
#pragma GCC unroll 1
    for (unsigned chunk = 0; chunk < 8; ++chunk) {
      ahead.pull();
      const auto* weights = w.pairs[half] + 16 * chunk;
      const auto* pairs = reinterpret_cast<const int32_t*>(inputs[chunk]);
      MOERAY_UNROLL
      for (int i = 0; i < 16; ++i) {
        const I first = weights[i][0], second = weights[i][1];
        MOERAY_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          const I pair = splat(pairs[(2 * t + i % 2) * kLanes + i / 2]);
          sums[t][0] = dot2(sums[t][0], first, pair);
          sums[t][1] = dot2(sums[t][1], second, pair);
        }
      }
    }
    for_each_sum<Tokens, 2>([&](int t, int s) {
      float* row = out[t] + (2 * half + s) * kLanes;
      store(row, fma(to_float(sums[t][s]), w.d[2 * half + s] * x[t].scales[0], load<F>(row)));
    });
  }
  shared.at = ahead.at;
}

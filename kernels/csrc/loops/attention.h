// Attention in float32. One small product serves for both scores and values.
#pragma once

// c[m] = keep * c[m] + sum over k of a[m * m_stride + k * k_stride] * b[k]. No `keep` means zero.
template <int Vectors>
MOERAY_INLINE void band_product(const float* a, ptrdiff_t m_stride, ptrdiff_t k_stride,
                                const F (*b)[Vectors], int depth, const F* keep, F (*c)[Vectors],
                                int count, Lookahead& ahead) {
  constexpr int most = Vectors == 1 ? 8 : kFloatTokens;
  for (int first = 0; first < count; first += most, a += most * m_stride, c += most) {
    with_constant<most>(count - first, [&]<int Count>() {
      F sums[Count][Vectors];
      for_each_sum<Count, Vectors>(
          [&](int m, int v) { sums[m][v] = keep ? c[m][v] * keep[v] : F{}; });
      const float* column = a;
      for (int k = 0; k < depth; ++k, column += k_stride) {
        ahead.pull<1>();
        MOERAY_UNROLL
        for (int m = 0; m < Count; ++m) {
          const F value = splat(column[m * m_stride]);
          MOERAY_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[m][v] = fma(value, b[k][v], sums[m][v]);
        }
      }
      for_each_sum<Count, Vectors>([&](int m, int v) { c[m][v] = sums[m][v]; });
    });
  }
}

inline void widen_rows(const uint16_t* rows, ptrdiff_t stride, int count, int dims, float* out) {
  for (int row = 0; row < count; ++row, rows += stride, out += dims) {
    for (int i = 0; i < dims; i += kLanes) store(out + i, U(widen<uint16_t>(rows + i)) << 16);
  }
}

[[gnu::flatten]] inline void attend(const Queries& q, const Keys& page) {
  auto* keys = reinterpret_cast<float*>(q.state);
  const bool shared = page.values == page.keys;
  float* values = shared ? keys : keys + kPageTokens * q.key_dims;
  const int value_stride = shared ? q.key_dims : q.value_dims;
  if (!shared) prefetch_heads(q, page);
  widen_rows(page.keys, page.stride, page.count, q.key_dims, keys);
  if (!shared) widen_rows(page.values, page.stride, page.count, q.value_dims, values);

  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    const int bands = (q.rows + B::kRows - 1) / B::kRows, most = Vectors == 1 ? 8 : kFloatTokens;
    const unsigned pulls = bands * kPageTokens * (q.key_dims + q.value_dims) / most;
    Lookahead ahead(page.upcoming ? page.upcoming : page.keys, 0,
                    page.upcoming ? 2 * kPageTokens * page.stride : 0, pulls);
    for (int first = 0; first < q.rows; first += B::kRows) {
      B& band = B::holding(q, first);
      const int count = band.visible(page);
      if (count <= 0) continue;
      F scores[kPageTokens][Vectors], keep[Vectors];
      band_product(keys, q.key_dims, 1, band.queries(), q.key_dims, nullptr, scores, count, ahead);
      soften(band, scores, page.first_position, count, keep);
      band_product(values, 1, value_stride, scores, count, keep, band.outputs(q), q.value_dims,
                   ahead);
    }
  });
}

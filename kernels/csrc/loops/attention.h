// Attention in float32. Query rows lie across the lanes, so softmax needs no horizontal step, and
// one small product serves for both scores and values.
#pragma once

// The state of Vectors * kLanes rows.
template <int Vectors>
struct Band {
  static constexpr int kRows = Vectors * kLanes;
  using Line = F[Vectors];

  Line largest;
  Line sum;
  I positions[Vectors];

  Line* queries() { return reinterpret_cast<Line*>(this + 1); }
  Line* outputs(const Queries& q) { return queries() + q.key_dims; }

  static size_t bytes(int key_dims, int value_dims) {
    return sizeof(Band) + (key_dims + value_dims) * sizeof(Line);
  }
  // The bands follow a page of keys and values as floats.
  static Band& holding(const Queries& q, int row) {
    const size_t page = sizeof(float) * kPageTokens * (q.key_dims + q.value_dims);
    return *reinterpret_cast<Band*>(q.state + page + row / kRows * bytes(q.key_dims, q.value_dims));
  }
};

inline size_t attention_bytes(int rows, int key_dims, int value_dims) {
  const size_t bands = (rows + Band<2>::kRows - 1) / Band<2>::kRows;
  return sizeof(float) * kPageTokens * (key_dims + value_dims) +
         bands * Band<2>::bytes(key_dims, value_dims);
}

template <class Body>
MOERAY_INLINE void with_bands(const Queries& q, Body body) {
  with_constant<2>(q.rows <= kLanes ? 1 : 2, body);
}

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

// Turns scores into weights, and says how much of the earlier outputs to keep.
template <int Vectors>
MOERAY_INLINE void soften(Band<Vectors>& band, F (*scores)[Vectors], int first_position, int count,
                          F* keep) {
  for (int v = 0; v < Vectors; ++v) {
    for (int key = larger(band.positions[v][0] + 1 - first_position, 0); key < count; ++key) {
      const I hidden = band.positions[v] < first_position + key;
      scores[key][v] = hidden ? splat(-__builtin_inff()) : scores[key][v];
    }
    F largest = band.largest[v];
    for (int key = 0; key < count; ++key) largest = larger(largest, scores[key][v]);
    keep[v] = power_of_two(band.largest[v] - largest);
    F sum = {};
    for (int key = 0; key < count; ++key) {
      sum += scores[key][v] = power_of_two(scores[key][v] - largest);
    }
    band.largest[v] = largest;
    band.sum[v] = fma(band.sum[v], keep[v], sum);
  }
}

inline void widen_rows(const uint16_t* rows, ptrdiff_t stride, int count, int dims, float* out) {
  for (int row = 0; row < count; ++row, rows += stride, out += dims) {
    for (int i = 0; i < dims; i += kLanes) store(out + i, U(widen<uint16_t>(rows + i)) << 16);
  }
}

inline void start_attention(const Queries& q, const float* const* queries, float scale) {
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    for (int first = 0; first < q.rows; first += B::kRows) {
      B& band = B::holding(q, first);
      __builtin_memset(&band, 0, B::bytes(q.key_dims, q.value_dims));
      auto* transposed = reinterpret_cast<float (*)[B::kRows]>(band.queries());
      for (int lane = 0; lane < B::kRows; ++lane) {
        const int row = first + lane;
        band.largest[lane / kLanes][lane % kLanes] = -1e30f;  // finite, for a row that sees no key
        band.positions[lane / kLanes][lane % kLanes] = q.positions[smaller(row, q.rows - 1)];
        if (row >= q.rows) continue;
        for (int i = 0; i < q.key_dims; ++i)
          transposed[i][lane] = queries[row][i] * (scale * kLog2E);
      }
    }
  });
}

[[gnu::flatten]] inline void attend(const Queries& q, const Keys& page) {
  auto* keys = reinterpret_cast<float*>(q.state);
  const bool shared = page.values == page.keys;
  float* values = shared ? keys : keys + kPageTokens * q.key_dims;
  const int value_stride = shared ? q.key_dims : q.value_dims;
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
      const int last_position = band.positions[Vectors - 1][kLanes - 1];
      const int count = smaller(page.count, last_position + 1 - page.first_position);
      if (count <= 0) continue;
      F scores[kPageTokens][Vectors], keep[Vectors];
      band_product(keys, q.key_dims, 1, band.queries(), q.key_dims, nullptr, scores, count, ahead);
      soften(band, scores, page.first_position, count, keep);
      band_product(values, 1, value_stride, scores, count, keep, band.outputs(q), q.value_dims,
                   ahead);
    }
  });
}

inline void finish_attention(const Queries& q, float* const* outs, float* log_sums) {
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    for (int row = 0; row < q.rows; ++row) {
      B& band = B::holding(q, row);
      const int lane = row % B::kRows;
      const float sum = band.sum[lane / kLanes][lane % kLanes], inverse = sum == 0 ? 0 : 1 / sum;
      const auto* transposed = reinterpret_cast<const float (*)[B::kRows]>(band.outputs(q));
      for (int i = 0; i < q.value_dims; ++i) outs[row][i] = transposed[i][lane] * inverse;
      if (!log_sums) continue;
      log_sums[row] = band.largest[lane / kLanes][lane % kLanes] + __builtin_log2f(sum);
    }
  });
}

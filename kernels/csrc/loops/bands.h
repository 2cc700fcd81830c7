// Attention's running softmax. Query rows lie across the lanes, in bands, so that it needs no
// horizontal step.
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

  // How many of a page's keys the last row sees.
  int visible(const Keys& page) const {
    return smaller(page.count, positions[Vectors - 1][kLanes - 1] + 1 - page.first_position);
  }

  static size_t bytes(int key_dims, int value_dims) {
    return sizeof(Band) + (key_dims + value_dims) * sizeof(Line);
  }
  // The bands follow room for a page of keys and values.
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

// One head's part of each row is too short for the hardware to see a stream in it.
MOERAY_INLINE void prefetch_heads(const Queries& q, const Keys& page) {
  for (ptrdiff_t row = 0; row < page.count * page.stride; row += page.stride) {
    for (int i = 0; i < q.key_dims; i += 32) __builtin_prefetch(page.keys + row + i, 0, 2);
    for (int i = 0; i < q.value_dims; i += 32) __builtin_prefetch(page.values + row + i, 0, 2);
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

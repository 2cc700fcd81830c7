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
  // Of each 2 * kLanes dimensions, the even ones come first.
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

inline size_t band_bytes(int rows, int key_dims, int value_dims) {
  const size_t bands = (rows + Band<2>::kRows - 1) / Band<2>::kRows;
  return sizeof(float) * kPageTokens * (key_dims + value_dims) +
         bands * Band<2>::bytes(key_dims, value_dims);
}

template <class Body>
MOERAY_INLINE void with_bands(const Queries& q, Body body) {
  with_constant<2>(q.rows <= kLanes ? 1 : 2, body);
}

inline void start_bands(const Queries& q, const float* const* queries, float scale) {
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    for (int first = 0; first < q.rows; first += B::kRows) {
      B& band = B::holding(q, first);
      __builtin_memset(band.outputs(q), 0, q.value_dims * sizeof(typename B::Line));
      for (int v = 0; v < Vectors; ++v) {
        // Spare lanes repeat the last row.
        const auto row = [&](int lane) { return smaller(first + v * kLanes + lane, q.rows - 1); };
        band.largest[v] = splat(kNoScore);
        band.sum[v] = F{};
        for (int lane = 0; lane < kLanes; ++lane) band.positions[v][lane] = q.positions[row(lane)];
        for (int dim = 0; dim < q.key_dims; dim += kLanes) {
          F square[kLanes];
          MOERAY_UNROLL
          for (int lane = 0; lane < kLanes; ++lane)
            square[lane] = load<F>(queries[row(lane)] + dim);
          transpose(square);
          MOERAY_UNROLL
          for (int i = 0; i < kLanes; ++i)
            band.queries()[dim + i][v] = square[i] * (scale * kLog2E);
        }
      }
    }
  });
}

// Strikes out the keys that the rows from `first` on have not chosen.
template <int Vectors>
MOERAY_INLINE void hide_unseen(const Queries& q, const Keys& page, int first, F (*scores)[Vectors],
                               int count) {
  for (int v = 0; page.seen && v < Vectors; ++v) {
    U bits = {};
    for (int key = 0; key < count; ++key, bits >>= 1) {
      for (int lane = 0; key % 32 == 0 && lane < kLanes; ++lane)
        bits[lane] = page.seen[smaller(first + v * kLanes + lane, q.rows - 1)] >> key;
      scores[key][v] = bits & 1 ? scores[key][v] : splat(-__builtin_inff());
    }
  }
}

// Turns scores into weights, for use(key, v, weight), and says how much of the earlier outputs to
// keep. The count is rounded up to kSoftKeys, with weights of zero.
template <int Vectors, class Use>
MOERAY_INLINE void soften(Band<Vectors>& band, F (*scores)[Vectors], int first_position, int count,
                          F* keep, Use use) {
  const F none = splat(-__builtin_inff());
  for (int v = 0; v < Vectors; ++v) {
    for (int key = larger(band.positions[v][0] + 1 - first_position, 0); key < count; ++key)
      scores[key][v] = band.positions[v] < first_position + key ? none : scores[key][v];
    for (int key = count; key % kSoftKeys; ++key) scores[key][v] = none;
    F largest = band.largest[v];
    for (int key = 0; key < count; key += kSoftKeys) {
      largest = larger(largest, larger(larger(scores[key][v], scores[key + 1][v]),
                                       larger(scores[key + 2][v], scores[key + 3][v])));
    }
    keep[v] = power_of_two(band.largest[v] - largest);
    F sum = {};
    for (int key = 0; key < count; key += kSoftKeys) {
      F weights[kSoftKeys];
      MOERAY_UNROLL
      for (int i = 0; i < kSoftKeys; ++i) weights[i] = scores[key + i][v] - largest;
      powers_of_two(weights);
      MOERAY_UNROLL
      for (int i = 0; i < kSoftKeys; ++i) sum += weights[i], use(key + i, v, weights[i]);
    }
    band.largest[v] = largest;
    band.sum[v] = fma(band.sum[v], keep[v], sum);
  }
}

inline void finish_bands(const Queries& q, float* const* outs, float* log_sums) {
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    for (int first = 0; first < q.rows; first += kLanes) {
      B& band = B::holding(q, first);
      const int v = first / kLanes % Vectors, rows = smaller(kLanes, q.rows - first);
      const F inverse = band.sum[v] == 0 ? F{} : 1.f / band.sum[v];
      for (int dim = 0; dim < q.value_dims; dim += kLanes) {
        F square[kLanes];
        MOERAY_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int run = dim / (2 * kLanes) * 2 * kLanes;
          square[i] = band.outputs(q)[run + (dim - run + i) / 2 + i % 2 * kLanes][v] * inverse;
        }
        transpose(square);
        for (int lane = 0; lane < rows; ++lane) store(outs[first + lane] + dim, square[lane]);
      }
      for (int lane = 0; log_sums && lane < rows; ++lane) {
        log_sums[first + lane] = band.largest[v][lane] + __builtin_log2f(band.sum[v][lane]);
      }
    }
  });
}

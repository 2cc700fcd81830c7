// The delta rule, a chunk at a time, and what else recurrent layers need. Every sum has one order,
// however many tokens a call has.
#pragma once

constexpr int kStateVectors = kPanelRows / kLanes;
constexpr int kStateRows = kLanes == 16 ? 8 : 2;  // that share a pass over a panel

// sums[r] += the sum over i of factors[r][i * step] * panel[i]
template <int Count>
MOERAY_INLINE void add_products(F (&sums)[Count][kStateVectors], const float* const* factors,
                                ptrdiff_t step, const PanelRow* panel, int rows) {
  for (int i = 0; i < rows; ++i) {
    MOERAY_UNROLL
    for (int r = 0; r < Count; ++r) {
      const F factor = splat(factors[r][i * step]);
      MOERAY_UNROLL
      for (int v = 0; v < kStateVectors; ++v)
        sums[r][v] = fma(factor, load<F>(panel[i] + v * kLanes), sums[r][v]);
    }
  }
}

template <int Count>
MOERAY_INLINE void read_panel(const PanelRow* panel, int rows, const float* const* x,
                              float* const* out, int column) {
  F sums[Count][kStateVectors] = {};
  add_products(sums, x, 1, panel, rows);
  MOERAY_UNROLL
  for (int r = 0; r < Count; ++r) {
    MOERAY_UNROLL
    for (int v = 0; v < kStateVectors; ++v) store(out[r] + column + v * kLanes, sums[r][v]);
  }
}

// How much is left of each of the first `count` updates after the last of them. Returns the same
// for the matrix before them.
inline float shares_left(const DeltaChunk& c, int count, float* shares) {
  float share = 1;
  for (int j = count - 1; j >= 0; --j) {
    shares[j] = share;
    share *= c.decay(j);
    if (share < 1e-20f) share = 0;  // or products with it could be subnormal, and slow
  }
  return share;
}

inline void delta_read(const DeltaChunk& c, int first, int count, const DeltaToken* tokens) {
  const float* x[2 * kRewindTokens];
  float* out[2 * kRewindTokens];
  for (int t = 0; t < count; ++t) {
    __builtin_memcpy(c.key(first + t), tokens[t].key, c.dims * sizeof(float));
    c.decay(first + t) = tokens[t].decay;
    x[2 * t] = c.key(first + t), out[2 * t] = c.update(first + t);
    x[2 * t + 1] = tokens[t].query, out[2 * t + 1] = tokens[t].out;
  }
  for (int column = 0; column < c.dims; column += kPanelRows) {
    const auto* panel = reinterpret_cast<const PanelRow*>(c.matrix + column * c.dims);
    int r = 0;
    for (; r + kStateRows <= 2 * count; r += kStateRows)
      read_panel<kStateRows>(panel, c.dims, x + r, out + r, column);
    for (; r < 2 * count; r += 2) read_panel<2>(panel, c.dims, x + r, out + r, column);
  }
  for (int t = 0; t < count; ++t) {
    const DeltaToken& token = tokens[t];
    const int own = first + t;
    float shares[kRewindTokens], by_key[kRewindTokens], by_query[kRewindTokens];
    const F left = splat(shares_left(c, own + 1, shares));
    for (int j = 0; j <= own; ++j) {
      F keys = {}, queries = {};
      for (int i = 0; i < c.dims; i += kLanes) {
        const F earlier = load<F>(c.key(j) + i);
        keys = fma(earlier, load<F>(c.key(own) + i), keys);
        queries = fma(earlier, load<F>(token.query + i), queries);
      }
      by_key[j] = shares[j] * lane_sum(keys), by_query[j] = shares[j] * lane_sum(queries);
    }
    for (int column = 0; column < c.dims; column += kPanelRows) {
      F known[kStateVectors], found[kStateVectors];
      MOERAY_UNROLL
      for (int v = 0; v < kStateVectors; ++v) {
        known[v] = left * load<F>(c.update(own) + column + v * kLanes);
        found[v] = left * load<F>(token.out + column + v * kLanes);
      }
      for (int j = 0; j < own; ++j) {
        MOERAY_UNROLL
        for (int v = 0; v < kStateVectors; ++v) {
          const F update = load<F>(c.update(j) + column + v * kLanes);
          known[v] = fma(splat(by_key[j]), update, known[v]);
          found[v] = fma(splat(by_query[j]), update, found[v]);
        }
      }
      MOERAY_UNROLL
      for (int v = 0; v < kStateVectors; ++v) {
        const int at = column + v * kLanes;
        const F update = token.rate * (load<F>(token.value + at) - known[v]);
        store(c.update(own) + at, update);
        store(token.out + at, fma(splat(by_query[own]), update, found[v]));
      }
    }
  }
}

inline void delta_fold(const DeltaChunk& c, float* out) {
  float shares[kRewindTokens];
  const F left = splat(shares_left(c, kRewindTokens, shares));
  for (int column = 0; column < c.dims; column += kPanelRows) {
    alignas(64) PanelRow updates[kRewindTokens];
    for (int j = 0; j < kRewindTokens; ++j) {
      for (int i = 0; i < kPanelRows; i += kLanes)
        store(updates[j] + i, shares[j] * load<F>(c.update(j) + column + i));
    }
    for (int row = 0; row < c.dims; row += kStateRows) {
      const ptrdiff_t at = column * c.dims + row * kPanelRows;
      F sums[kStateRows][kStateVectors];
      const float* keys[kStateRows];
      MOERAY_UNROLL
      for (int r = 0; r < kStateRows; ++r) {
        keys[r] = c.key(0) + row + r;
        MOERAY_UNROLL
        for (int v = 0; v < kStateVectors; ++v)
          sums[r][v] = left * load<F>(c.matrix + at + r * kPanelRows + v * kLanes);
      }
      add_products(sums, keys, c.stride(), updates, kRewindTokens);
      MOERAY_UNROLL
      for (int r = 0; r < kStateRows; ++r) {
        MOERAY_UNROLL
        for (int v = 0; v < kStateVectors; ++v)
          store(out + at + r * kPanelRows + v * kLanes, sums[r][v]);
      }
    }
  }
}

MOERAY_INLINE F times_sigmoid(F x, F gate) { return x / (1.f + power_of_two(gate * -kLog2E)); }

inline void convolve_row(const float* const* inputs, const float* const* taps, int count, int dims,
                         bool silu, float* out) {
  for (int i = 0; i < dims; i += kLanes) {
    F sum = {};
    for (int j = 0; j < count; ++j) sum = fma(load<F>(inputs[j] + i), load<F>(taps[j] + i), sum);
    store(out + i, silu ? times_sigmoid(sum, sum) : sum);
  }
}

inline void gate_row(const float* gates, int dims, bool silu, float* x) {
  for (int i = 0; i < dims; i += kLanes) {
    const F gate = load<F>(gates + i), value = load<F>(x + i);
    store(x + i, times_sigmoid(silu ? value * gate : value, gate));
  }
}

constexpr Recurrent kRecurrent{delta_read, delta_fold, convolve_row, gate_row};

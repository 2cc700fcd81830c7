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

constexpr float kLeastShare = 1e-20f;  // or products with it could be subnormal, and slow

// How much is left of each of the first `count` updates after the last of them. Returns the same
// for the matrix before them.
inline float shares_left(const DeltaChunk& c, int count, float* shares) {
  float share = 1;
  for (int j = count - 1; j >= 0; --j) {
    shares[j] = share;
    share *= c.decay(j);
    if (share < kLeastShare) share = 0;
  }
  return share;
}

MOERAY_INLINE F decayed(F shares, const DeltaChunk& c, int token, int channel) {
  shares *= load<F>(&c.decay(token) + channel);
  return shares < kLeastShare ? F{} : shares;
}

// How much a token's key and query read of the chunk's matrix, and of each update up to its own.
struct Overlaps {
  float left, by_key[kRewindTokens], by_query[kRewindTokens];
};

inline void find_overlaps(const DeltaChunk& c, int own, const float* query, Overlaps& o) {
  float shares[kRewindTokens];
  o.left = shares_left(c, own + 1, shares);
  for (int j = 0; j <= own; ++j) {
    F keys = {}, queries = {};
    for (int i = 0; i < c.dims; i += kLanes) {
      const F earlier = load<F>(c.key(j) + i);
      keys = fma(earlier, load<F>(c.key(own) + i), keys);
      queries = fma(earlier, load<F>(query + i), queries);
    }
    o.by_key[j] = shares[j] * lane_sum(keys), o.by_query[j] = shares[j] * lane_sum(queries);
  }
}

using HeadRow = float[kMostDeltaDims];

// The matrix's decay goes into the key and the query that read it, which are `readers`.
inline void find_channel_overlaps(const DeltaChunk& c, int own, const float* query, Overlaps& o,
                                  HeadRow* readers) {
  alignas(64) HeadRow shares;
  for (int i = 0; i < c.dims; i += kLanes) store(shares + i, splat(1.f));
  for (int j = own; j >= 0; --j) {
    F keys = {}, queries = {};
    for (int i = 0; i < c.dims; i += kLanes) {
      const F share = load<F>(shares + i), earlier = share * load<F>(c.key(j) + i);
      keys = fma(earlier, load<F>(c.key(own) + i), keys);
      queries = fma(earlier, load<F>(query + i), queries);
      store(shares + i, decayed(share, c, j, i));
    }
    o.by_key[j] = lane_sum(keys), o.by_query[j] = lane_sum(queries);
  }
  o.left = 1;
  for (int i = 0; i < c.dims; i += kLanes) {
    store(readers[0] + i, load<F>(shares + i) * load<F>(c.key(own) + i));
    store(readers[1] + i, load<F>(shares + i) * load<F>(query + i));
  }
}

// From what a token read of the matrix alone, to its update and its output.
inline void finish_token(const DeltaChunk& c, int own, const DeltaToken& token, const Overlaps& o) {
  for (int column = 0; column < c.dims; column += kPanelRows) {
    F known[kStateVectors], found[kStateVectors];
    MOERAY_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      known[v] = o.left * load<F>(c.update(own) + column + v * kLanes);
      found[v] = o.left * load<F>(token.out + column + v * kLanes);
    }
    for (int j = 0; j < own; ++j) {
      MOERAY_UNROLL
      for (int v = 0; v < kStateVectors; ++v) {
        const F update = load<F>(c.update(j) + column + v * kLanes);
        known[v] = fma(splat(o.by_key[j]), update, known[v]);
        found[v] = fma(splat(o.by_query[j]), update, found[v]);
      }
    }
    MOERAY_UNROLL
    for (int v = 0; v < kStateVectors; ++v) {
      const int at = column + v * kLanes;
      const F update = token.rate * (load<F>(token.value + at) - known[v]);
      store(c.update(own) + at, update);
      store(token.out + at, fma(splat(o.by_query[own]), update, found[v]));
    }
  }
}

inline void delta_read(const DeltaChunk& c, int first, int count, const DeltaToken* tokens) {
  const float* x[2 * kRewindTokens];
  float* out[2 * kRewindTokens];
  Overlaps overlaps[kRewindTokens];
  alignas(64) HeadRow readers[2 * kRewindTokens];
  for (int t = 0, own = first; t < count; ++t, ++own) {
    __builtin_memcpy(c.key(own), tokens[t].key, c.dims * sizeof(float));
    out[2 * t] = c.update(own), out[2 * t + 1] = tokens[t].out;
    if (c.by_channel) {
      find_channel_overlaps(c, own, tokens[t].query, overlaps[t], readers + 2 * t);
      x[2 * t] = readers[2 * t], x[2 * t + 1] = readers[2 * t + 1];
    } else {
      c.decay(own) = tokens[t].decay;
      find_overlaps(c, own, tokens[t].query, overlaps[t]);
      x[2 * t] = c.key(own), x[2 * t + 1] = tokens[t].query;
    }
  }
  for (int column = 0; column < c.dims; column += kPanelRows) {
    const auto* panel = reinterpret_cast<const PanelRow*>(c.matrix + column * c.dims);
    int r = 0;
    for (; r + kStateRows <= 2 * count; r += kStateRows)
      read_panel<kStateRows>(panel, c.dims, x + r, out + r, column);
    for (; r < 2 * count; r += 2) read_panel<2>(panel, c.dims, x + r, out + r, column);
  }
  for (int t = 0; t < count; ++t) finish_token(c, first + t, tokens[t], overlaps[t]);
}

// What is left after the chunk of each row of its matrix, and of each update: either as a share
// of it, or in its key.
struct Remains {
  alignas(64) HeadRow left;
  alignas(64) float keys[kRewindTokens][kMostDeltaDims + 16];
  float shares[kRewindTokens];

  explicit Remains(const DeltaChunk& c) {
    const F whole = splat(c.by_channel ? 1.f : shares_left(c, kRewindTokens, shares));
    for (int i = 0; i < c.dims; i += kLanes) {
      F share = whole;
      for (int j = kRewindTokens - 1; c.by_channel && j >= 0; --j) {
        shares[j] = 1;
        store(keys[j] + i, share * load<F>(c.key(j) + i));
        share = decayed(share, c, j, i);
      }
      store(left + i, share);
    }
  }
};

inline void delta_fold(const DeltaChunk& c, float* out) {
  const Remains remains(c);
  const float* first_key = c.by_channel ? remains.keys[0] : c.key(0);
  const ptrdiff_t stride = c.by_channel ? kMostDeltaDims + 16 : c.stride();
  for (int column = 0; column < c.dims; column += kPanelRows) {
    alignas(64) PanelRow updates[kRewindTokens];
    for (int j = 0; j < kRewindTokens; ++j) {
      for (int i = 0; i < kPanelRows; i += kLanes)
        store(updates[j] + i, remains.shares[j] * load<F>(c.update(j) + column + i));
    }
    for (int row = 0; row < c.dims; row += kStateRows) {
      const ptrdiff_t at = column * c.dims + row * kPanelRows;
      F sums[kStateRows][kStateVectors];
      const float* keys[kStateRows];
      MOERAY_UNROLL
      for (int r = 0; r < kStateRows; ++r) {
        keys[r] = first_key + row + r;
        MOERAY_UNROLL
        for (int v = 0; v < kStateVectors; ++v)
          sums[r][v] = remains.left[row + r] * load<F>(c.matrix + at + r * kPanelRows + v * kLanes);
      }
      add_products(sums, keys, stride, updates, kRewindTokens);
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

inline void decay_row(const float* x, const float* biases, float scale, float floor, int dims,
                      float* out) {
  for (int i = 0; i < dims; i += kLanes) {
    const F gate = scale * (load<F>(x + i) + load<F>(biases + i));
    store(out + i, power_of_two(times_sigmoid(splat(floor * kLog2E), gate)));
  }
}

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

constexpr Recurrent kRecurrent{delta_read, delta_fold, decay_row, convolve_row, gate_row};

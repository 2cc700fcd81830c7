// Attention on 16-bit integers. Each query, key and value has a unit of its own, so a row's result
// does not depend on the other rows, nor on keys that it cannot see.
#pragma once

// A band's queries become pairs, followed by a line of their units.
inline void start_short_attention(const Queries& q, const float* const* queries, float scale) {
  start_bands(q, queries, scale);
  with_bands(q, [&]<int Vectors>() {
    for (int first = 0; first < q.rows; first += Band<Vectors>::kRows) {
      auto* lines = Band<Vectors>::holding(q, first).queries();
      for (int v = 0; v < Vectors; ++v) {
        F squares = {};
        for (int i = 0; i < q.key_dims; ++i) squares = fma(lines[i][v], lines[i][v], squares);
        const F units = short_units(squares), factor = 1.f / units;
        for (int i = 0; i < q.key_dims / 2; ++i) {
          lines[i][v] = F(short_pairs(lines[2 * i][v], lines[2 * i + 1][v], factor));
        }
        lines[q.key_dims / 2][v] = units;
      }
    }
  });
}

// The units of kLanes rows of a page.
MOERAY_INLINE F units_of_rows(const uint16_t* rows, ptrdiff_t stride, int dims) {
  F squares[kLanes];
  MOERAY_UNROLL
  for (int first = 0; first < kLanes; first += 4, rows += 4 * stride) {
    Pairs sums[4] = {};
    for (int i = 0; i < dims; i += 2 * kLanes) {
      MOERAY_UNROLL
      for (int r = 0; r < 4; ++r) {
        const auto [even, odd] = load_pairs(rows + r * stride + i);
        sums[r] = {fma(even, even, sums[r].first), fma(odd, odd, sums[r].second)};
      }
    }
    MOERAY_UNROLL
    for (int r = 0; r < 4; ++r) squares[first + r] = sums[r].first + sums[r].second;
  }
  return short_units(lane_sums(squares));
}

// It rounds whole groups of kLanes rows. Those that are not written get no weight.
struct ShortPage {
  ShortRows<kLanes, kLanes> keys;  // a row is a key, and a pair two dimensions
  ShortRows<1, 1> values;          // a row is a dimension, as in a band, and a pair two keys
  alignas(F) float key_units[kPageTokens], value_units[kPageTokens];

  // Each of its two passes over a vector takes about as long as that many products.
  static constexpr int kPassWork = 4;
  static int work(const Queries& q, const Keys& page) {
    const int dims = q.key_dims + (page.values != page.keys) * q.value_dims;
    return 2 * kPassWork * kPageTokens * dims / (2 * kLanes);
  }

  MOERAY_INLINE ShortPage(const Queries& q, const Keys& page, PageLookahead& ahead) {
    constexpr int key_stride = kPageTokens + 1;  // odd, or they would share few sets of the cache
    const int key_dims = q.key_dims, value_dims = q.value_dims, count = page.count;
    const int value_stride = value_dims / kLanes + 1;
    const ptrdiff_t stride = page.stride;
    I* key_vectors = reinterpret_cast<I*>(q.state);
    I* value_vectors = key_vectors + key_dims / (2 * kLanes) * key_stride;
    keys = {reinterpret_cast<int32_t*>(key_vectors), key_stride * kLanes};
    values = {reinterpret_cast<int32_t*>(value_vectors), value_stride * kLanes};

    // Calls use(key, i, a, a's factor, b, b's factor) for vector i of rows `key` and `key + 1`.
    const auto each = [&](const uint16_t* rows, int dims, float* units, auto use) {
      for (int group = 0; group < count; group += kLanes) {
        ahead.pull(kPassWork * dims / 4);
        const F found = units_of_rows(rows, stride, dims), factors = 1.f / found;
        store(units + group, found);
        for (int key = 0; key < kLanes; key += 2, rows += 2 * stride) {
          ahead.pull(3 * kPassWork * dims / (2 * kLanes));
          const F first = splat(factors[key]), second = splat(factors[key + 1]);
          for (int i = 0; i < dims / (2 * kLanes); ++i) {
            const uint16_t* at = rows + 2 * kLanes * i;
            use(group + key, i, load_pairs(at), first, load_pairs(at + stride), second);
          }
        }
      }
    };
    const bool latents = page.values == page.keys;
    const int zipped = latents ? value_dims / (2 * kLanes) : 0;
    each(page.keys, key_dims, key_units, [&](int key, int i, Pairs a, F fa, Pairs b, F fb) {
      const I first = short_pairs(a.first, a.second, fa),
              second = short_pairs(b.first, b.second, fb);
      key_vectors[i * key_stride + key] = first, key_vectors[i * key_stride + key + 1] = second;
      if (i >= zipped) return;
      I* out = value_vectors + key / 2 * value_stride + 2 * i;
      out[0] = blend_halves(U(first), U(second) << 16);
      out[1] = blend_halves(U(first) >> 16, U(second));
    });
    if (latents) {
      __builtin_memcpy(value_units, key_units, sizeof key_units);
    } else {
      each(page.values, value_dims, value_units, [&](int key, int i, Pairs a, F fa, Pairs b, F fb) {
        I* out = value_vectors + key / 2 * value_stride + 2 * i;
        out[0] = short_pairs(a.first, fa, b.first, fb);
        out[1] = short_pairs(a.second, fa, b.second, fb);
      });
    }
    for (int key = count; key % kSoftKeys; ++key) value_units[key] = 0;
  }
};

[[gnu::flatten]] inline void attend_shorts(const Queries& q, const Keys& page) {
  if (page.first_position == 0) prefetch_heads(q, page);
  const int products =
      (q.rows + kLanes - 1) / kLanes * kPageTokens / 2 * (q.key_dims + q.value_dims);
  PageLookahead ahead(page.upcoming, ShortPage::work(q, page) + products);
  const ShortPage shorts(q, page, ahead);
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    using Lines = const I(*)[Vectors];
    for (int first = 0; first < q.rows; first += B::kRows) {
      B& band = B::holding(q, first);
      const int count = band.visible(page);
      if (count <= 0) continue;
      F scores[kPageTokens][Vectors], keep[Vectors], units[Vectors], totals[Vectors];
      for (int v = 0; v < Vectors; ++v) units[v] = band.queries()[q.key_dims / 2][v];
      short_product(
          shorts.keys, Lines(band.queries()), q.key_dims / 2, count, ahead,
          [&](int key, int v, F sum) { scores[key][v] = sum * units[v] * shorts.key_units[key]; });
      hide_unseen(q, page, first, scores, count);

      // The values' units go into the weights, which then get a unit of their own.
      for (F& total : totals) total = splat(1e-30f);
      soften(band, scores, page.first_position, count, keep, [&](int key, int v, F weight) {
        totals[v] += scores[key][v] = weight * shorts.value_units[key];
      });
      I weights[kPageTokens / 2][Vectors];
      for (int v = 0; v < Vectors; ++v) {
        const F factor = kShortLength / totals[v];
        for (int key = 0; key < count; key += 2)
          weights[key / 2][v] = short_pairs(scores[key][v], scores[key + 1][v], factor);
        units[v] = totals[v] * (1 / kShortLength);
      }
      auto* outputs = band.outputs(q);
      short_product(shorts.values, weights, (count + 1) / 2, q.value_dims, ahead,
                    [&](int i, int v, F sum) {
                      outputs[i][v] = fma(sum, units[v], outputs[i][v] * keep[v]);
                    });
    }
  });
}

constexpr Attention kShortAttention = {band_bytes, start_short_attention, attend_shorts,
                                       finish_bands};

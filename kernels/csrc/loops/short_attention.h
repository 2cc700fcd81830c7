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

struct ShortPage {
  ShortRows<kLanes, kLanes> keys;  // a row is a key, and a pair two dimensions
  ShortRows<1, 1> values;          // a row is a dimension, and a pair two keys
  float key_units[kPageTokens], value_units[kPageTokens];

  MOERAY_INLINE ShortPage(const Queries& q, const Keys& page, Upcoming next) {
    constexpr int key_stride = kPageTokens + 1;  // odd, or they would share few sets of the cache
    const int value_stride = q.value_dims / kLanes + 1;
    I* key_vectors = reinterpret_cast<I*>(q.state);
    I* value_vectors = key_vectors + q.key_dims / (2 * kLanes) * key_stride;
    I* spare = value_vectors + kPageTokens / 2 * value_stride;
    keys = {reinterpret_cast<int32_t*>(key_vectors), key_stride * kLanes};
    values = {reinterpret_cast<int32_t*>(value_vectors), value_stride * kLanes};

    for (int key = 0; key < page.count; ++key) {
      prefetch_row(next, key);
      const ptrdiff_t at = key * page.stride;
      key_units[key] = value_units[key] =
          shorten_row(page.keys + at, q.key_dims, key_vectors + key, key_stride);
    }
    // After an odd count, whatever stands in for the last key gets no weight.
    for (int key = 0; key < page.count; key += 2) {
      I* out = value_vectors + key / 2 * value_stride;
      if (page.values == page.keys) {
        zip(key_vectors + key, key_stride, q.value_dims, out);
        continue;
      }
      for (int i = key; i < smaller(key + 2, page.count); ++i) {
        prefetch_row(next, i, next.values_at);
        value_units[i] = shorten_row(page.values + i * page.stride, q.value_dims, spare + i % 2, 2);
      }
      zip(spare, 2, q.value_dims, out);
    }
  }

  // From two rows whose vectors alternate.
  MOERAY_INLINE static void zip(const I* rows, int stride, int dims, I* out) {
    for (int i = 0; i < dims; i += 2 * kLanes, rows += stride) {
      const auto* shorts = reinterpret_cast<const uint16_t*>(rows);
      MOERAY_UNROLL
      for (int half = 0; half < 2; ++half, shorts += kLanes) {
        *out++ = I(U(widen<uint16_t>(shorts)) | U(widen<uint16_t>(shorts + 2 * kLanes)) << 16);
      }
    }
  }
};

// Folds the values' units into the weights, and returns the weights' own.
template <int Vectors>
MOERAY_INLINE F shorten_weights(F (*weights)[Vectors], int v, const float* value_units, int count,
                                I (*out)[Vectors]) {
  F total = splat(1e-30f);
  for (int key = 0; key < count; ++key) total += weights[key][v] *= value_units[key];
  if (count % 2) weights[count][v] = F{};
  const F factor = kShortLength / total;
  for (int key = 0; key < count; key += 2) {
    out[key / 2][v] = short_pairs(weights[key][v], weights[key + 1][v], factor);
  }
  return total * (1 / kShortLength);
}

inline void attend_shorts(const Queries& q, const Keys& page) {
  if (page.first_position == 0) prefetch_heads(q, page);
  // Latents fill their rows, so the products prefetch them as one range.
  const Upcoming& next = page.upcoming;
  const bool latents = next.keys && !next.values_at;
  const ShortPage shorts(q, page, latents ? Upcoming{} : next);
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    using Lines = const I(*)[Vectors];
    const int vectors = (q.rows + B::kRows - 1) / B::kRows * Vectors;
    Lookahead ahead(latents ? kPageTokens * next.stride : 1,
                    vectors * kPageTokens / 2 * (q.key_dims + q.value_dims) / kShortSums);
    ahead.aim(latents ? static_cast<const void*>(next.keys) : page.keys, 0);
    for (int first = 0; first < q.rows; first += B::kRows) {
      B& band = B::holding(q, first);
      const int count = band.visible(page);
      if (count <= 0) continue;
      F scores[kPageTokens][Vectors], keep[Vectors], units[Vectors];
      for (int v = 0; v < Vectors; ++v) units[v] = band.queries()[q.key_dims / 2][v];
      short_product(
          shorts.keys, Lines(band.queries()), q.key_dims / 2, count, ahead,
          [&](int key, int v, F sum) { scores[key][v] = sum * units[v] * shorts.key_units[key]; });
      hide_unseen(q, page, first, scores, count);
      soften(band, scores, page.first_position, count, keep);

      I weights[kPageTokens / 2][Vectors];
      for (int v = 0; v < Vectors; ++v) {
        units[v] = shorten_weights(scores, v, shorts.value_units, count, weights);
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

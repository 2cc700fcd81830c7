// Attention on bfloat16 pairs: keys are multiplied as cached. Softmax magnifies errors in scores,
// so a query is its leading part and then the remainder. Only the values' weights are rounded.
#pragma once

inline void start_pair_attention(const Queries& q, const float* const* queries, float scale) {
  start_bands(q, queries, scale);
  with_bands(q, [&]<int Vectors>() {
    for (int first = 0; first < q.rows; first += Band<Vectors>::kRows) {
      auto* lines = Band<Vectors>::holding(q, first).queries();
      auto* floats = reinterpret_cast<F(*)[Vectors]>(q.state);
      __builtin_memcpy(floats, lines, q.key_dims * sizeof *lines);
      for (int i = 0; i < q.key_dims / 2; ++i) {
        for (int v = 0; v < Vectors; ++v) {
          const F even = floats[2 * i][v], odd = floats[2 * i + 1][v];
          lines[i][v] = F(leading_pair(even, odd));
          lines[q.key_dims / 2 + i][v] = F(pair(even - leading(even), odd - leading(odd)));
        }
      }
    }
  });
}

// To [dims, as in a band][kPageTokens], with zeros for the keys that are not there yet.
inline void transpose_values(const Keys& page, int dims, uint16_t* out, PageLookahead& ahead) {
  const auto row = [&](int key, int dim) {
    return key < page.count ? load<U>(page.values + key * page.stride + dim) : U{};
  };
  for (int key = 0; key < page.count; key += 32) {
    for (int dim = 0; dim < dims; dim += 32) {
      for (int odd = 0; odd < 2; ++odd) {
        ahead.pull(16);
        U pairs[16];
        MOERAY_UNROLL
        for (int i = 0; i < 16; ++i) {
          const U a = row(key + 2 * i, dim), b = row(key + 2 * i + 1, dim);
          pairs[i] = odd ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
        }
        transpose(pairs);
        MOERAY_UNROLL
        for (int i = 0; i < 16; ++i)
          store(out + (dim + 16 * odd + i) * kPageTokens + key, pairs[i]);
      }
    }
  }
}

[[gnu::flatten]] inline void attend_pairs(const Queries& q, const Keys& page) {
  auto* values = reinterpret_cast<uint16_t*>(q.state);
  if (page.first_position == 0) prefetch_heads(q, page);
  const int vectors = q.rows <= kLanes ? 1 : (q.rows + 31) / 32 * 2;
  PageLookahead ahead(page.upcoming, kPageTokens / 32 * q.value_dims + vectors * q.key_dims);
  transpose_values(page, q.value_dims, values, ahead);
  configure_tiles();
  with_bands(q, [&]<int Vectors>() {
    using B = Band<Vectors>;
    for (int first = 0; first < q.rows; first += B::kRows) {
      B& band = B::holding(q, first);
      const int count = band.visible(page), depth = (count + 31) / 32 * 32;
      if (count <= 0) continue;
      F scores[kPageTokens][Vectors], keep[Vectors];
      const auto* queries = reinterpret_cast<const U(*)[Vectors]>(band.queries());
      for (int v = 0; v < Vectors; ++v) {
        two_part_product(page.keys, page.stride, queries, q.key_dims, scores, count, v,
                         [&] { ahead.pull(32); });
      }
      hide_unseen(q, page, first, scores, count);
      soften(band, scores, page.first_position, count, keep,
             [&](int key, int v, F weight) { scores[key][v] = weight; });

      U weights[kPageTokens / 2][Vectors];
      auto* outputs = band.outputs(q);
      for (int v = 0; v < Vectors; ++v) {
        const auto weight = [&](int key) { return key < count ? scores[key][v] : F{}; };
        for (int key = 0; key < depth; key += 2)
          weights[key / 2][v] = quick_pair(weight(key), weight(key + 1));
        if (!lane_sum(keep[v] != 1.f)) continue;
        for (int i = 0; i < q.value_dims; ++i) outputs[i][v] *= keep[v];
      }
      pair_product<Vectors>(values, kPageTokens, weights, depth, outputs, q.value_dims, true,
                            [] {});
    }
  });
}

constexpr Attention kPairAttention = {band_bytes, start_pair_attention, attend_pairs, finish_bands};

// Attention in float32, with a head's dimensions across the lanes. It suits rows too few
// to fill a band.
#pragma once

// A row's state. Its query and its output follow, as the first and then the second of each pair.
struct alignas(I) Row {
  float largest, sum;

  Pairs* query() { return reinterpret_cast<Pairs*>(this + 1); }
  Pairs* output(const Queries& q) { return query() + q.key_dims / (2 * kLanes); }

  // The rows follow room for a page of keys and values.
  static size_t bytes(int rows, int key_dims, int value_dims) {
    const size_t dims = key_dims + value_dims;
    return sizeof(uint16_t) * kPageTokens * dims + rows * (sizeof(Row) + sizeof(float) * dims);
  }
  static Row& at(const Queries& q, int row) {
    return *reinterpret_cast<Row*>(q.state + bytes(row, q.key_dims, q.value_dims));
  }
};

inline void start_rows(const Queries& q, const float* const* queries, float scale) {
  for (int r = 0; r < q.rows; ++r) {
    Row& row = Row::at(q, r);
    row = {kNoScore, 0};
    __builtin_memset(row.output(q), 0, sizeof(float) * q.value_dims);
    for (unsigned i = 0; i < q.key_dims / 2u; ++i) {
      Pairs& pairs = row.query()[i / kLanes];
      pairs.first[i % kLanes] = queries[r][2 * i] * (scale * kLog2E);
      pairs.second[i % kLanes] = queries[r][2 * i + 1] * (scale * kLog2E);
    }
  }
}

using PageScores = float[kPageTokens];
using PageProducts = F[kPageTokens / kLanes][kLanes];  // each key's, with its lanes not yet added

// The pairs of each row's output that registers hold.
constexpr int mixed_pairs(int rows) { return rows == 1 ? 4 : (kLanes / 2 + rows - 1) / rows; }
constexpr int kMixedKeys = 8;  // between pulls, which count products

// Scores keys up to a multiple of kLanes.
template <int Rows>
MOERAY_INLINE void score_keys(const Queries& q, Row* const* rows, const Keys& page, int count,
                              PageProducts* products, PageLookahead& ahead) {
  constexpr int keys = kLanes / Rows;
  const int dims = q.key_dims;
  const ptrdiff_t stride = page.stride;
  for (int key = 0; key < count || key % kLanes; key += keys) {
    ahead.pull(kLanes * dims);
    F sums[Rows][keys] = {};
    for (int i = 0; i < dims / (2 * kLanes); ++i) {
      const uint16_t* at = page.keys + key * stride + 2 * kLanes * i;
      MOERAY_UNROLL
      for (int k = 0; k < keys; ++k, at += stride) {
        const auto [first, second] = load_pairs(at);
        MOERAY_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Pairs& query = rows[r]->query()[i];
          sums[r][k] = fma(first, query.first, fma(second, query.second, sums[r][k]));
        }
      }
    }
    for_each_sum<Rows, keys>(
        [&](int r, int k) { reinterpret_cast<F*>(products[r])[key + k] = sums[r][k]; });
  }
}

// Turns row r's products into weights, and says how much of its earlier output to keep.
MOERAY_INLINE float soften_row(const Queries& q, int r, const Keys& page,
                               const PageProducts& products, PageScores& scores) {
  const int count = smaller(page.count, q.positions[r] + 1 - page.first_position);
  for (int key = 0; key < count; key += kLanes)
    store(scores + key, lane_sums(products[key / kLanes]));
  for (int key = larger(count, 0); key < kPageTokens; ++key) scores[key] = -__builtin_inff();
  for (int key = 0; page.seen && key < count; ++key) {
    if (!(page.seen[r] >> key & 1)) scores[key] = -__builtin_inff();
  }
  Row& row = Row::at(q, r);
  F largest = splat(row.largest), sum = {};
  MOERAY_UNROLL
  for (int key = 0; key < kPageTokens; key += kLanes)
    largest = larger(largest, load<F>(scores + key));
  const float top = lane_max(largest), keep = power_of_two(splat(row.largest - top))[0];
  for (int key = 0; key < kPageTokens; key += kSoftKeys * kLanes) {
    F lines[kSoftKeys];
    MOERAY_UNROLL
    for (int i = 0; i < kSoftKeys; ++i) lines[i] = load<F>(scores + key + i * kLanes) - top;
    powers_of_two(lines);
    MOERAY_UNROLL
    for (int i = 0; i < kSoftKeys; ++i) sum += lines[i], store(scores + key + i * kLanes, lines[i]);
  }
  row = {top, row.sum * keep + lane_sum(sum)};
  return keep;
}

// Adds to `Count` pairs of each row's output, from pair `at` on.
template <int Rows, int Count>
MOERAY_INLINE void mix_values(const Queries& q, Row* const* rows, const Keys& page, int count,
                              int at, const PageScores* weights, const float* keep,
                              PageLookahead& ahead) {
  Pairs sums[Rows][Count];
  for_each_sum<Rows, Count>([&](int r, int i) {
    const Pairs& earlier = rows[r]->output(q)[at + i];
    sums[r][i] = {earlier.first * keep[r], earlier.second * keep[r]};
  });
  const uint16_t* values = page.values + 2 * kLanes * at;
  for (int key = 0; key < count; ++key, values += page.stride) {
    if (key % kMixedKeys == 0) ahead.pull(kMixedKeys * Rows * Count * 2 * kLanes);
    for_each_sum<Rows, Count>([&](int r, int i) {
      const auto [first, second] = load_pairs(values + 2 * kLanes * i);
      const F weight = splat(weights[r][key]);
      Pairs& sum = sums[r][i];
      sum = {fma(first, weight, sum.first), fma(second, weight, sum.second)};
    });
  }
  for_each_sum<Rows, Count>([&](int r, int i) { rows[r]->output(q)[at + i] = sums[r][i]; });
}

// As many rows from `first` on as make whole groups of Rows, and then the rest in smaller ones.
template <int Rows>
MOERAY_INLINE void attend_in_groups(const Queries& q, const Keys& page, int first,
                                    PageLookahead& ahead) {
  for (; first + Rows <= q.rows; first += Rows) {
    const int count = smaller(page.count, q.positions[first + Rows - 1] + 1 - page.first_position);
    if (count <= 0) continue;
    Row* rows[Rows];
    alignas(F) PageScores scores[Rows];
    PageProducts products[Rows];
    float keep[Rows];
    for (int r = 0; r < Rows; ++r) rows[r] = &Row::at(q, first + r);
    score_keys<Rows>(q, rows, page, count, products, ahead);
    for (int r = 0; r < Rows; ++r) keep[r] = soften_row(q, first + r, page, products[r], scores[r]);

    constexpr int most = mixed_pairs(Rows);
    const int pairs = q.value_dims / (2 * kLanes);
    for (int at = 0; at < pairs; at += most) {
      with_constant<most>(pairs - at, [&]<int Count>() {
        mix_values<Rows, Count>(q, rows, page, count, at, scores, keep, ahead);
      });
    }
  }
  if constexpr (Rows > 1) attend_in_groups<Rows / 2>(q, page, first, ahead);
}

// In a page, a head's rows lie so far apart that they share few sets of the cache.
MOERAY_INLINE Keys side_by_side(const Queries& q, Keys page) {
  auto* keys = reinterpret_cast<uint16_t*>(q.state);
  const int key_dims = q.key_dims, stride = key_dims + q.value_dims;
  for (int key = 0; key < page.count; ++key) {
    for (int i = 0; i < stride; i += 2 * kLanes) {
      const uint16_t* from = i < key_dims ? page.keys + i : page.values + i - key_dims;
      store(keys + key * stride + i, load<U>(from + key * page.stride));
    }
  }
  page.keys = keys, page.values = keys + key_dims, page.stride = stride;
  return page;
}

[[gnu::flatten]] inline void attend_rows(const Queries& q, const Keys& page) {
  if (page.first_position == 0) prefetch_heads(q, page);
  PageLookahead ahead(page.upcoming, q.rows * kPageTokens * (q.key_dims + q.value_dims));
  attend_in_groups<4>(q, q.rows > 8 ? side_by_side(q, page) : page, 0, ahead);
}

inline void finish_rows(const Queries& q, float* const* outs, float* log_sums) {
  for (int r = 0; r < q.rows; ++r) {
    Row& row = Row::at(q, r);
    const float inverse = row.sum == 0 ? 0 : 1 / row.sum;
    for (unsigned i = 0; i < q.value_dims / 2u; ++i) {
      const Pairs& pairs = row.output(q)[i / kLanes];
      outs[r][2 * i] = pairs.first[i % kLanes] * inverse;
      outs[r][2 * i + 1] = pairs.second[i % kLanes] * inverse;
    }
    if (log_sums) log_sums[r] = row.largest + __builtin_log2f(row.sum);
  }
}

constexpr Attention kRowAttention = {Row::bytes, start_rows, attend_rows, finish_rows};

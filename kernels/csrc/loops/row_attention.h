// Attention in float32, a row at a time, with a head's dimensions across the lanes. It suits rows
// too few to fill a band.
#pragma once

// A row's state. Its query and its output follow, as the first and then the second of each pair.
struct alignas(I) Row {
  float largest, sum;

  Pairs* query() { return reinterpret_cast<Pairs*>(this + 1); }
  Pairs* output(const Queries& q) { return query() + q.key_dims / (2 * kLanes); }

  static size_t bytes(int rows, int key_dims, int value_dims) {
    return rows * (sizeof(Row) + sizeof(float) * (key_dims + value_dims));
  }
  static Row& at(const Queries& q, int row) {
    return *reinterpret_cast<Row*>(q.state + bytes(row, q.key_dims, q.value_dims));
  }
};

inline void start_rows(const Queries& q, const float* const* queries, float scale) {
  __builtin_memset(q.state, 0, Row::bytes(q.rows, q.key_dims, q.value_dims));
  for (int r = 0; r < q.rows; ++r) {
    Row& row = Row::at(q, r);
    row.largest = kNoScore;
    for (unsigned i = 0; i < q.key_dims / 2u; ++i) {
      Pairs& pairs = row.query()[i / kLanes];
      pairs.first[i % kLanes] = queries[r][2 * i] * (scale * kLog2E);
      pairs.second[i % kLanes] = queries[r][2 * i + 1] * (scale * kLog2E);
    }
  }
}

MOERAY_INLINE void score_keys(const Pairs* query, int dims, const Keys& page, int count,
                              float* scores, Upcoming next) {
  for (int key = 0; key < count; ++key) {
    prefetch_row(next, key);
    if (next.values_at) prefetch_row(next, key, next.values_at);
    F firsts = {}, seconds = {};
    for (int i = 0; i < dims / (2 * kLanes); ++i) {
      const auto [first, second] = load_pairs(page.keys + key * page.stride + 2 * kLanes * i);
      firsts = fma(first, query[i].first, firsts);
      seconds = fma(second, query[i].second, seconds);
    }
    scores[key] = lane_sum(firsts + seconds);
  }
}

template <int Count>
MOERAY_INLINE void mix_values(const uint16_t* values, ptrdiff_t stride, const float* weights,
                              int count, float keep, Pairs* output) {
  Pairs sums[Count];
  MOERAY_UNROLL
  for (int i = 0; i < Count; ++i) sums[i] = {output[i].first * keep, output[i].second * keep};
  for (int key = 0; key < count; ++key, values += stride) {
    const F weight = splat(weights[key]);
    MOERAY_UNROLL
    for (int i = 0; i < Count; ++i) {
      const auto [first, second] = load_pairs(values + 2 * kLanes * i);
      sums[i] = {fma(first, weight, sums[i].first), fma(second, weight, sums[i].second)};
    }
  }
  MOERAY_UNROLL
  for (int i = 0; i < Count; ++i) output[i] = sums[i];
}

[[gnu::flatten]] inline void attend_rows(const Queries& q, const Keys& page) {
  if (page.first_position == 0) prefetch_heads(q, page);
  for (int r = 0; r < q.rows; ++r) {
    const int count = smaller(page.count, q.positions[r] + 1 - page.first_position);
    if (count <= 0) continue;
    Row& row = Row::at(q, r);
    F lines[kPageTokens / kLanes], largest = splat(row.largest), sum = {};
    auto* scores = reinterpret_cast<float*>(lines);
    for (F& line : lines) line = splat(-__builtin_inff());
    score_keys(row.query(), q.key_dims, page, count, scores, r ? Upcoming{} : page.upcoming);
    for (int key = 0; page.seen && key < count; ++key) {
      if (!(page.seen[r] >> key & 1)) scores[key] = -__builtin_inff();
    }

    for (F line : lines) largest = larger(largest, line);
    const float top = lane_max(largest), keep = power_of_two(splat(row.largest - top))[0];
    for (F& line : lines) sum += line = power_of_two(line - top);
    row = {top, row.sum * keep + lane_sum(sum)};

    const int vectors = q.value_dims / (2 * kLanes);
    for (int i = 0; i < vectors; i += 4) {
      with_constant<4>(vectors - i, [&]<int Count>() {
        mix_values<Count>(page.values + 2 * kLanes * i, page.stride, scores, count, keep,
                          row.output(q) + i);
      });
    }
  }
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

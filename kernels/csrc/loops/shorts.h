// Products of 16-bit integers, two to a lane, at twice the rate of float32. Both factors are scaled
// to one Euclidean length, so no sum can overflow, and they are rounded less than by bfloat16.
#pragma once

constexpr float kShortLength = 32000;  // leaves room for rounding

// What a unit stands for, in a vector whose squares have this sum. It is never zero.
MOERAY_INLINE float short_unit(float squares) {
  return __builtin_sqrtf(squares + 1e-24f) * (1 / kShortLength);
}

MOERAY_INLINE F short_units(F squares) {
  for (int lane = 0; lane < kLanes; ++lane) squares[lane] = short_unit(squares[lane]);
  return squares;
}

// The low halves of a's lanes, and the high halves of b's.
template <int... Half>
MOERAY_INLINE I blend_halves(U a, U b, std::integer_sequence<int, Half...>) {
  using Words = uint16_t __attribute__((vector_size(sizeof(U))));
  return I(__builtin_shufflevector(Words(a), Words(b), (Half + Half % 2 * 2 * kLanes)...));
}

MOERAY_INLINE I blend_halves(U a, U b) {
  return blend_halves(a, b, std::make_integer_sequence<int, 2 * kLanes>{});
}

MOERAY_INLINE I short_pairs(F first, F first_factor, F second, F second_factor) {
  return blend_halves(U(fma(first, first_factor, splat(kRounder))),
                      U(fma(second, second_factor, splat(kRounder))) << 16);
}

MOERAY_INLINE I short_pairs(F first, F second, F factor) {
  return short_pairs(first, factor, second, factor);
}

// Calls use(i, pairs) for `count` vectors of bfloat16 pairs, `stride` values apart, and returns
// their units. `units_of` says whether the lanes are rows of their own, or parts of one.
template <class UnitsOf, class Use>
MOERAY_INLINE F shorten(const uint16_t* from, int count, int stride, UnitsOf units_of, Use use) {
  F firsts = {}, seconds = {};
  for (int i = 0; i < count; ++i) {
    const auto [first, second] = load_pairs(from + i * stride);
    firsts = fma(first, first, firsts);
    seconds = fma(second, second, seconds);
  }
  const F units = units_of(firsts + seconds), factor = 1.f / units;
  for (int i = 0; i < count; ++i) {
    const auto [first, second] = load_pairs(from + i * stride);
    use(i, short_pairs(first, second, factor));
  }
  return units;
}

// Stores the row's vectors `stride` vectors apart.
MOERAY_INLINE float shorten_row(const uint16_t* row, int dims, I* out, int stride = 1) {
  const auto unit_of = [](F squares) { return splat(short_unit(lane_sum(squares))); };
  const auto use = [&](int i, I pairs) { out[i * stride] = pairs; };
  return shorten(row, dims / (2 * kLanes), 2 * kLanes, unit_of, use)[0];
}

// How the pairs of a product's left factor lie: pair k of row m is at
// m * RowStride + k / Run * run_stride + k % Run.
template <int RowStride, int Run>
struct ShortRows {
  const int32_t* pairs;
  ptrdiff_t run_stride;
};

constexpr int kShortUnroll = kLanes == 8 ? 8 : 2;  // with 16 registers, an inner loop spills

// With one vector, rows that divide a page beat more sums.
constexpr int short_tile_rows(int vectors) { return vectors == 1 ? kLanes : kShortSums / vectors; }

// Not inlined, or gcc spills the sums. It pulls a unit of work for each product of two vectors.
template <int Vectors, int RowStride, int Run>
[[gnu::noinline]] void short_tile(ShortRows<RowStride, Run> a, const I (*b)[Vectors], int depth,
                                  I (*out)[Vectors], PageLookahead& ahead) {
  constexpr int rows = short_tile_rows(Vectors);
  I sums[rows][Vectors] = {};
  const auto* end = b + depth;
  if (Run == 1) ahead.pull(depth * rows * Vectors);
  do {
    if (Run > 1) ahead.pull(Run * rows * Vectors);
#pragma GCC unroll kShortUnroll
    for (int k = 0; k < Run; ++k, ++b) {
      I factors[Vectors];
      MOERAY_UNROLL
      for (int v = 0; v < Vectors; ++v) factors[v] = (*b)[v];
      MOERAY_UNROLL
      for (int m = 0; m < rows; ++m) {
        const I pair = splat(a.pairs[m * RowStride + k]);
        MOERAY_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[m][v] = dot2(sums[m][v], factors[v], pair);
      }
    }
    a.pairs += a.run_stride;
  } while (b != end);
  for_each_sum<rows, Vectors>([&](int m, int v) { out[m][v] = sums[m][v]; });
}

// Calls use(m, v, sum over k < depth of a's pair k of row m times b[k][v]), for m < count.
// It reads a whole last tile of rows.
template <int Vectors, int RowStride, int Run, class Use>
MOERAY_INLINE void short_product(ShortRows<RowStride, Run> a, const I (*b)[Vectors], int depth,
                                 int count, PageLookahead& ahead, Use use) {
  constexpr int rows = short_tile_rows(Vectors);
  for (int first = 0; first < count; first += rows, a.pairs += rows * RowStride) {
    I sums[rows][Vectors];
    short_tile(a, b, depth, sums, ahead);
    MOERAY_UNROLL
    for (int m = 0; m < rows; ++m) {
      if (first + m == count) return;
      MOERAY_UNROLL
      for (int v = 0; v < Vectors; ++v) use(first + m, v, to_float(sums[m][v]));
    }
  }
}

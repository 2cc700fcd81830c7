// Sparse attention's index scores. Keys lie across the lanes, so that the sum over heads needs no
// horizontal step, and a key's score does not depend on its neighbours.
#pragma once

constexpr int kKeyVectors = 2;
constexpr int kStripKeys = kKeyVectors * kLanes;
constexpr int kRegisterHeads = kLanes / 2;
#ifdef MOERAY_AMX
constexpr int kTileHeads = 16;
#else
constexpr int kTileHeads = kRegisterHeads;
#endif

// As integers that order as the scores do.
MOERAY_INLINE I ranks_of(F scores) {
  const I bits = I(scores + 0.f);  // one zero
  return bits ^ (bits >> 31 & INT32_MAX);
}

// Calls use(i, pairs) with dimensions 2i and 2i + 1 of kLanes keys. Spare lanes repeat the last.
template <class Use>
MOERAY_INLINE void turn_keys(const Keys& page, int first, int dims, Use use) {
  for (int dim = 0; dim < dims; dim += 2 * kLanes) {
    U square[kLanes];
    MOERAY_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      square[lane] = load<U>(page.keys + smaller(first + lane, page.count - 1) * page.stride + dim);
    transpose(square);
    MOERAY_UNROLL
    for (int i = 0; i < kLanes; ++i) use(dim / 2 + i, square[i]);
  }
}

inline void score_exactly(const IndexQuery& q, const Keys& page, int32_t* ranks) {
  for (int first = 0; first < page.count; first += kStripKeys) {
    F keys[kMostIndexDims][kKeyVectors], totals[kKeyVectors] = {};
    for (int v = 0; v < kKeyVectors; ++v) {
      turn_keys(page, first + v * kLanes, q.dims, [&](int i, U pairs) {
        keys[2 * i][v] = F(pairs << 16), keys[2 * i + 1][v] = F(pairs & 0xffff0000);
      });
    }
    for (int head = 0; head < q.heads; head += kRegisterHeads) {
      F sums[kRegisterHeads][kKeyVectors] = {};
      for (int dim = 0; dim < q.dims; ++dim) {
        for_each_sum<kKeyVectors, kRegisterHeads>([&](int v, int h) {
          const float value = q.values[smaller(head + h, q.heads - 1) * q.stride + dim];
          sums[h][v] = fma(keys[dim][v], splat(value), sums[h][v]);
        });
      }
      for_each_sum<kKeyVectors, kRegisterHeads>([&](int v, int h) {
        const float weight = head + h < q.heads ? q.weights[head + h] : 0;
        totals[v] = fma(larger(sums[h][v], F{}), splat(weight), totals[v]);
      });
    }
    for (int v = 0; v < kKeyVectors; ++v) store(ranks + first + v * kLanes, ranks_of(totals[v]));
  }
}

// Keys are unsigned bytes around 128, as Q8_0's weights are, and queries signed ones.
using ByteDot = Dot<Layout{.low_bits = 8, .zero = 128}.arithmetic()>;

// A rounded query is a run of these. Each is followed by its bytes, 64 dimensions at a time.
// Spare heads and dimensions are zero.
struct alignas(64) HeadTile {
  using Chunk = int8_t[kTileHeads][64];

  float weights[kTileHeads];  // times the heads' units
  int32_t terms[kTileHeads];

  static size_t bytes(int heads, int dims) {
    const size_t tiles = (heads + kTileHeads - 1) / kTileHeads;
    return tiles * (sizeof(HeadTile) + (dims + 63) / 64 * sizeof(Chunk));
  }
  Chunk* chunks() { return reinterpret_cast<Chunk*>(this + 1); }
  const Chunk* chunks() const { return reinterpret_cast<const Chunk*>(this + 1); }
};

// From the largest sizes, as integers, among which a NaN wins.
MOERAY_INLINE F byte_factors(I sizes) {
  return F(sizes) > 1e-30f && F(sizes) <= __FLT_MAX__ ? 127.f / F(sizes) : F{};
}

inline void round_query(const IndexQuery& q, std::byte* out) {
  __builtin_memset(out, 0, HeadTile::bytes(q.heads, q.dims));
  for (int head = 0; head < q.heads; ++head) {
    const int h = head % kTileHeads;
    auto& tile = *reinterpret_cast<HeadTile*>(out + HeadTile::bytes(head - h, q.dims));
    const float* x = q.values + head * q.stride;
    I sizes = {}, sums = {};
    for (int i = 0; i < q.dims; i += kLanes) sizes = larger(sizes, load<I>(x + i) & INT32_MAX);
    sizes = splat(lane_max(sizes));
    const F factor = byte_factors(sizes);
    for (int first = 0; first < q.dims; first += 32) {
      I values[32 / kLanes];
      for (int i = 0; i < 32 / kLanes; ++i) {
        const F rounded = fma(load<F>(x + first + i * kLanes), factor, splat(kRounder));
        sums += values[i] = factor != 0 ? I(rounded) - I(splat(kRounder)) : I{};
      }
      narrow(values, &tile.chunks()[first / 64][h][first % 64]);
    }
    tile.weights[h] = q.weights[head] * F(sizes)[0];
    tile.terms[h] = ByteDot::term(sums);
  }
}

struct ByteStrip {
  I quads[kMostIndexDims / 4][kKeyVectors];
  F units[kKeyVectors];

  MOERAY_INLINE ByteStrip(const Keys& page, int first, int dims) {
    using Sizes = int16_t __attribute__((vector_size(sizeof(I))));
    for (int v = 0; v < kKeyVectors; ++v) {
      U pairs[kMostIndexDims / 2];
      Sizes largest = {};
      turn_keys(page, first + v * kLanes, dims, [&](int i, U both) {
        pairs[i] = both;
        largest = larger(largest, Sizes(both & 0x7fff7fff));
      });
      const I sizes = larger(I(U(largest) << 16), I(U(largest) & 0xffff0000));
      const F factor = byte_factors(sizes);
      const auto byte = [&](U bits) { return U(fma(F(bits), factor, splat(kRounder + 128))); };
      // The rounder's own bits lie above the lowest byte, and the shifts leave two of them.
      constexpr uint32_t rounders = __builtin_bit_cast(uint32_t, kRounder) * 0x101;
      for (int i = 0; i < dims / 4; ++i) {
        const U low = pairs[2 * i], high = pairs[2 * i + 1];
        quads[i][v] = I(byte(low << 16) + (byte(low & 0xffff0000) << 8) + (byte(high << 16) << 16) +
                        (byte(high & 0xffff0000) << 24) - rounders);
      }
      units[v] = F(sizes);
    }
  }

  // Not inlined, or gcc spills the sums.
  [[gnu::noinline]] void add_heads(const HeadTile& tile, int dims, F* totals) const {
    I sums[kTileHeads][kKeyVectors];
#ifdef MOERAY_AMX
    chunk_product(tile.chunks(), quads, dims, sums);
    for_each_sum<kKeyVectors, kTileHeads>([&](int v, int h) { sums[h][v] += tile.terms[h]; });
#else
    for_each_sum<kKeyVectors, kTileHeads>(
        [&](int v, int h) { sums[h][v] = ByteDot::begin(tile.terms[h]); });
    unsigned dim = 0;
    do {
      const int8_t* query = &tile.chunks()[dim / 64][0][dim % 64];
#pragma GCC unroll 2
      for (int i = 0; i < 8; ++i) {
        const I* keys = quads[dim / 4 + i];
        const ByteDot::Weights both[] = {ByteDot::weights(keys[0]), ByteDot::weights(keys[1])};
        for_each_sum<kKeyVectors, kTileHeads>([&](int v, int h) {
          const I quad = splat(load<int32_t>(query + 64 * h + 4 * i));
          sums[h][v] = ByteDot::add(sums[h][v], both[v], quad);
        });
      }
    } while ((dim += 32) < unsigned(dims));
#endif
    F added[kKeyVectors] = {};
    for_each_sum<kKeyVectors, kTileHeads>([&](int v, int h) {
      added[v] = fma(to_float(larger(sums[h][v], I{})), splat(tile.weights[h]), added[v]);
    });
    for (int v = 0; v < kKeyVectors; ++v) totals[v] += added[v];
  }
};

inline void score_roughly(const RoundedQueries& q, const Keys& page, int32_t* ranks,
                          ptrdiff_t stride) {
  const int tiles = (q.heads + kTileHeads - 1) / kTileHeads;
  PageLookahead ahead(page.upcoming, kPageTokens / kStripKeys * q.tokens * tiles);
#ifdef MOERAY_AMX
  configure_tiles();
#endif
  for (int first = 0; first < page.count; first += kStripKeys) {
    const ByteStrip strip(page, first, q.dims);
    const std::byte* tile = q.data;
    for (int t = 0; t < q.tokens; ++t) {
      F totals[kKeyVectors] = {};
      for (int i = 0; i < tiles; ++i, tile += HeadTile::bytes(1, q.dims)) {
        ahead.pull(1);
        strip.add_heads(*reinterpret_cast<const HeadTile*>(tile), q.dims, totals);
      }
      for (int v = 0; v < kKeyVectors; ++v)
        store(ranks + t * stride + first + v * kLanes, ranks_of(totals[v] * strip.units[v]));
    }
  }
}

constexpr Scoring kScoring = {HeadTile::bytes, round_query, score_roughly, score_exactly};

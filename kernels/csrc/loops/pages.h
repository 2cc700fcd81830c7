// What every form of attention shares.
#pragma once

constexpr float kNoScore = -1e30f;  // finite, for a row that sees no key

struct Pairs {
  F first, second;
};

// From 2 * kLanes bfloat16 values.
MOERAY_INLINE Pairs load_pairs(const uint16_t* at) {
  const U both = load<U>(at);
  return {F(both << 16), F(both & 0xffff0000)};
}

// One head's part of each row is too short for the hardware to see a stream in it.
MOERAY_INLINE void prefetch_heads(const Queries& q, const Keys& page) {
  for (ptrdiff_t row = 0; row < page.count * page.stride; row += page.stride) {
    for (int i = 0; i < q.key_dims; i += 32) __builtin_prefetch(page.keys + row + i, 0, 2);
    for (int i = 0; i < q.value_dims; i += 32) __builtin_prefetch(page.values + row + i, 0, 2);
  }
}

// Prefetches a part of some of the upcoming page's rows, a few lines at a time.
class RowsAhead {
 public:
  MOERAY_INLINE RowsAhead(const Keys& page, int first, int rows, int dims)
      : row_(page.upcoming ? page.upcoming + first * page.stride : nullptr),
        stride_(page.stride),
        rows_(page.upcoming ? rows : 0),
        dims_(dims) {}

  MOERAY_INLINE void pull(int lines) {
    for (; lines > 0 && rows_ > 0; --lines) {
      __builtin_prefetch(row_ + dim_, 0, 2);
      if ((dim_ += 32) < dims_) continue;
      dim_ = 0;
      if (--rows_) row_ += stride_;
    }
  }

 private:
  const uint16_t* row_;
  ptrdiff_t stride_;
  int rows_, dims_, dim_ = 0;
};

inline void widen_groups(const ByteGroup* groups, int count, const ByteGroup* upcoming,
                         uint16_t* out) {
  for (int g = 0; g < count; ++g) {
    __builtin_prefetch(upcoming + g, 0, 2);
    const F scale = F(splat(int32_t{groups[g].scale} << 16));
    MOERAY_UNROLL
    for (int i = 0; i < ByteGroup::kValues; i += kLanes, out += kLanes) {
      const F values = to_float(widen<int8_t>(groups[g].values + i)) * scale;
      store(out, __builtin_convertvector((U(values) + 0x8000) >> 16, Halves));
    }
  }
}

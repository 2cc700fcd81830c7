// What every form of attention shares.
#pragma once

constexpr float kNoScore = -1e30f;  // finite, for a row that sees no key
constexpr int kSoftKeys = 4;        // vectors of scores that become weights together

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

// Spreads the prefetches of an upcoming page evenly over the work on the present one.
struct PageLookahead {
  static constexpr int kLine = 1 << 20;  // of credit

  uintptr_t at, end;  // of the present run
  int bytes, stride;
  int64_t rate, credit = 0;

  // `work` is what all pulls add up to, in any unit.
  MOERAY_INLINE PageLookahead(const Upcoming& next, int64_t work)
      : at(uintptr_t(next.start)), end(at + next.bytes), bytes(next.bytes), stride(next.stride) {
    const int lines = bytes / 64 + ((at | bytes | stride) % 64 ? 2 : 0);
    rate = int64_t{kLine} * next.runs * lines / work;
  }

  MOERAY_INLINE void pull(int work) {
    for (credit += work * rate; credit >= kLine; credit -= kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
      at = (at | 63) + 1;
      if (at >= end) end += stride, at = end - bytes;
    }
  }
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

inline void widen_row(const uint16_t* row, int dims, float* out) {
  for (int i = 0; i < dims; i += kLanes) store(out + i, U(widen<uint16_t>(row + i)) << 16);
}

inline void narrow_rows(const PanelRow* rows, int tokens, uint16_t* out, ptrdiff_t stride) {
  for (int t = 0; t < tokens; ++t, out += stride) {
    MOERAY_UNROLL
    for (int i = 0; i < kPanelRows; i += kLanes) {
      const F values = load<F>(rows[t] + i);
      const U bits = U(values), even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      store(out + i, __builtin_convertvector(values == values ? even : 0x7fc0, Halves));
    }
  }
}

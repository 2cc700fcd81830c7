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

// An upcoming row's keys, or the values that lie `at` bytes after them.
MOERAY_INLINE void prefetch_row(const Upcoming& next, int row, int at = 0) {
  if (!next.keys) return;
  const uintptr_t start = uintptr_t(next.keys + row * next.stride + at);
  for (uintptr_t line = start / 64 * 64; line < start + next.key_bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
}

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

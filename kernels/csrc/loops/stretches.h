// Products walk a panel in stretches of 256 columns, and serve every token before they move on.
#pragma once

constexpr int kStretch = 256;
constexpr int kStrips = kPanelRows / kLanes;  // vectors across a panel
constexpr unsigned kPrefetchBytes = 4096;     // half as far ahead reads 12% slower on Zen 3

// An e4m3's bits, moved to their places in a float16, give its value divided by this.
constexpr float kFp8Factor = 256;

MOERAY_INLINE size_t stretches(int columns) { return (columns + kStretch - 1) / kStretch; }

// Calls body.operator()<count>(), for a count from 1 to Most.
template <int Most, class Body>
MOERAY_INLINE void with_constant(int count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

template <int Tokens, int Strips, class Body>
MOERAY_INLINE void for_each_sum(Body body) {
  MOERAY_UNROLL
  for (int s = 0; s < Strips; ++s) {
    MOERAY_UNROLL
    for (int t = 0; t < Tokens; ++t) body(t, s);
  }
}

// Spreads the prefetches of upcoming bytes evenly over the work on present ones. A burst would
// stall the core until memory had answered it.
struct Lookahead {
  uintptr_t at = 0;
  unsigned lines, step;

  // `pulls` calls cover `bytes`.
  MOERAY_INLINE Lookahead(unsigned bytes, unsigned pulls)
      : lines((bytes - 1) / (64 * pulls) + 1), step((bytes - 1) / (lines * pulls) + 1) {}

  MOERAY_INLINE void aim(const void* from, size_t distance) { at = uintptr_t(from) + distance; }

  MOERAY_INLINE void pull() {
    unsigned left = lines;
    do {
      __builtin_prefetch(reinterpret_cast<void*>(at + prefetch_stagger[at / 64 % 64]));
      at += step;
    } while (--left);
  }
};

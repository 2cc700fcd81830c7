// The least work that loads memory, or the multipliers, in full.
#pragma once

inline int32_t read_memory(const uint8_t* data, size_t bytes) {
  I seen = {};
  Lookahead ahead(64, 1);
  ahead.aim(data, kPrefetchBytes);
  for (size_t at = 0; at + 64 <= bytes; at += 64) {
    ahead.pull();
    for (size_t i = 0; i < 64; i += sizeof(I)) seen |= load<I>(data + at + i);
  }
  return lane_max(seen);
}

inline double multiply_registers(int rounds) {
  using D = Dot<Layout{.low_bits = 4}.arithmetic()>;
  constexpr int tokens = 6;
  I stored[2] = {}, sums[tokens][2] = {}, all = {};
  int32_t values[tokens] = {};
  asm volatile("" : : "r"(stored) : "memory");
  const I first = stored[0], second = stored[1];  // loading them each round would set the pace
  for (int round = 0; round < rounds; ++round) {
    asm volatile("" : : "r"(values) : "memory");
    MOERAY_UNROLL
    for (int t = 0; t < tokens; ++t) {
      const I four = splat(values[t]);
      sums[t][0] = D::add(sums[t][0], first, four);
      sums[t][1] = D::add(sums[t][1], second, four);
    }
  }
  for_each_sum<tokens, 2>([&](int t, int s) { all |= sums[t][s]; });
  return lane_max(all) + 16. * kLanes * tokens * rounds;
}

// The least work that loads memory, or the multipliers, in full.
#pragma once

inline int32_t read_memory(const uint8_t* data, size_t bytes) {
  I seen = {};
  for (size_t at = 0; at + 64 <= bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(data) + at + kPrefetchBytes));
    for (size_t i = 0; i < 64; i += sizeof(I)) seen |= load<I>(data + at + i);
  }
  return lane_max(seen);
}

inline double multiply_registers(int rounds) {
  using D = Dot<15, 0>;
  constexpr int chains = 10;
  I unknown[chains + 1] = {};
  I sums[chains] = {};
  for (int round = 0; round < rounds; ++round) {
    asm volatile("" : : "r"(unknown) : "memory");
    MOERAY_UNROLL
    for (int i = 0; i < chains; ++i) sums[i] = D::add(sums[i], unknown[chains], unknown[i]);
  }
  I all = {};
  for (I sum : sums) all |= sum;
  return lane_max(all) + 8. * kLanes * chains * rounds;
}

// Activations as 8-bit integers, scaled by the same blocks as the weights that they will meet.
#pragma once

// A group of tokens is [stretches][tokens] of these.
struct alignas(I) Quantized {
  int8_t values[kStretch];  // within +-127
  // By weight group: the Dot's term, or for weights with minimums, -scale * sum as a float.
  int32_t terms[16];
  float scales[8];
};

constexpr float kRounder = 0x1.8p23f;  // adding it leaves a rounded integer in the low bits

template <Layout L>
MOERAY_INLINE void quantize_block(const float* x, int index, Quantized& out) {
  // As integers, sizes order as they do as floats, and a NaN wins, so it reaches the result.
  I largest = {};
  for (int i = 0; i < L.block; i += kLanes) largest = larger(largest, load<I>(x + i) & INT32_MAX);
  const float size = __builtin_bit_cast(float, lane_max(largest)), scale = size / 127;
  const bool usable = size > 1e-30f && size <= __FLT_MAX__;
  const F inverse = splat(usable ? 127 / size : 0.f);
  out.scales[index] = scale;
  for (int first = 0; first < L.block; first += 32) {
    const int column = index * L.block + first;
    I values[32 / kLanes], sums = {};
    MOERAY_UNROLL
    for (int i = 0; i < 32 / kLanes; ++i) {
      const F rounded = fma(load<F>(x + first + i * kLanes), inverse, splat(kRounder));
      values[i] = usable ? I(rounded) - I(splat(kRounder)) : I{};
      sums += values[i];
      if ((i + 1) * kLanes % L.group) continue;
      out.terms[(column + i * kLanes) / L.group] =
          L.has_min ? __builtin_bit_cast(int32_t, -scale* lane_sum(sums)) : Dot<L>::term(sums);
      sums = I{};
    }
    narrow(values, out.values + column);
  }
}

template <Layout L>
void quantize(const float* x, int columns, int token, int tokens, std::byte* group) {
  auto* out = reinterpret_cast<Quantized*>(group) + token;
  for (unsigned first = 0; first < unsigned(columns); first += L.block) {
    quantize_block<L>(x + first, first % kStretch / L.block, out[first / kStretch * tokens]);
  }
}

inline size_t quantized_bytes(int columns, int tokens) {
  return (stretches(columns) * tokens * sizeof(Quantized) + 63) / 64 * 64;
}

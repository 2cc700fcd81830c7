// Activations as 8-bit integers, scaled by the same blocks as the weights that they will meet.
#pragma once

// Columns that are summed before they are scaled, and that share a term.
template <Arithmetic A>
constexpr int kRun = A.group < Dot<A>::kRun ? A.group : Dot<A>::kRun;
template <Arithmetic A>
constexpr int kTermColumns = A.has_min || kRun<A> < kLanes ? A.group : kRun<A>;

// A group of tokens is [stretches][tokens] of these.
template <Arithmetic A>
struct alignas(sizeof(I)) Quantized {
  int8_t values[kStretch];  // within +-127
  // The Dot's term, or for weights with minimums, -scale * sum as a float.
  int32_t terms[kStretch / kTermColumns<A>];
  float scales[kStretch / A.token_block()];
};

constexpr float kRounder = 0x1.8p23f;  // adding it leaves a rounded integer in the low bits

template <Arithmetic A>
MOERAY_INLINE void quantize_block(const float* x, int index, Quantized<A>& out) {
  // As integers, sizes order as they do as floats, and a NaN wins, so it reaches the result.
  I largest = {};
  for (int i = 0; i < A.token_block(); i += kLanes)
    largest = larger(largest, load<I>(x + i) & INT32_MAX);
  const float size = __builtin_bit_cast(float, lane_max(largest)), scale = size / 127;
  const bool usable = size > 1e-30f && size <= __FLT_MAX__;
  const F inverse = splat(usable ? 127 / size : 0.f);
  out.scales[index] = scale;
  for (int first = 0; first < A.token_block(); first += 32) {
    const int column = index * A.token_block() + first;
    I values[32 / kLanes], sums = {};
    MOERAY_UNROLL
    for (int i = 0; i < 32 / kLanes; ++i) {
      const F rounded = fma(load<F>(x + first + i * kLanes), inverse, splat(kRounder));
      values[i] = usable ? I(rounded) - I(splat(kRounder)) : I{};
      sums += values[i];
      if ((i + 1) * kLanes % kTermColumns<A>) continue;
      out.terms[(column + i * kLanes) / kTermColumns<A>] =
          A.has_min ? __builtin_bit_cast(int32_t, -scale* lane_sum(sums)) : Dot<A>::term(sums);
      sums = I{};
    }
    narrow(values, out.values + column);
  }
}

template <Arithmetic A>
void quantize(const float* x, int columns, int token, int tokens, std::byte* group) {
  auto* out = reinterpret_cast<Quantized<A>*>(group) + token;
  for (unsigned first = 0; first < unsigned(columns); first += A.token_block()) {
    quantize_block<A>(x + first, first % kStretch / A.token_block(),
                      out[first / kStretch * tokens]);
  }
}

template <Arithmetic A>
bool copy_quantized(const std::byte* alone, int columns, int token, int tokens, std::byte* group) {
  const auto* from = reinterpret_cast<const I*>(alone);
  auto* to = reinterpret_cast<Quantized<A>*>(group) + token;
  for (size_t stretch = 0; stretch < stretches(columns); ++stretch, to += tokens) {
    MOERAY_UNROLL
    for (size_t i = 0; i < sizeof *to / sizeof(I); ++i) reinterpret_cast<I*>(to)[i] = *from++;
  }
  return true;
}

template <Arithmetic A>
size_t quantized_bytes(int columns, int tokens) {
  return (stretches(columns) * tokens * sizeof(Quantized<A>) + 63) / 64 * 64;
}

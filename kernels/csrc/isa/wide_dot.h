// The `Dot` of an ISA whose `dot4` adds four byte products to a 32-bit lane.
//
// A Dot multiplies a run of columns. The sum starts from the activations' `term`, which takes the
// weights' zero out again.
#pragma once

// Byte i of a lane is the sum of the bytes of that lane of words[i], which are under 64.
MOERAY_INLINE U byte_sums(const U (&words)[4]) {
  I sums = {};
  MOERAY_UNROLL
  for (int i = 3; i >= 0; --i) sums = dot4(I(U(sums) << 8), I(words[i]), splat(0x01010101));
  return U(sums);
}

template <int Zero>
struct WideDot {
  static constexpr int kRun = 32;
  using Weights = I;
  using Scale = F;
  using Total = F;

  // From a group's activations, summed lane by lane.
  MOERAY_INLINE static int32_t term(I sums) { return -Zero * lane_sum(sums); }
  MOERAY_INLINE static I begin(const int32_t& term) { return Zero ? splat(term) : I{}; }
  MOERAY_INLINE static Weights weights(I values) { return values; }
  MOERAY_INLINE static I add(I sum, Weights w, I x) { return dot4(sum, w, x); }
  MOERAY_INLINE static F widen(I sum) { return to_float(sum); }

  MOERAY_INLINE static Scale scale(I sub) { return to_float(sub); }
  MOERAY_INLINE static Total add_scaled(Total total, I sum, Scale scale) {
    return fma(to_float(sum), scale, total);
  }
  MOERAY_INLINE static F finish(Total total) { return total; }
};

#pragma once

constexpr float kLog2E = 1.44269504089f;

// 2^x within 2e-7 of itself, exactly 1 at 0, and 0 where products with it could be subnormal.
// For x up to 126. Side by side, several vectors hide each other's latency.
template <int Count>
MOERAY_INLINE void powers_of_two(F (&x)[Count]) {
  F whole[Count], fraction[Count], power[Count];
  MOERAY_UNROLL
  for (int i = 0; i < Count; ++i) {
    whole[i] = x[i] + kRounder;
    fraction[i] = x[i] - (whole[i] - kRounder);
    power[i] = splat(1.5353362e-4f);
  }
  MOERAY_UNROLL
  for (float term : {1.3398874e-3f, 9.6184374e-3f, 5.5503325e-2f, 0.24022648f, 0.69314720f, 1.f}) {
    MOERAY_UNROLL
    for (int i = 0; i < Count; ++i) power[i] = fma(power[i], fraction[i], splat(term));
  }
  MOERAY_UNROLL
  for (int i = 0; i < Count; ++i)
    x[i] = x[i] < -80.f ? F{} : power[i] * F((U(whole[i]) + 127) << 23);
}

MOERAY_INLINE F power_of_two(F x) {
  F bounded[] = {smaller(splat(126.f), x)};
  powers_of_two(bounded);
  return bounded[0];
}

inline void gate_rows(const PanelRow* gate, const PanelRow* up, int tokens, Activation activation,
                      float* out, ptrdiff_t stride) {
  const F limit = splat(activation.limit), slope = splat(activation.gain * -kLog2E);
  for (int t = 0; t < tokens; ++t, out += stride) {
    MOERAY_UNROLL
    for (int i = 0; i < kPanelRows; i += kLanes) {
      // In this order of arguments, a NaN passes the limits.
      const F g = smaller(limit, load<F>(gate[t] + i));
      const F u = larger(-limit, smaller(limit, load<F>(up[t] + i))) + activation.shift;
      store(out + i, g * u / (1.f + power_of_two(g * slope)));
    }
  }
}

inline void accumulate_rows(const PanelRow* rows, const float* weights, int tokens,
                            float* const* out) {
  for (int t = 0; t < tokens; ++t) {
    float* row = out[t];
    const F weight = splat(weights[t]);
    MOERAY_UNROLL
    for (int i = 0; i < kPanelRows; i += kLanes) {
      store(row + i, fma(load<F>(rows[t] + i), weight, load<F>(row + i)));
    }
  }
}

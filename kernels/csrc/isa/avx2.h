#pragma once

#include "isa/ymm.h"

#define MOERAY_WIDENS_BYTES

// An entry for each lane, whose index is the first `T` of four bytes. That beats a gather on AMD's
// cores, and Intel's without VNNI have had their gathers slowed by microcode.
#define MOERAY_LOADS_ENTRIES

template <class T>
MOERAY_INLINE U load_each(const uint32_t* table, const T* indices) {
  const auto at = [&](int lane) { return _mm256_set1_epi32(table[indices[lane * 4 / sizeof(T)]]); };
  const auto two = [&](int lane) { return _mm256_blend_epi32(at(lane), at(lane + 1), 0xaa); };
  const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xcc); };
  return U(_mm256_blend_epi32(four(0), four(4), 0xf0));
}

MOERAY_INLINE I dot2(I sum, I pairs, I others) {
  return pinned(_mm256_add_epi32(__m256i(sum), _mm256_madd_epi16(__m256i(pairs), __m256i(others))));
}

// Byte i of a lane is the sum of the bytes of that lane of words[i], which are under 64.
MOERAY_INLINE U byte_sums(const U (&words)[4]) {
  const auto halves = [&](int i) {
    return U(_mm256_maddubs_epi16(__m256i(words[i]), _mm256_set1_epi8(1)));
  };
  const U first = halves(0) | halves(1) << 8, second = halves(2) | halves(3) << 8;
  const auto crossed = __m256i(first >> 16 | second << 16);
  return U(_mm256_blend_epi16(__m256i(first), __m256i(second), 0xaa)) + U(crossed);
}

// A sub-scale in both halves of its lane.
MOERAY_INLINE I twice(I sub) {
  const U low_half_twice = U{0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
  return I(_mm256_shuffle_epi8(__m256i(sub), __m256i(low_half_twice)));
}

// For weights of 8 bits, whose products with a raised zero would saturate: moves their sign to the
// activations instead.
struct SignDot {
  static constexpr int kRun = 32;
  struct Weights {
    __m256i sign, size;
  };
  using Total = I;

  MOERAY_INLINE static int32_t term(I) { return 0; }
  MOERAY_INLINE static I begin(const int32_t&) { return I{}; }
  MOERAY_INLINE static Weights weights(I values) {
    const auto centred = __m256i(Bytes(values) - 128);
    return {centred, _mm256_abs_epi8(centred)};
  }
  MOERAY_INLINE static I add(I sum, const Weights& w, I x) {
    const __m256i pairs = _mm256_maddubs_epi16(w.size, _mm256_sign_epi8(__m256i(x), w.sign));
    return dot2(sum, I(pairs), splat(0x00010001));
  }
  MOERAY_INLINE static F widen(I sum) { return to_float(sum); }
};

// The step that widens each quad's pairs can apply a sub-scale for free. No format with sub-scales
// has the value -128, so here the activations give up their sign, once for all strips.
struct ScaledSignDot : SignDot {
  static constexpr int kRun = 4;
  using Weights = I;
  using Scale = I;

  MOERAY_INLINE static Weights weights(I values) { return I(Bytes(values) - 128); }
  MOERAY_INLINE static I add(I, Weights w, I x) {
    const __m256i turned = _mm256_sign_epi8(__m256i(w), __m256i(x));
    return I(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(x)), turned));
  }
  MOERAY_INLINE static Scale scale(I sub) { return twice(sub); }
  MOERAY_INLINE static Total add_scaled(Total total, I sum, Scale scale) {
    return dot2(total, sum, scale);
  }
  MOERAY_INLINE static F finish(Total total) { return to_float(total); }
};

// Sums a run in two 16-bit halves of each lane. They may wrap on the way, since the term that
// they start from brings the result back into range.
template <int Magnitude, int Zero>
struct ShortDot {
  static constexpr int kRun = Magnitude <= 16 ? 32 : Magnitude <= 32 ? 16 : 8;
  static_assert(kRun / 2 * Magnitude * 127 <= INT16_MAX);
  using Weights = I;
  using Scale = I;
  using Total = I;

  MOERAY_INLINE static int32_t term(I sums) {
    const int32_t both = -Zero * lane_sum(I(U(sums) << U{0, 0, 16, 16, 0, 0, 16, 16}));
    return both + (both & 0x8000) * 2;  // undoes the low half's borrow
  }
  MOERAY_INLINE static I begin(const int32_t& term) { return Zero ? splat(term) : I{}; }
  MOERAY_INLINE static Weights weights(I values) { return values; }
  MOERAY_INLINE static I multiply(Weights w, I x) {
    return pinned(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
  }
  MOERAY_INLINE static I add(I sum, I products) {
    return pinned(_mm256_add_epi16(__m256i(sum), __m256i(products)));
  }
  MOERAY_INLINE static I add(I sum, Weights w, I x) { return add(sum, multiply(w, x)); }
  MOERAY_INLINE static F widen(I sum) {
    return to_float(I(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))));
  }

  MOERAY_INLINE static Scale scale(I sub) { return twice(sub); }
  MOERAY_INLINE static Total add_scaled(Total total, I sum, Scale scale) {
    return dot2(total, sum, scale);
  }
  MOERAY_INLINE static F finish(Total total) { return to_float(total); }
};

template <Arithmetic A>
using Dot = std::conditional_t<A.zero != 128, ShortDot<A.magnitude, A.zero>,
                               std::conditional_t<A.has_subs(), ScaledSignDot, SignDot>>;

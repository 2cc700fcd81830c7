#pragma once

#include "isa/ymm.h"

MOERAY_INLINE I dot2(I sum, I pairs, I others) {
  return pinned(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(pairs), __m256i(others)));
}

MOERAY_INLINE I dot4(I sum, I w, I x) {
  return pinned(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
}

#include "isa/paired_dot.h"

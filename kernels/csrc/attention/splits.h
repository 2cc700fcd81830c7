// Attention over a sequence whose pages were split between tasks.
#pragma once

#include <algorithm>
#include <cmath>

namespace moeray {

// One query row's results from each of `count` splits, which lie `rows` rows apart.
struct Splits {
  int count;
  size_t rows;
  const float* partials;
  const float* log_sums;

  // `sink` is a log2 too.
  void merge(int dims, float* out, float sink = -INFINITY) const {
    float largest = -INFINITY, total = 0;
    for (int s = 0; s < count; ++s) largest = std::max(largest, log_sums[s * rows]);
    const auto weight = [&](int s) { return std::exp2(log_sums[s * rows] - largest); };
    for (int s = 0; s < count; ++s) total += weight(s);
    total += std::exp2(sink - largest);
    std::fill_n(out, dims, 0.f);
    for (int s = 0; s < count; ++s) {
      const float share = weight(s) / total, *part = partials + s * rows * dims;
      for (int i = 0; i < dims; ++i) out[i] += share * part[i];
    }
  }
};

}  // namespace moeray

// Borrowed memory, as the operations take it. Strides count elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

#include "core/layouts.h"

namespace moeray {

inline void require(bool holds, const char* expectation) {
  if (!holds) throw std::invalid_argument(expectation);
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class T>
struct Rows {
  T* data;
  int count;
  int dims;
  ptrdiff_t stride;

  T* operator[](ptrdiff_t row) const { return data + row * stride; }
};

struct Heads {
  float* data;
  int tokens;
  int heads;
  int dims;
  ptrdiff_t token_stride;
  ptrdiff_t head_stride;

  float* at(ptrdiff_t token, ptrdiff_t head) const {
    return data + token * token_stride + head * head_stride;
  }
  Heads slice(int first, int count) const {
    return {at(first, 0), count, heads, dims, token_stride, head_stride};
  }
  static Heads dense(float* data, int tokens, int heads, int dims) {
    return {data, tokens, heads, dims, ptrdiff_t{heads} * dims, dims};
  }
};

struct Matrix {
  const uint8_t* data;
  int format;
  int rows;
  int columns;

  const Layout& layout() const { return kFormats[format].layout; }
  int panels() const { return ceil_div(rows, kPanelRows); }
  const uint8_t* panel(size_t index) const { return data + index * layout().panel_bytes(columns); }
};

}  // namespace moeray

// NumPy arrays, checked and turned into views. Nothing is converted or copied on the way.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <climits>
#include <span>

#include "attention/latent.h"
#include "core/views.h"
#include "recurrent/slots.h"

namespace moeray {

namespace nb = nanobind;

// A view that keeps its array alive.
template <class View>
struct Held {
  View view;
  nb::object array;
};

// `T` is const for what is only read.
template <class T, int Axes>
auto checked(nb::handle array) {
  nb::ndarray<T, nb::ndim<Axes>, nb::device::cpu> a;
  require(nb::try_cast(array, a, false),
          "an array has the wrong type or number of axes, or is read-only");
  for (int axis = 0; axis < Axes; ++axis) require(a.shape(axis) <= INT_MAX, "an axis is too long");
  require(a.size() == 0 || a.shape(Axes - 1) == 1 || a.stride(Axes - 1) == 1,
          "an array's last axis must be contiguous");
  return a;
}

template <class T>
Held<std::span<const T>> list_of(nb::object array) {
  const auto a = checked<const T, 1>(array);
  return {{a.data(), a.size()}, array};
}

template <class T = float>
Held<Rows<std::remove_const_t<T>>> rows_of(nb::object array) {
  const auto a = checked<T, 2>(array);
  auto* data = const_cast<std::remove_const_t<T>*>(a.data());
  return {{data, int(a.shape(0)), int(a.shape(1)), a.stride(0)}, array};
}

inline Held<Heads> heads_of(nb::object array) {
  const auto a = checked<float, 3>(array);
  return {{a.data(), int(a.shape(0)), int(a.shape(1)), int(a.shape(2)), a.stride(0), a.stride(1)},
          array};
}

template <class T>
auto pages_of(nb::handle array) {
  const auto a = checked<T, 3>(array);
  require(a.shape(1) > 0 && kPageTokens % a.shape(1) == 0 &&
              (a.shape(1) == 1 || size_t(a.stride(1)) == a.shape(2)) &&
              (a.shape(0) == 1 || size_t(a.stride(0)) == a.shape(1) * a.shape(2)),
          "a cache must be contiguous pages of 64 tokens");
  return a;
}

// From bfloat16 bits, or from bytes.
inline Held<Cache> cache_of(nb::object array) {
  if (!nb::isinstance<nb::ndarray<uint8_t>>(array)) {
    const auto a = pages_of<uint16_t>(array);
    return {{a.data(), int(a.shape(0)), int(a.shape(2)), nullptr, int(a.shape(1))}, array};
  }
  const auto a = pages_of<uint8_t>(array);
  require(a.shape(2) % sizeof(ByteGroup) == 0, "a row of an 8-bit cache must be whole groups");
  const int dims = a.shape(2) / sizeof(ByteGroup) * ByteGroup::kValues;
  return {{nullptr, int(a.shape(0)), dims, reinterpret_cast<ByteGroup*>(a.data()), int(a.shape(1))},
          array};
}

// From a kernels.ops.Batch.
inline Held<Batch> batch_of(nb::object batch) {
  return {
      {list_of<int32_t>(batch.attr("positions")).view, list_of<int32_t>(batch.attr("owners")).view,
       rows_of<const int32_t>(batch.attr("page_table")).view},
      batch};
}

inline Held<SlotBatch> slot_batch_of(nb::object batch) {
  const auto part = [&](const char* name) { return list_of<int32_t>(batch.attr(name)).view; };
  return {{part("positions"), part("slots"), part("snapshots")}, batch};
}

inline Held<Slots> slots_of(nb::object array) {
  const auto a = checked<float, 3>(array);
  require(a.shape(1) == 1 || size_t(a.stride(1)) == a.shape(2), "a slot must be contiguous");
  return {{a.data(), int(a.shape(0)), int(a.shape(1)), int(a.shape(2)), a.stride(0)}, array};
}

// An empty view for None.
template <class View>
Held<View> unless_none(nb::object value, Held<View> (*view_of)(nb::object)) {
  return value.is_none() ? Held<View>{} : view_of(value);
}

// From a kernels.activation.Activation.
inline Activation activation_of(nb::handle activation) {
  const auto number = [&](const char* name) { return nb::cast<float>(activation.attr(name)); };
  return {number("limit"), number("gain"), number("shift")};
}

int format_of(nb::handle name);

// From a kernels.matrix.Matrix.
Held<Matrix> matrix_of(nb::object matrix);

// From a kernels.ops.LatentMatrices.
inline Held<LatentMatrices> up_projections_of(nb::object up) {
  const auto part = [&](const char* name) { return matrix_of(up.attr(name)).view; };
  return {{part("absorb"), part("value"), part("expand")}, up};
}

}  // namespace moeray

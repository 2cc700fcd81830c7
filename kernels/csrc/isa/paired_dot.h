// The `Dot` of an ISA with `dot4` and `dot2`. A group's sum that fits 16 bits is scaled and added
// in one instruction.
#pragma once

#include "isa/wide_dot.h"

template <int Zero>
struct PairedDot : WideDot<Zero> {
  using Scale = I;
  using Total = I;

  MOERAY_INLINE static Scale scale(I sub) { return sub & 0xffff; }
  MOERAY_INLINE static Total add_scaled(Total total, I sum, Scale scale) {
    return dot2(total, sum, scale);
  }
  MOERAY_INLINE static F finish(Total total) { return to_float(total); }
};

template <Arithmetic A>
using Dot = std::conditional_t<A.magnitude * A.group * 127 <= INT16_MAX, PairedDot<A.zero>,
                               WideDot<A.zero>>;

// Compiled once for each vector instruction set, with MOERAY_ISA as its name.
//
// Everything here has internal linkage and uses no standard container, so the linker cannot hand
// one instruction set's copy of a function to another's caller.
#include <initializer_list>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "core/kernels.h"

namespace moeray::MOERAY_ISA {
namespace {

// clang-format off
#include MOERAY_ISA_HEADER
#include "loops/stretches.h"
#include "loops/activations.h"
#include "loops/values.h"
#include "loops/decode.h"
#ifdef MOERAY_WIDENS_BYTES
#include "loops/widened.h"
#endif
#include "loops/integers.h"
#include "loops/floats.h"
#include "loops/elementwise.h"
#include "loops/pages.h"
#include "loops/row_attention.h"
#include "loops/scoring.h"
#include "loops/recurrent.h"
#ifdef __AVX2__
#include "loops/bands.h"
#include "loops/shorts.h"
#include "loops/short_attention.h"
#include "loops/short_expansion.h"
#endif
#include "loops/ceilings.h"
// clang-format on

template <int Format>
constexpr Product product() {
  constexpr Layout L = kFormats[Format].layout;
  if constexpr (L.kind == Kind::kInteger) {
    constexpr Arithmetic A = L.arithmetic();
    return {quantized_bytes<A>, quantize<A>, multiply_integers<Format>, copy_quantized<A>};
  } else {
    return {float_bytes, copy_floats, multiply_floats<L>};
  }
}

template <int... Format>
constexpr Kernels table(std::integer_sequence<int, Format...>) {
  return {
      .products = {product<Format>()...},
#ifdef __AVX2__
      .expansion = kShortExpansion,
      .attention = kShortAttention,
#else
      .expansion = product<kBF16Format>(),
      .attention = kRowAttention,
#endif
      .narrow_attention = kRowAttention,
      .scoring = kScoring,
      .recurrent = kRecurrent,
      .widen_groups = widen_groups,
      .widen_row = widen_row,
      .narrow_rows = narrow_rows,
      .gate = gate_rows,
      .accumulate = accumulate_rows,
      .read_memory = read_memory,
      .multiply_registers = multiply_registers,
  };
}

}  // namespace

extern constinit const Kernels kernels = table(std::make_integer_sequence<int, kFormatCount>{});

}  // namespace moeray::MOERAY_ISA

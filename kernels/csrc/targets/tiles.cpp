// Compiled once for each instruction set that multiplies bfloat16. Groups of few tokens go to the
// kernels of MOERAY_VECTORS. The linkage rules of vectors.cpp hold here too.
#include <immintrin.h>

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "core/kernels.h"

namespace moeray::MOERAY_VECTORS {
extern const Kernels kernels;
}

namespace moeray::MOERAY_ISA {
namespace {

// clang-format off
#include MOERAY_ISA_HEADER
#include "loops/stretches.h"
#include "loops/activations.h"
#include "loops/values.h"
#include "loops/decode.h"
#include "loops/floats.h"
#include "loops/elementwise.h"
#include "loops/pages.h"
#include "loops/row_attention.h"
#include "loops/scoring.h"
#include "loops/recurrent.h"
#include "loops/bands.h"
#include "loops/ceilings.h"
#include "loops/pairs.h"
#ifdef MOERAY_AMX
#include "loops/pair_attention.h"
#include "loops/byte_tiles.h"
#else
#include "loops/shorts.h"
#include "loops/short_attention.h"
#include "loops/short_expansion.h"
#endif
// clang-format on

template <int Format>
constexpr Product tile_product() {
  constexpr Layout L = kFormats[Format].layout;
  constexpr bool remainders = keeps_remainders(L);
#ifdef MOERAY_AMX
  if constexpr (fits_byte_tiles(L)) {
    using Tokens = ByteTokens<L.arithmetic()>;
    return {Tokens::bytes, Tokens::prepare, multiply_bytes<Format>, Tokens::copy};
  } else
#endif
    return {rounded_bytes<remainders>, round_tokens<remainders>, multiply_pairs<Format>};
}

template <int Format>
Product product_for(int tokens) {
  constexpr int fewest = tile_tokens(kFormats[Format].layout);
  static_assert(fewest > kRewindTokens, "a drafted token must round as it would alone");
  if constexpr (fewest <= kGroupTokens) {
    if (tokens >= fewest) return tile_product<Format>();
  }
  return MOERAY_VECTORS::kernels.products[Format];
}

template <int Format>
bool copy(const std::byte* alone, int columns, int token, int tokens, std::byte* group) {
  const auto own = product_for<Format>(tokens).copy;
  return own && own(alone, columns, token, tokens, group);
}

template <int Format>
constexpr Product product() {
  return {
      // Room for either form, since a smaller group may be given the same place.
      [](int columns, int tokens) {
        return larger(product_for<Format>(tokens).group_bytes(columns, tokens),
                      product_for<Format>(1).group_bytes(columns, tokens));
      },
      [](const float* x, int columns, int token, int tokens, std::byte* group) {
        product_for<Format>(tokens).prepare(x, columns, token, tokens, group);
      },
      [](const uint8_t* panel, int columns, const std::byte* group, int tokens, PanelRow* out) {
        product_for<Format>(tokens).multiply(panel, columns, group, tokens, out);
      },
      kFormats[Format].layout.kind == Kind::kInteger ? copy<Format> : nullptr,
  };
}

template <int... Format>
constexpr Kernels table(std::integer_sequence<int, Format...>) {
  return {
      .products = {product<Format>()...},
#ifdef MOERAY_AMX
      .expansion = product<kBF16Format>(),
      .attention = kPairAttention,
#else
      .expansion = kShortExpansion,
      .attention = kShortAttention,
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

// From an integer block's planes to values, for a strip of rows. A chunk is 32 columns, and a quad
// is four: a byte of each lane for each.
#pragma once

// A quad's fields of a plane, each at bit `to` of a byte.
template <int Width>
MOERAY_INLINE U fields(const uint8_t* plane, unsigned quad, int to = 0) {
  const U word = load<U>(plane + quad * Width / 8 * kVectorBytes);
  const int from = quad * Width % 8;
  const U moved = from >= to ? word >> (from - to) : word << (to - from);
  return moved & 0x01010101u * (((1 << Width) - 1) << to);
}

// One bit of those fields, at the top of each byte. The other bits mean nothing.
template <int Width>
MOERAY_INLINE U top_bits(const uint8_t* plane, unsigned quad, int bit = 0) {
  return load<U>(plane + quad * Width / 8 * kVectorBytes) << (7 - quad * Width % 8 - bit);
}

// For a table of more than 16 values, which takes the first `Bits` of a high plane's bits too.
template <int Width, int Bits = Width>
MOERAY_INLINE I long_lookup(const uint8_t* table, I low, const uint8_t* high, unsigned quad) {
  if constexpr (Bits == 0) {
    return lookup(table, low);
  } else {
    return by_top_bits(top_bits<Width>(high, quad, Bits - 1),
                       long_lookup<Width, Bits - 1>(table, low, high, quad),
                       long_lookup<Width, Bits - 1>(table + (8 << Bits), low, high, quad));
  }
}

// Bytes 0 and 2 of both, or bytes 1 and 3, in turns.
MOERAY_INLINE U zip(U first, U second, bool odd) {
  using Words = uint16_t __attribute__((vector_size(4 * kLanes)));
  return odd ? U(Words(first) >> 8) | (second & 0xff00ff00)
             : (first & 0x00ff00ff) | U(Words(second) << 8);
}

// Where a quad's index is: its planes, its quad of fields in them, and its place in that.
template <Layout L>
struct Index {
  const uint8_t* planes;
  unsigned quad, byte;

  MOERAY_INLINE Index(const uint8_t* block, unsigned chunk, int column_quad) {
    const int within = 4 * column_quad / L.entry_columns;
    const unsigned index_quad = chunk * (8 / L.entry_columns) + within / 4;
    planes = block + L.indices_at() + index_quad / 8 * L.index_bits * kVectorBytes;
    quad = index_quad % 8, byte = within % 4;
  }

  // In one half of each lane. The other half has the index after the next, or before the last.
  MOERAY_INLINE U both() const {
    U high = {};
    if constexpr (L.index_bits > 8) high = fields<L.plane_bits(8)>(planes + 8 * kVectorBytes, quad);
    if constexpr (L.index_bits == 13) high |= fields<1>(planes + 12 * kVectorBytes, quad) << 4;
    return zip(fields<8>(planes, quad), high, byte % 2);
  }

  MOERAY_INLINE U own(U halves) const { return byte / 2 ? halves >> 16 : halves & 0xffff; }
};

// Looks up the codebook's entries for a block.
template <int Format, Layout L = kFormats[Format].layout>
struct Codebook {
  MOERAY_INLINE void open(const uint8_t*) {}

  MOERAY_INLINE U entry(const uint8_t* block, unsigned chunk, int quad, int strip) const {
    const Index<L> index(block + 4 * kLanes * strip, chunk, quad);
#ifdef MOERAY_PERMUTED_ENTRIES
    if constexpr (constexpr int entries = 1 << L.index_bits; entries <= MOERAY_PERMUTED_ENTRIES) {
      const U folded = index.own(look_up_halves<entries>(folded_codebooks[Format], index.both()));
      return (folded | folded << L.fold_shift()) & (L.entry_columns == 4 ? 0x07070707 : 0x33333333);
    }
#endif
#ifdef MOERAY_LOADS_ENTRIES
    return load_each(codebooks[Format], index.planes + index.quad * kVectorBytes + index.byte);
#else
    return U(gather(codebooks[Format], I(index.own(index.both()))));
#endif
  }
};

#ifdef MOERAY_LOADS_ENTRIES
// Indices of more than a byte are first put together, so that each takes one load.
template <int Format, Layout L>
  requires(L.entries == Entries::kCodebook && L.index_bits > 8)
struct Codebook<Format, L> {
  static constexpr int kStep = L.entry_columns / 4;  // quads for each index
  uint16_t indices[L.block / L.entry_columns / 4][2][kStrips][2 * kLanes];

  MOERAY_INLINE void open(const uint8_t* block) {
    MOERAY_UNROLL
    for (unsigned four = 0; four < L.block / L.entry_columns / 4; ++four) {
      for_each_sum<2, kStrips>([&](int odd, int strip) {
        const int quad = (4 * four + odd) * kStep;
        const Index<L> index(block + 4 * kLanes * strip, quad / 8, quad % 8);
        store(indices[four][odd][strip], index.both());
      });
    }
  }

  MOERAY_INLINE U entry(const uint8_t*, unsigned chunk, int quad, int strip) const {
    const int own = quad / kStep;
    return load_each(codebooks[Format],
                     indices[size_t{chunk} * 2 / kStep + own / 4][own % 2][strip] + own / 2 % 2);
  }
};
#endif

// `lookup` heeds only the low four bits of a byte, while its top bit is clear.
template <Layout L>
MOERAY_INLINE I codebook_values(U entry, const uint8_t* block, unsigned chunk, int quad) {
  if (L.entry_columns == 8 && quad % 2) entry >>= 4;
  if (L.high_bits) entry |= fields<1>(block + chunk * kVectorBytes, quad, 3);
  return lookup(kTables[int(L.table)], I(entry));
}

template <Layout L>
MOERAY_INLINE I pair_values(const Index<L>& index) {
  const I low = I(fields<4>(index.planes, index.quad));
  const auto half = [&](int second) {
    const uint8_t* table = kTables[int(L.table)] + 32 * second;
    return U(long_lookup<1>(table, low, index.planes + 4 * kVectorBytes, index.quad));
  };
  return I(zip(half(0), half(1), index.byte / 2));
}

// The four values from step `First` on.
template <int First>
MOERAY_INLINE I trellis_values(U seeds) {
  constexpr uint32_t factors[] = {trellis_factor(First), trellis_factor(First + 1),
                                  trellis_factor(First + 2), trellis_factor(First + 3)};
  U states[4];
  MOERAY_UNROLL
  for (int i = 0; i < 4; ++i) states[i] = (seeds + kTrellisStart) * factors[i] & kTrellisMask;
  return I(Bytes(byte_sums(states)) + kTrellisOffset);
}

// With the zero still in, and without the shift. `block` points to the strip's first row.
template <int Format>
MOERAY_INLINE I values_of(const uint8_t* block, unsigned chunk, int quad) {
  constexpr Layout L = kFormats[Format].layout;
  const uint8_t* table = kTables[int(L.table)];
  const uint8_t* low = block + chunk * L.bits() * kVectorBytes;
  const uint8_t* high = low + L.low_bits * kVectorBytes;
  if constexpr (L.entries == Entries::kPairs) {
    return pair_values(Index<L>(block, chunk, quad));
  } else if constexpr (L.entries == Entries::kTrellis) {
    const Index<L> index(block, chunk, quad);
    const U seeds = index.own(index.both());
    const bool later = L.entry_columns == 8 && quad % 2;  // of its entry's two
    const I values = later ? trellis_values<5>(seeds) : trellis_values<1>(seeds);
    if (!L.high_bits) return values;
    // A value's top bit says that it is above the zero, about which negating mirrors it.
    return by_top_bits(U(values) ^ top_bits<1>(high, quad), I(-Bytes(values)), values);
  } else if constexpr (L.table != Table::kNone && L.bits() > 4) {
    return long_lookup<L.high_bits>(table, I(fields<4>(low, quad)), high, quad);
  } else {
    U codes = fields<L.low_bits>(low, quad);
    if constexpr (L.high_bits > 0) codes |= fields<L.high_bits>(high, quad, L.low_bits);
    return L.table == Table::kNone ? I(codes) : lookup(table, I(codes));
  }
}

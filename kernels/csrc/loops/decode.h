// Reads a stretch of an integer panel, a strip of rows at a time. A chunk is 32 columns, and a
// quad is four.
#pragma once

template <int Format>
struct Packed {
  static constexpr Layout L = kFormats[Format].layout;
  const uint8_t* stretch;

  MOERAY_INLINE I values(unsigned chunk, int quad, int strip) const {
    const uint8_t* row = block(chunk) + 4 * kLanes * strip;
    const uint8_t* planes = row + chunk % (L.block / 32) * L.bits() * kVectorBytes;
    U codes;
    if constexpr (L.index_bits > 0) {
      codes = entry(row + L.indices_at(), chunk, quad);
    } else {
      codes = fields<L.low_bits>(planes, quad, 0);
    }
    if constexpr (L.high_bits > 0) {
      const int above = L.index_bits ? 3 : L.low_bits;
      codes |= fields<L.high_bits>(planes + L.low_bits * kVectorBytes, quad, above);
    }
    return L.table == Table::kNone ? I(codes) : lookup(kTables[int(L.table)], I(codes));
  }

  MOERAY_INLINE typename Dot<L>::Weights weights(unsigned chunk, int quad, int strip) const {
    return Dot<L>::weights(values(chunk, quad, strip));
  }

  MOERAY_INLINE I sub_scale(unsigned group, int strip) const {
    if (L.subs == Subs::kBytes) return widen<int8_t>(subs(group, strip));
    if (L.subs == Subs::kNibbles) return widen<uint8_t>(subs(group, strip)) & 15;
    return ((widen<uint8_t>(subs(group / 2, strip)) << 1 >> int(group % 2 * 4)) & 30) | 1;
  }

  MOERAY_INLINE typename Dot<L>::Scale scale(unsigned group, int strip) const {
    return Dot<L>::scale(sub_scale(group, strip));
  }

  MOERAY_INLINE F d(unsigned chunk, int strip) const {
    const uint8_t* at = block(chunk) + L.d_at() + 2 * kLanes * strip;
    if (L.bf16_scale) return F(U(widen<uint16_t>(at)) << 16);
    return from_halves(load<Halves>(at)) * (1.f / L.divisor);
  }

  MOERAY_INLINE F minimum(unsigned group, int strip) const {
    const uint8_t* halves = block(group * L.group / 32) + L.d_at() + 2 * kPanelRows;
    const F dmin = from_halves(load<Halves>(halves + 2 * kLanes * strip));
    if (L.subs == Subs::kNone) return dmin;
    if (L.subs == Subs::kNibbles) return dmin * to_float(widen<uint8_t>(subs(group, strip)) >> 4);
    return dmin * to_float(widen<uint8_t>(subs(L.groups() + group, strip)));
  }

 private:
  MOERAY_INLINE const uint8_t* block(unsigned chunk) const {
    return L.block == kStretch ? stretch : stretch + chunk * L.block_bytes();
  }

  MOERAY_INLINE const uint8_t* subs(unsigned index, int strip) const {
    return stretch + L.subs_at() + index * kPanelRows + kLanes * strip;
  }

  // A quad's fields of a plane, each at bit `to` of a byte.
  template <int Width>
  MOERAY_INLINE static U fields(const uint8_t* plane, unsigned quad, int to) {
    const U word = load<U>(plane + quad * Width / 8 * kVectorBytes);
    const int from = quad * Width % 8;
    const U moved = from >= to ? word >> (from - to) : word << (to - from);
    return moved & 0x01010101u * (((1 << Width) - 1) << to);
  }

  // The entry for the index whose low and high bits are in this byte of each lane.
  MOERAY_INLINE static U look_up(U low, U high, int byte) {
    // For this byte, and the one in the lane's other half.
    const U indices = byte % 2 ? (low >> 8 & 0x00ff00ff) | (high & 0xff00ff00)
                               : (low & 0x00ff00ff) | (high << 8 & 0xff00ff00);
    const auto half = [&](U both) { return byte / 2 ? both >> 16 : both & 0xffff; };
#ifdef MOERAY_PERMUTED_ENTRIES
    if constexpr (constexpr int entries = 1 << L.index_bits; entries <= MOERAY_PERMUTED_ENTRIES) {
      const U folded = half(look_up_halves<entries>(folded_codebooks[Format], indices));
      return (folded | folded << L.fold_shift()) & (L.entry_columns == 4 ? 0x07070707 : 0x33333333);
    }
#endif
    return U(gather(codebooks[Format], I(half(indices))));
  }

  MOERAY_INLINE static U entry(const uint8_t* planes, unsigned chunk, int quad) {
    constexpr int per_chunk = 32 / L.entry_columns, quads = L.entry_columns / 4;
    const int within = quad / quads, byte = within % 4;
    const unsigned index_quad = chunk * (per_chunk / 4) + within / 4;
    planes += index_quad / 8 * L.index_bits * kVectorBytes;
    const U low = fields<8>(planes, index_quad % 8, 0);
    U high = {};
    if constexpr (L.index_bits > 8) {
      high = fields<L.index_bits - 8>(planes + 8 * kVectorBytes, index_quad % 8, 0);
    }
    const U found = look_up(low, high, byte);
    return quads == 1 ? found : found >> (quad % 2 * 4) & 0x0f0f0f0f;
  }
};

// A stretch decoded once, for when many tokens will read it. It gives the same numbers.
template <Layout L>
struct Staged {
  using D = Dot<L>;
  typename D::Weights weights_[8][8][kStrips];
  typename D::Scale scales_[kStretch / L.group][kStrips];
  F d_[kStretch / L.block][kStrips];
  F minimums_[kStretch / L.group][kStrips];

  template <class Source>
  MOERAY_INLINE void fill(const Source& source, unsigned chunks) {
    for (unsigned chunk = 0; chunk < chunks; ++chunk) {
      for (int strip = 0; strip < kStrips; ++strip) {
        typename D::Weights decoded[8];
        MOERAY_UNROLL
        for (int quad = 0; quad < 8; ++quad) decoded[quad] = source.weights(chunk, quad, strip);
        MOERAY_UNROLL
        for (int quad = 0; quad < 8; ++quad) weights_[chunk][quad][strip] = decoded[quad];
      }
    }
    for (int strip = 0; strip < kStrips; ++strip) {
      for (unsigned i = 0; i < chunks * 32 / L.block; ++i) d_[i][strip] = source.d(i, strip);
      for (unsigned group = 0; group < chunks * 32 / L.group; ++group) {
        if (L.subs != Subs::kNone) scales_[group][strip] = source.scale(group, strip);
        if (L.has_min) minimums_[group][strip] = source.minimum(group, strip);
      }
    }
  }

  MOERAY_INLINE auto weights(unsigned chunk, int quad, int strip) const {
    return weights_[chunk][quad][strip];
  }
  MOERAY_INLINE auto scale(unsigned group, int strip) const { return scales_[group][strip]; }
  MOERAY_INLINE F d(unsigned chunk, int strip) const { return d_[chunk * 32 / L.block][strip]; }
  MOERAY_INLINE F minimum(unsigned group, int strip) const { return minimums_[group][strip]; }
};

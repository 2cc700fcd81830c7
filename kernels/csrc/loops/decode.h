// Reads a stretch of an integer panel, a strip of rows at a time.
#pragma once

template <int Format>
struct Packed {
  static constexpr Layout L = kFormats[Format].layout;
  static constexpr Arithmetic A = L.arithmetic();
  const uint8_t* stretch;
  Codebook<Format> codebook;

  MOERAY_INLINE explicit Packed(const uint8_t* stretch) : stretch(stretch) {
    codebook.open(stretch);
  }

  MOERAY_INLINE I values(unsigned chunk, int quad, int strip) const {
    const uint8_t* rows = block(chunk) + 4 * kLanes * strip;
    I plain;
    if constexpr (L.entries == Entries::kCodebook) {
      plain = codebook_values<L>(codebook.entry(stretch, chunk, quad, strip), rows, chunk, quad);
    } else {
      plain = values_of<Format>(rows, chunk % (L.block / 32), quad);
    }
    if (!L.shift) return plain;
    const U shifts = U(widen<uint16_t>(stretch + L.shifts_at() + 2 * kLanes * strip));
    const int group = chunk * (32 / L.group) + 4 * quad / L.group;
    return I(Bytes(plain) + Bytes(I(shifts << (31 - group)) >> 31 & 0x01010101 * L.shift));
  }

  MOERAY_INLINE typename Dot<A>::Weights weights(unsigned chunk, int quad, int strip) const {
    return Dot<A>::weights(values(chunk, quad, strip));
  }

  MOERAY_INLINE I sub_scale(unsigned group, int strip) const {
    if (L.subs == Subs::kBytes) return widen<int8_t>(subs(group, strip));
    if (L.subs == Subs::kNibbles) return widen<uint8_t>(subs(group, strip)) & 15;
    const I index = widen<uint8_t>(subs(group / 2, strip)) >> int(group % 2 * 4) & 15;
    constexpr const uint8_t* table = kTables[int(L.sub_table)];
    if (L.sub_table == Table::kNonLinear4) return (lookup(table, index) & 255) - kScaleZero;
    return (index << (table[1] - table[0]) / 2) + (table[0] - kScaleZero);  // evenly spaced
  }

  MOERAY_INLINE auto scale(unsigned group, int strip) const {
    return Dot<A>::scale(sub_scale(group, strip));
  }

  // Of this span of columns.
  MOERAY_INLINE F d(unsigned span, int strip) const {
    const uint8_t* own = block(span * A.span / 32);
    const uint8_t* at = own + L.d_at() + L.d_bytes() * kLanes * strip;
    if (L.d_kind == Kind::kBF16) return F(U(widen<uint16_t>(at)) << 16);
    const F d = L.d_kind == Kind::kF32 ? load<F>(at) : from_halves(load<Halves>(at));
    if (L.subs != Subs::kFloat8) return d * (1.f / L.divisor);
    const uint8_t* sub = own + L.subs_at() + span % L.groups() * kPanelRows + kLanes * strip;
    return d * (kFp8Factor / L.divisor) * from_halves(sign_extend(sub) << 7);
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
    return L.block == kStretch ? stretch : stretch + chunk / (L.block / 32) * L.block_bytes();
  }

  MOERAY_INLINE const uint8_t* subs(unsigned index, int strip) const {
    return stretch + L.subs_at() + index * kPanelRows + kLanes * strip;
  }
};

// A stretch decoded once, for when many tokens will read it. It gives the same numbers.
template <Arithmetic A>
struct Staged {
  using D = Dot<A>;
  typename D::Weights weights_[8][8][kStrips];
  I scales_[kStretch / A.group][kStrips];
  F d_[kStretch / A.span][kStrips];
  F minimums_[kStretch / A.group][kStrips];

  template <class Source>
  MOERAY_INLINE Staged(const Source& source, unsigned chunks) {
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
      for (unsigned i = 0; i < chunks * 32 / A.span; ++i) d_[i][strip] = source.d(i, strip);
      for (unsigned group = 0; group < chunks * 32 / A.group; ++group) {
        if constexpr (A.has_subs()) scales_[group][strip] = I(source.scale(group, strip));
        if (A.has_min) minimums_[group][strip] = source.minimum(group, strip);
      }
    }
  }

  MOERAY_INLINE auto weights(unsigned chunk, int quad, int strip) const {
    return weights_[chunk][quad][strip];
  }
  MOERAY_INLINE auto scale(unsigned group, int strip) const {
    return typename D::Scale(scales_[group][strip]);
  }
  MOERAY_INLINE F d(unsigned span, int strip) const { return d_[span][strip]; }
  MOERAY_INLINE F minimum(unsigned group, int strip) const { return minimums_[group][strip]; }
};

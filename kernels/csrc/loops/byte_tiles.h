// K-quants on 8-bit tiles. A sub-scale is low + 8 * high, and a code times either part fits a byte,
// so two tile products sum a whole block exactly, with no stop between its groups.
#pragma once

template <int Format>
[[gnu::flatten]] void multiply_bytes(const uint8_t* panel, int columns, const std::byte* group,
                                     int tokens, PanelRow* out) {
  constexpr Layout L = kFormats[Format].layout;
  constexpr int bytes = L.block_bytes(), groups = L.groups();
  static_assert(L.arithmetic().magnitude * 7 <= 255 && L.zero == 0);
  const auto* x = reinterpret_cast<const Quantized<L.arithmetic()>*>(group);
  __builtin_memset(out, 0, tokens * sizeof(PanelRow));
  Lookahead ahead(bytes, tokens);
  configure_tiles();
  for (int first = 0; first < columns; first += kStretch, panel += bytes, x += tokens) {
    const Packed<Format> w{panel};
    I planes[2][64][kStrips];
    F minimums[kStrips][groups];
    for (unsigned chunk = 0; chunk < 8; ++chunk) {
      for (int strip = 0; strip < kStrips; ++strip) {
        Shorts low = {}, high = {};
        MOERAY_UNROLL
        for (int quad = 0; quad < 8; ++quad) {
          if (4 * quad % L.group == 0) {
            const unsigned g = (32 * chunk + 4 * quad) / L.group;
            const I scale = w.sub_scale(g, strip), twice = scale | scale << 16;
            low = Shorts(twice) & 7, high = Shorts(twice) >> 3;
            minimums[strip][g] = w.minimum(g, strip);
          }
          const auto codes = Shorts(w.values(chunk, quad, strip));
          planes[0][8 * chunk + quad][strip] = I(codes * low);
          planes[1][8 * chunk + quad][strip] = I(codes * high);
        }
      }
    }

    const F d[kStrips] = {w.d(0, 0), w.d(0, 1)};
    ahead.aim(panel, bytes + 1024);
    I sums[2][16][kStrips];
    for (int t = 0; t < tokens; ++t) {
      if (t % 16 == 0) byte_product(x[t].values, sizeof *x, planes, sums);
      ahead.pull();
      MOERAY_UNROLL
      for (int s = 0; s < kStrips; ++s) {
        const F total = to_float(sums[0][t % 16][s] + 8 * sums[1][t % 16][s]);
        F result = fma(total, d[s] * x[t].scales[0], load<F>(out[t] + s * kLanes));
        MOERAY_UNROLL
        for (int g = 0; g < groups; ++g) {
          result = fma(minimums[s][g], splat(load<float>(x[t].terms + g)), result);
        }
        store(out[t] + s * kLanes, result);
      }
    }
  }
}

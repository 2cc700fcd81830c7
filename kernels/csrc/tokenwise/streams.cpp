#include "tokenwise/streams.h"

#include <algorithm>
#include <cmath>

#include "tokenwise/tokenwise.h"

namespace moeray {
namespace {

constexpr int kTaskValues = 1024, kRun = 32;

// Divides each row, or each column, by its sum and `eps`.
void normalize(float* mix, int count, bool rows, float eps) {
  const int across = rows ? count : 1, along = rows ? 1 : count;
  for (int line = 0; line < count; ++line) {
    float total = 0;
    for (int i = 0; i < count; ++i) total += mix[line * across + i * along];
    for (int i = 0; i < count; ++i) mix[line * across + i * along] /= total + eps;
  }
}

// From logits to a matrix whose rows and columns each sum to about one.
void sinkhorn(float* mix, int count, int rounds, float eps) {
  for (float* row = mix; row < mix + count * count; row += count) {
    const float largest = *std::max_element(row, row + count);
    for (int i = 0; i < count; ++i) row[i] = std::exp(row[i] - largest);
  }
  normalize(mix, count, true, 0);
  for (int i = 0; i < count * count; ++i) mix[i] += eps;
  for (int round = 0; round < rounds; ++round) {
    if (round) normalize(mix, count, true, eps);
    normalize(mix, count, false, eps);
  }
}

void require_streams(Heads streams) {
  require(streams.heads > 0 && streams.heads <= kMostStreams && streams.dims % kRun == 0,
          "there must be 1 to 4 streams, each a multiple of 32 values");
}

// out = the sum over streams of factors[stream * step] * runs[stream]
void combine(const float (&runs)[kMostStreams][kRun], int count, const float* factors, int step,
             float* out) {
  float f[kMostStreams] = {};
  for (int s = 0; s < count; ++s) f[s] = factors[s * step];
  for (int i = 0; i < kRun; ++i)
    out[i] = (f[0] * runs[0][i] + f[1] * runs[1][i]) + (f[2] * runs[2][i] + f[3] * runs[3][i]);
}

}  // namespace

void weigh_streams(Cpu& cpu, Heads streams, Heads products, const StreamWeighing& how,
                   Rows<float> out) {
  require_streams(streams);
  const int count = streams.heads;
  require(out.count == streams.tokens && products.tokens == out.count &&
              products.dims >= out.dims && (out.dims == count || out.dims == count * (2 + count)),
          "out must have a read for each stream, and may have the writes and the mix");
  require(how.scales.size() == size_t(out.dims) && how.biases.size() == size_t(out.dims),
          "each weight needs a scale and a bias");
  cpu.threads.run_light(out.count, count * streams.dims, [&](int t) {
    float squares = 0;
    for (int s = 0; s < count; ++s)
      squares += dot(streams.at(t, s), streams.at(t, s), streams.dims);
    const float inverse = 1 / std::sqrt(squares / (count * streams.dims) + how.norm_eps);
    float* weights = out[t];
    for (int i = 0; i < out.dims; ++i) {
      float sum = 0;
      for (int part = 0; part < products.heads; ++part) sum += products.at(t, part)[i];
      weights[i] = sum * inverse * how.scales[i] + how.biases[i];
    }
    for (int s = 0; s < count; ++s) weights[s] = 1 / (1 + std::exp(-weights[s])) + how.eps;
    if (out.dims > count) sinkhorn(weights + 2 * count, count, how.rounds, how.eps);
  });
}

void read_streams(Cpu& cpu, Heads streams, Rows<float> reads, Rows<float> mixes, Rows<float> out) {
  require_streams(streams);
  const int count = streams.heads, blocks = ceil_div(out.dims, kTaskValues);
  require(out.count == streams.tokens && out.dims == streams.dims && reads.count == out.count &&
              reads.dims == count,
          "out must be like a stream, and each stream needs a weight");
  require(!mixes.dims || (mixes.count == out.count && mixes.dims == count * count),
          "mixes must be [tokens, streams * streams]");
  cpu.threads.run_light(out.count * blocks, 2 * count * kTaskValues, [&](int task) {
    const int t = task / blocks, first = task % blocks * kTaskValues;
    float runs[kMostStreams][kRun] = {};
    for (int at = first; at < std::min(first + kTaskValues, out.dims); at += kRun) {
      for (int s = 0; s < count; ++s) std::copy_n(streams.at(t, s) + at, kRun, runs[s]);
      combine(runs, count, reads[t], 1, out[t] + at);
      for (int s = 0; mixes.dims && s < count; ++s)
        combine(runs, count, mixes[t] + s, count, streams.at(t, s) + at);
    }
  });
}

}  // namespace moeray

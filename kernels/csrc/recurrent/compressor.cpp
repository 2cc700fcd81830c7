#include "recurrent/compressor.h"

#include <cmath>

#include "recurrent/ring.h"

namespace moeray {

void compress(Cpu& cpu, Rows<float> x, Rows<float> biases, const Slots& history,
              const SlotBatch& batch, Rows<float> out) {
  constexpr int kChannels = 32;  // of a task
  const int group = biases.count, width = biases.dims, blocks = out.dims / kChannels;
  require(group > 0 && blocks > 0 && out.dims % kChannels == 0 && out.count == x.count &&
              (width == out.dims || width == 2 * out.dims) && x.dims == 2 * width,
          "x must be values and gates, each once or twice as wide as out, a multiple of 32");
  const int span = width / out.dims * group;
  const Ring ring(x, span - 1, history, batch);

  std::vector<int> ends;
  for (int t = 0; t < x.count; ++t) {
    if ((batch.positions[t] + 1) % group == 0) ends.push_back(t);
  }
  cpu.threads.run_light(out.count, out.dims, [&](int t) { std::fill_n(out[t], out.dims, 0.f); });
  cpu.threads.run_light(ends.size() * blocks, 16 * span * kChannels, [&](int task) {
    const int token = ends[task / blocks], channel = task % blocks * kChannels;
    const int start = batch.positions[token] + 1 - span;
    const Run& run = ring.run_of(token);
    const auto each_input = [&](auto use) {
      for (int position = std::max(start, 0); position < start + span; ++position) {
        const int column = (position - start) / group * out.dims + channel;
        const float* values = ring.at(run, position) + column;
        const float* bias = biases[position % group] + column;
        for (int i = 0; i < kChannels; ++i) use(i, values[i], values[width + i] + bias[i]);
      }
    };
    float largest[kChannels], totals[kChannels] = {}, sums[kChannels] = {};
    std::fill_n(largest, kChannels, -INFINITY);
    each_input([&](int i, float, float gate) { largest[i] = std::max(largest[i], gate); });
    each_input([&](int i, float value, float gate) {
      const float weight = std::exp(gate - largest[i]);
      totals[i] += weight, sums[i] += weight * value;
    });
    for (int i = 0; i < kChannels; ++i) out[token][channel + i] = sums[i] / totals[i];
  });
  ring.advance(cpu);
}

}  // namespace moeray

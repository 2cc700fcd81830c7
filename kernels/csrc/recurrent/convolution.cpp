#include "recurrent/convolution.h"

#include <algorithm>

#include "recurrent/ring.h"

namespace moeray {
namespace {

constexpr int kTaskChannels = 2048;

}  // namespace

void convolve(Cpu& cpu, Rows<float> x, Rows<float> taps, int dilation, bool silu,
              const Slots& history, const SlotBatch& batch, Rows<float> out) {
  const int reach = (taps.count - 1) * dilation;
  require(taps.count > 0 && dilation > 0 && dilation <= kRewindTokens && reach <= kRewindTokens,
          "a convolution may reach back 16 tokens at most");
  require(x.dims % kPanelRows == 0 && taps.dims == x.dims && history.dims == x.dims &&
              history.rows == kRingRows,
          "taps and history must have the input's channels, a multiple of 32");
  require(size_t(x.count) == batch.positions.size() && out.count == x.count && out.dims == x.dims &&
              out.data != x.data,
          "x and out must be two arrays of [tokens, channels]");
  const Ring ring(x, reach, history, batch);
  const int blocks = ceil_div(x.dims, kTaskChannels);
  cpu.threads.run(x.count * blocks, [&](int task) {
    const int token = task / blocks, first = task % blocks * kTaskChannels;
    const Run& run = ring.run_of(token);
    const float *inputs[kRewindTokens + 1], *factors[kRewindTokens + 1];
    int count = 0;
    for (int tap = 0; tap < taps.count; ++tap) {
      const int position = batch.positions[token] - reach + tap * dilation;
      if (position < 0) continue;
      inputs[count] = ring.at(run, position) + first;
      factors[count++] = taps[tap] + first;
    }
    cpu.kernels.recurrent.convolve(inputs, factors, count, std::min(kTaskChannels, x.dims - first),
                                   silu, out[token] + first);
  });
  ring.advance(cpu);
}

}  // namespace moeray

#include "recurrent/convolution.h"

#include <algorithm>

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
  const std::vector<Run> runs = batch.runs(history.count);
  const int blocks = ceil_div(x.dims, kTaskChannels);
  const auto channels = [&](int first) { return std::min(kTaskChannels, x.dims - first); };
  const auto input = [&](const Run& run, int position) {
    return position < run.start ? history.at(run.slot, position % kRingRows)
                                : x[run.token_at(position)];
  };

  cpu.threads.run(x.count * blocks, [&](int task) {
    const int token = task / blocks, first = task % blocks * kTaskChannels;
    const Run& run = *(std::ranges::upper_bound(runs, token, {}, &Run::first_token) - 1);
    const float *inputs[kRewindTokens + 1], *factors[kRewindTokens + 1];
    int count = 0;
    for (int tap = 0; tap < taps.count; ++tap) {
      const int position = batch.positions[token] - reach + tap * dilation;
      if (position < 0) continue;
      inputs[count] = input(run, position) + first;
      factors[count++] = taps[tap] + first;
    }
    cpu.kernels.recurrent.convolve(inputs, factors, count, channels(first), silu,
                                   out[token] + first);
  });

  cpu.threads.run_light(
      runs.size() * blocks, kTaskChannels * ceil_div(x.count, runs.size() + 1), [&](int task) {
        const Run& run = runs[task / blocks];
        const int first = task % blocks * kTaskChannels;
        const auto keep = [&](int slot, int start, int stop) {
          for (int at = start; at < stop; ++at) {
            std::copy_n(input(run, at) + first, channels(first),
                        history.at(slot, at % kRingRows) + first);
          }
        };
        for (int stop = run.start + 1; stop <= run.stop(); ++stop) {
          const int snapshot = batch.snapshots[run.token_at(stop - 1)];
          if (snapshot >= 0) keep(snapshot, stop - reach, stop);
        }
        keep(run.slot, std::max(run.start, run.stop() - kRewindTokens), run.stop());
      });
}

}  // namespace moeray

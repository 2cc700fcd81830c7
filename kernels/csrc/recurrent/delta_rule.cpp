#include "recurrent/delta_rule.h"

#include <algorithm>
#include <cmath>

namespace moeray {
namespace {

// One value head of one run.
class Head {
 public:
  Head(const Kernels& kernels, const DeltaInputs& x, const DeltaState& state,
       const SlotBatch& batch, const Run& run, int head)
      : kernels_(kernels.recurrent),
        x_(x),
        state_(state),
        batch_(batch),
        run_(run),
        head_(head),
        own_(state.matrices.at(run.slot, head)),
        matrix_(own_) {
    if (run.start == 0) {
      std::fill_n(own_, state.matrices.dims, 0.f);
      mark(run.slot, 0);
    }
    folded_ = *state.folded.at(run.slot, head);
  }

  void run(Heads out) {
    const int settled = run_.tokens > kRewindTokens ? run_.stop() : run_.start;
    for (int position = run_.start;;) {
      for (int end; (end = folded_ + kRewindTokens) <= position;) {
        const int snapshot = end > run_.start ? batch_.snapshots[run_.token_at(end - 1)] : -1;
        if (end > settled && end == run_.stop() && snapshot < 0) return;
        fold(end <= settled);
        if (snapshot < 0) continue;
        std::copy_n(matrix_, state_.matrices.dims, state_.matrices.at(snapshot, head_));
        mark(snapshot, end);
      }
      if (position == run_.stop()) return;
      const int count = std::min(run_.stop(), folded_ + kRewindTokens) - position;
      DeltaToken tokens[kRewindTokens];
      for (int i = 0; i < count; ++i) tokens[i] = token(position + i, out);
      kernels_.delta_read(chunk(), position - folded_, count, tokens);
      position += count;
    }
  }

 private:
  DeltaChunk chunk() const {
    DeltaChunk chunk{x_.values.dims, matrix_, state_.log.at(run_.slot, head_), x_.by_channel()};
    chunk.log += folded_ % kRingRows * chunk.stride();
    return chunk;
  }

  void fold(bool for_good) {
    thread_local Scratch scratch;
    float* to = for_good ? own_ : scratch.take<float>(state_.matrices.dims);
    kernels_.delta_fold(chunk(), to);
    matrix_ = to;
    folded_ += kRewindTokens;
    if (for_good) mark(run_.slot, folded_);
  }

  void mark(int slot, int position) const {
    std::fill_n(state_.folded.at(slot, head_), state_.folded.dims, float(position));
  }

  // Decays by channel go to the log instead.
  float decay(int position) const {
    const float* projected = x_.decays[run_.token_at(position)];
    if (x_.by_channel()) {
      const int dims = x_.keys.dims, at = head_ * dims;
      kernels_.decays(projected + at, &x_.decay_biases[at], -x_.decay_scales[head_], x_.decay_floor,
                      dims, &chunk().decay(position - folded_));
      return 1;
    }
    const float step = projected[head_] + x_.decay_biases[head_];
    return std::exp(x_.decay_scales[head_] * (step > 20 ? step : std::log1p(std::exp(step))));
  }

  DeltaToken token(int position, Heads out) const {
    const int t = run_.token_at(position), keys = x_.keys.heads;
    const int key_head = x_.tiled ? head_ % keys : head_ / (x_.values.heads / keys);
    return {x_.queries.at(t, key_head),
            x_.keys.at(t, key_head),
            x_.values.at(t, head_),
            1 / (1 + std::exp(-x_.rates[t][head_])),
            decay(position),
            out.at(t, head_)};
  }

  const Recurrent& kernels_;
  const DeltaInputs& x_;
  const DeltaState& state_;
  const SlotBatch& batch_;
  const Run& run_;
  const int head_;
  float* const own_;
  const float* matrix_;  // the slot's, or one that is ahead of it by tokens that may not count
  int folded_;
};

void require_shapes(const DeltaInputs& x, const DeltaState& state, size_t tokens, Heads out) {
  const int heads = x.values.heads, dims = x.values.dims;
  const int decays = x.by_channel() ? heads * dims : heads;
  require(dims > 0 && dims % kPanelRows == 0 && dims <= kMostDeltaDims && x.keys.heads > 0 &&
              heads % x.keys.heads == 0,
          "heads must have a multiple of 32 values, at most 256, and share key heads evenly");
  for (const Heads& each : {x.queries, x.keys, x.values, out})
    require(size_t(each.tokens) == tokens && each.dims == dims, "all heads must have one size");
  require(x.queries.heads == x.keys.heads && out.heads == heads,
          "queries go with the keys, and out with the values");
  require(size_t(x.rates.count) == tokens && x.rates.dims == heads &&
              size_t(x.decays.count) == tokens && x.decays.dims == decays,
          "gates must be [tokens, heads], or decays [tokens, channels]");
  require(x.decay_scales.size() == size_t(heads) && x.decay_biases.size() == size_t(decays),
          "each value head needs a decay's scale and bias");
  for (const Slots& each : {state.matrices, state.folded, state.log})
    require(each.count == state.log.count && each.rows == heads,
            "a slot needs a row for each head");
  require(
      state.matrices.dims == dims * dims && state.folded.dims == dims / kPanelRows &&
          state.log.dims == kRingRows * DeltaChunk{dims, nullptr, nullptr, x.by_channel()}.stride(),
      "a slot does not have these heads' size");
}

}  // namespace

void delta_rule(Cpu& cpu, const DeltaInputs& x, const DeltaState& state, const SlotBatch& batch,
                Heads out) {
  require_shapes(x, state, batch.positions.size(), out);
  const std::vector<Run> runs = batch.runs(state.log.count);
  for (const Run& run : runs) {
    for (int head = 0; head < out.heads && run.start; ++head) {
      const float folded = *state.folded.at(run.slot, head);
      require(folded >= 0 && folded <= run.start && run.start - folded < kRingRows &&
                  std::fmod(folded, kRewindTokens) == 0,
              "a slot does not hold the tokens before its span");
    }
  }
  // Heads come first, so that the threads' equal shares of the tasks are equal work.
  cpu.threads.run(runs.size() * out.heads, [&](int task) {
    Head(cpu.kernels, x, state, batch, runs[task % runs.size()], task / runs.size()).run(out);
  });
}

}  // namespace moeray

// The fused feed-forward: group by expert, gate and up, activation, down, combine.
#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "core/cpu.h"

namespace moeray {

// Or a slice of one's intermediate dimension, which may be empty.
struct Expert {
  Matrix gate, up, down;
  Rows<float> biases{};  // none, or the gate's and then up's

  void check(int width) const;
  size_t bytes() const;
};

struct Routed {
  Rows<float> hidden;   // [tokens, width]
  Rows<int32_t> ids;    // [tokens, active]; a negative one is skipped
  Rows<float> weights;  // [tokens, active]
};

// The step is void, and safe to retry.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An expert could not be read from the checkpoint. Its requests fail.
struct Unreadable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One expert worker's share of the model. Any thread may call it.
class Shard {
 public:
  using Layers = std::map<int, std::vector<std::optional<Expert>>>;  // empty where not held

  // Of the calls that were answered.
  struct Counters {
    std::atomic<uint64_t> calls, pairs, nanoseconds, bytes;

    void add(std::chrono::steady_clock::time_point began, uint64_t pairs, uint64_t bytes);
  };

  Shard(int width, Layers layers, Activation activation = {})
      : width_(width), activation_(activation) {
    hold(std::move(layers));
  }

  // Later calls use these experts. Returns once no call reads the earlier ones.
  void hold(Layers layers);

  // out = the weighted sum of each token's experts, added in the order of their ids.
  // Throws Unavailable if one of them is not held.
  void compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out) const;

  const Counters& counters() const { return counters_; }

 private:
  std::shared_ptr<const Layers> held() const;

  int width_;
  Activation activation_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Layers> layers_;
  mutable Counters counters_;
};

// The tokens that chose one expert.
struct Queue {
  const Expert* expert;  // none while it is not to be served
  float* results;        // if given, they wait there unweighted, a row for each token
  std::vector<int32_t> tokens;
  std::vector<float> weights;
};

// A queue for each of that many experts, until this thread's next call. Clears `out`.
std::span<Queue> queue_up(Cpu& cpu, const Routed& inputs, size_t experts, int width,
                          Rows<float> out);

size_t pairs_in(std::span<const Queue> queues);

// Adds each token's weighted results to `out`, in the queues' order. With `apart`, no two are added
// to one row.
void serve(Cpu& cpu, std::span<const Queue> queues, Activation activation, Rows<float> x,
           Rows<float> out, bool apart = false);

// Adds those that have waited, rounded as `serve` rounds.
void add_results(Cpu& cpu, std::span<const Queue> queues, Rows<float> out);

// out = down(activation(gate(x), up(x)))
void mlp(Cpu& cpu, const Expert& expert, Activation activation, Rows<float> x, Rows<float> out);

}  // namespace moeray

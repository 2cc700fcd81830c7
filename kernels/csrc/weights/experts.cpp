#include "weights/experts.h"

#include <algorithm>
#include <chrono>
#include <string>
#include <thread>
#include <utility>

#include "weights/projections.h"

namespace moeray {
namespace {

// Pairs are served in waves of about this many, which bounds the scratch memory.
constexpr int kWavePairs = 384, kThreadPairs = 16;

// Tokens that one expert serves in one pass over its weights.
struct Group {
  const Expert* expert;
  const int32_t* tokens;
  const float* weights;
  float* results;
  int count;
  // Filled in by its wave:
  int first_pair = 0, first_panel = 0;
  size_t gate_input = 0, up_input = 0, down_input = 0, gated = 0;  // offsets into scratch
};

// The tokens, each prepared once for all its experts in one format, if that saves work.
class SharedInputs {
 public:
  SharedInputs(Cpu& cpu, Rows<float> x, int format, size_t pairs) {
    const Product& product = cpu.kernels.products[format];
    if (pairs < 2 * size_t(x.count) || (x.count > 1 && !product.copy)) return;
    format_ = format, bytes_ = product.group_bytes(x.dims, 1);
    thread_local Scratch scratch;
    data_ = scratch.take(x.count * bytes_);
    cpu.threads.run_light(x.count, x.dims,
                          [&](int t) { product.prepare(x[t], x.dims, 0, 1, data_ + t * bytes_); });
  }

  // The token as a group of one, or null.
  const std::byte* find(const Matrix& m, int token) const {
    return m.format == format_ ? data_ + token * bytes_ : nullptr;
  }

 private:
  int format_ = -1;
  size_t bytes_ = 0;
  std::byte* data_ = nullptr;
};

class Wave {
 public:
  Wave(Cpu& cpu, std::span<Group> groups, const SharedInputs& shared, Activation activation)
      : cpu_(cpu), groups_(groups), shared_(shared), activation_(activation) {
    size_t bytes = 0;
    const auto reserve = [&](size_t more) { return std::exchange(bytes, bytes + more); };
    for (Group& g : groups) {
      const auto& [gate, up, down, biases] = *g.expert;
      const auto input = [&](const Matrix& m) {
        return reserve(product(m).group_bytes(m.columns, g.count));
      };
      g.first_pair = std::exchange(pairs_, pairs_ + g.count);
      g.first_panel = std::exchange(panels_, panels_ + gate.panels());
      own_inputs_ += in_place(gate, g) && in_place(up, g) ? 0 : g.count;
      g.gate_input = input(gate);
      g.up_input = up.format == gate.format ? g.gate_input : input(up);
      g.down_input = input(down);
      g.gated = reserve(sizeof(float) * g.count * gate.rows);
    }
    thread_local Scratch scratch;
    scratch_ = scratch.take(bytes);
  }

  // With `apart`, no token is in two groups.
  void add(Rows<float> x, Rows<float> out, bool apart) {
    cpu_.threads.run_light(pairs_, size_t(x.dims) * own_inputs_ / pairs_,
                           [&](int pair) { prepare_input(x, pair); });
    cpu_.threads.run(panels_, [&](int panel) { gate_and_up(panel); });
    cpu_.threads.run_light(pairs_, groups_[0].expert->gate.rows,
                           [&](int pair) { prepare_down(pair); });
    const int panels = out.dims / kPanelRows;
    if (cpu_.threads.size() > kFewThreads && apart) {
      return cpu_.threads.run(groups_.size() * panels,
                              [&](int task) { down(groups_[task / panels], task % panels, out); });
    }
    // A task owns its columns of `out`, and adds the experts in order.
    const int together = std::clamp(panels / (16 * cpu_.threads.size()), 1, 4);
    cpu_.threads.run(ceil_div(panels, together), [&](int task) {
      for (const Group& g : groups_) {
        const int end = std::min(panels, (task + 1) * together);
        for (int panel = task * together; panel < end; ++panel) down(g, panel, out);
      }
    });
  }

 private:
  const Product& product(const Matrix& m) const { return cpu_.kernels.products[m.format]; }

  const Group& holding(int index, int Group::* first) const {
    return *(std::ranges::upper_bound(groups_, index, {}, first) - 1);
  }

  float* gated(const Group& g) const { return reinterpret_cast<float*>(scratch_ + g.gated); }

  // A group of one needs no input of its own.
  const std::byte* in_place(const Matrix& m, const Group& g) const {
    return g.count == 1 ? shared_.find(m, *g.tokens) : nullptr;
  }

  const std::byte* input(const Matrix& m, const Group& g, size_t offset) const {
    const std::byte* shared = in_place(m, g);
    return shared ? shared : scratch_ + offset;
  }

  void multiply(const Matrix& m, int panel, const Group& g, const std::byte* x,
                PanelRow* out) const {
    product(m).multiply(m.panel(panel), m.columns, x, g.count, out);
  }

  void prepare_input(Rows<float> x, int pair) const {
    const Group& g = holding(pair, &Group::first_pair);
    const int t = pair - g.first_pair;
    const auto prepare = [&](const Matrix& m, size_t offset) {
      if (in_place(m, g)) return;
      const std::byte* alone = shared_.find(m, g.tokens[t]);
      const auto copy = product(m).copy;
      if (alone && copy && copy(alone, x.dims, t, g.count, scratch_ + offset)) return;
      product(m).prepare(x[g.tokens[t]], x.dims, t, g.count, scratch_ + offset);
    };
    prepare(g.expert->gate, g.gate_input);
    if (g.up_input != g.gate_input) prepare(g.expert->up, g.up_input);
  }

  void gate_and_up(int index) const {
    const Group& g = holding(index, &Group::first_panel);
    const int panel = index - g.first_panel;
    float* out = gated(g) + panel * kPanelRows;
    for (int t = 0; t < g.count; ++t) prefetch_row(out + t * g.expert->gate.rows);
    alignas(64) PanelRow gate[kGroupTokens], up[kGroupTokens];
    multiply(g.expert->gate, panel, g, input(g.expert->gate, g, g.gate_input), gate);
    multiply(g.expert->up, panel, g, input(g.expert->up, g, g.up_input), up);
    const Rows<float>& biases = g.expert->biases;
    for (int t = 0; biases.count && t < g.count; ++t) {
      for (int i = 0, row = panel * kPanelRows; i < kPanelRows; ++i, ++row)
        gate[t][i] += biases[0][row], up[t][i] += biases[1][row];
    }
    cpu_.kernels.gate(gate, up, g.count, activation_, out, g.expert->gate.rows);
  }

  void prepare_down(int pair) const {
    const Group& g = holding(pair, &Group::first_pair);
    const Matrix& down = g.expert->down;
    const int t = pair - g.first_pair;
    product(down).prepare(gated(g) + t * down.columns, down.columns, t, g.count,
                          scratch_ + g.down_input);
  }

  void down(const Group& g, int panel, Rows<float> out) const {
    float* targets[kGroupTokens];
    for (int t = 0; t < g.count; ++t) {
      targets[t] = (g.results ? g.results + t * out.dims : out[g.tokens[t]]) + panel * kPanelRows;
      prefetch_row(targets[t]);
    }
    alignas(64) PanelRow rows[kGroupTokens];
    multiply(g.expert->down, panel, g, scratch_ + g.down_input, rows);
    if (!g.results) return cpu_.kernels.accumulate(rows, g.weights, g.count, targets);
    for (int t = 0; t < g.count; ++t) std::copy_n(rows[t], kPanelRows, targets[t]);
  }

  Cpu& cpu_;
  std::span<Group> groups_;
  const SharedInputs& shared_;
  Activation activation_;
  int pairs_ = 0, panels_ = 0, own_inputs_ = 0;
  std::byte* scratch_;
};

std::span<Queue> empty_queues(size_t count) {
  thread_local std::vector<Queue> queues;
  if (queues.size() < count) queues.resize(count);
  const std::span wanted(queues.data(), count);
  for (Queue& q : wanted)
    q.expert = nullptr, q.results = nullptr, q.tokens.clear(), q.weights.clear();
  return wanted;
}

void clear(Cpu& cpu, Rows<float> x, Rows<float> out) {
  require(out.count == x.count && out.dims == x.dims, "out must have the input's shape");
  cpu.threads.run_light(out.count, out.dims, [&](int t) { std::fill_n(out[t], out.dims, 0.f); });
}

// As separate products, which can be cut into more tasks than the gate has panels.
void mlp_in_steps(Cpu& cpu, const Expert& expert, Activation activation, Rows<float> x,
                  Rows<float> out) {
  const int width = expert.gate.rows;
  thread_local Scratch scratch;
  float* memory = scratch.take<float>(3 * size_t(x.count) * width);
  const auto part = [&](int i) {
    return Rows<float>{memory + i * x.count * width, x.count, width, width};
  };
  const Rows<float> gate = part(0), up = part(1), gated = part(2);
  const Projection both[] = {{expert.gate, gate}, {expert.up, up}};
  project(cpu, x, both);
  cpu.threads.run_light(x.count, 4 * width, [&](int t) {
    const auto rows = [&](Rows<float> of) { return reinterpret_cast<const PanelRow*>(of[t]); };
    cpu.kernels.gate(rows(gate), rows(up), width / kPanelRows, activation, gated[t], kPanelRows);
  });
  const Projection down{expert.down, out};
  project(cpu, gated, {&down, 1});
}

}  // namespace

void Expert::check(int width) const {
  require(gate.columns == width && up.columns == width && down.rows == width,
          "an expert must take and give the hidden width");
  require(gate.rows == up.rows && gate.rows == down.columns,
          "gate, up and down must share the intermediate width");
  require(!biases.count || (biases.count == 2 && biases.dims == gate.rows),
          "biases must be [2, intermediate width]");
}

size_t Expert::bytes() const {
  const auto of = [](const Matrix& m) -> size_t { return m.panel(m.panels()) - m.data; };
  return of(gate) + of(up) + of(down);
}

void Shard::hold(Layers layers) {
  require(width_ > 0 && width_ % kPanelRows == 0, "the hidden width must be a multiple of 32");
  for (const auto& [layer, experts] : layers) {
    for (const auto& expert : experts) {
      if (expert) expert->check(width_);
    }
  }
  auto other = std::make_shared<const Layers>(std::move(layers));
  {
    const std::lock_guard lock(mutex_);
    layers_.swap(other);
  }
  // Only this thread waits: a lock that calls held would stop decode behind a long prefill.
  while (other.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

std::shared_ptr<const Shard::Layers> Shard::held() const {
  const std::lock_guard lock(mutex_);
  return layers_;
}

void Shard::Counters::add(std::chrono::steady_clock::time_point began, uint64_t more_pairs,
                          uint64_t more_bytes) {
  ++calls, pairs += more_pairs, bytes += more_bytes;
  nanoseconds += (std::chrono::steady_clock::now() - began) / std::chrono::nanoseconds(1);
}

void Shard::compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out) const {
  const auto began = std::chrono::steady_clock::now();
  const auto layers = held();
  const auto found = layers->find(layer);
  require(found != layers->end(), "this worker holds no experts of that layer");
  const std::span<Queue> queues = queue_up(cpu, inputs, found->second.size(), width_, out);
  uint64_t bytes = 0;
  for (size_t id = 0; id < queues.size(); ++id) {
    if (queues[id].tokens.empty()) continue;
    const auto& expert = found->second[id];
    if (!expert) throw Unavailable("Expert " + std::to_string(id) + " is not held here.");
    queues[id].expert = &*expert, bytes += expert->bytes();
  }
  serve(cpu, queues, activation_, inputs.hidden, out);
  counters_.add(began, pairs_in(queues), bytes);
}

std::span<Queue> queue_up(Cpu& cpu, const Routed& inputs, size_t experts, int width,
                          Rows<float> out) {
  const auto& [hidden, ids, weights] = inputs;
  require(hidden.dims == width, "hidden must have the experts' width");
  require(ids.count == hidden.count && weights.count == ids.count && weights.dims == ids.dims,
          "ids and weights must both be [tokens, active]");
  const std::span<Queue> queues = empty_queues(experts);
  for (int t = 0; t < ids.count; ++t) {
    for (int slot = 0; slot < ids.dims; ++slot) {
      // Read once: a client that gave up on this request may be writing the next.
      const int32_t id = *static_cast<volatile int32_t*>(ids[t] + slot);
      if (id < 0) continue;
      require(size_t(id) < experts, "an expert id is out of range");
      queues[id].tokens.push_back(t);
      queues[id].weights.push_back(weights[t][slot]);
    }
  }
  clear(cpu, hidden, out);
  return queues;
}

size_t pairs_in(std::span<const Queue> queues) {
  size_t pairs = 0;
  for (const Queue& queue : queues) pairs += queue.tokens.size();
  return pairs;
}

void serve(Cpu& cpu, std::span<const Queue> queues, Activation activation, Rows<float> x,
           Rows<float> out, bool apart) {
  std::vector<Group> groups;
  size_t all_pairs = 0;
  for (const auto& [expert, results, tokens, weights] : queues) {
    if (tokens.empty() || !expert || !expert->gate.rows) continue;
    const int count = tokens.size(), size = group_size(count);
    all_pairs += count;
    for (int first = 0; first < count; first += size) {
      float* own = results ? results + size_t(first) * x.dims : nullptr;
      groups.push_back(
          {expert, &tokens[first], &weights[first], own, std::min(size, count - first)});
    }
  }
  if (groups.empty()) return;
  const SharedInputs shared(cpu, x, groups[0].expert->gate.format, all_pairs);
  const int wave_pairs = std::max(kWavePairs, kThreadPairs * cpu.threads.size());
  for (auto first = groups.begin(), end = first; first != groups.end(); first = end) {
    for (int pairs = 0; end != groups.end() && pairs < wave_pairs; ++end) pairs += end->count;
    Wave(cpu, {first, end}, shared, activation).add(x, out, apart);
  }
}

void add_results(Cpu& cpu, std::span<const Queue> queues, Rows<float> out) {
  constexpr int step = 4 * kPanelRows;
  cpu.threads.run_light(ceil_div(out.dims, step), pairs_in(queues) * step, [&](int task) {
    for (const auto& [expert, results, tokens, weights] : queues) {
      for (size_t t = 0; t < tokens.size() && expert->gate.rows; ++t) {
        for (int at = task * step; at < std::min(out.dims, (task + 1) * step); at += kPanelRows) {
          float* target = out[tokens[t]] + at;
          const auto* row = reinterpret_cast<const PanelRow*>(results + t * out.dims + at);
          cpu.kernels.accumulate(row, &weights[t], 1, &target);
        }
      }
    }
  });
}

void mlp(Cpu& cpu, const Expert& expert, Activation activation, Rows<float> x, Rows<float> out) {
  expert.check(x.dims);
  if (x.count <= kSlicedTokens && expert.gate.panels() < cpu.splitting_threads() / 2)
    return mlp_in_steps(cpu, expert, activation, x, out);
  const std::span<Queue> all = empty_queues(1);
  for (int t = 0; t < x.count; ++t) all[0].tokens.push_back(t);
  all[0].weights.assign(x.count, 1.f);
  all[0].expert = &expert;
  clear(cpu, x, out);
  serve(cpu, all, activation, x, out, true);
}

}  // namespace moeray

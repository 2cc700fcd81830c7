#include "transport/team.h"

#include <algorithm>

#include "core/futex.h"
#include "transport/wire.h"

namespace moeray {
namespace {

constexpr int kDecodeTokens = 64;  // larger batches take the other lane
constexpr int kPiecePairs = 512;   // bounds the memory for pairs that are computed apart

template <class T>
Rows<T> rows_from(Rows<T> rows, int first, int most) {
  return {rows[first], std::min(most, rows.count - first), rows.dims, rows.stride};
}

}  // namespace

void Team::TicketLock::lock() {
  const uint32_t ticket = next_ticket_++;
  for (uint32_t now; (now = serving_) != ticket;) sleep_while(serving_, now);
}

void Team::TicketLock::unlock() {
  if (++serving_ != next_ticket_) wake_all(serving_);
}

void Team::attach(Siblings siblings, bool share_cores, double timeout_seconds) {
  require(siblings[0].size() < workers_, "there are more siblings than slices");
  for (int i = 0; i < kLanes; ++i) {
    Lane& lane = lanes_[i];
    const std::lock_guard turn(lane.lock);
    lane.siblings.reset();
    if (workers_ == 1 || siblings[i].size() != workers_ - 1) continue;
    lane.slot_tokens = kMaxRequestTokens;
    for (const auto& peer : siblings[i]) {
      lane.slot_tokens = std::min(lane.slot_tokens, peer.slot.shape.tokens);
    }
    lane.siblings.emplace(cpu_.threads, 0, share_cores, timeout_seconds).attach(siblings[i]);
  }
}

void Team::compute(int layer, const Routed& inputs, bool apart, Rows<float> out) {
  Lane& lane = lanes_[inputs.hidden.count > kDecodeTokens];
  apart ? compute_apart(lane, layer, inputs, out) : add_slices(lane, layer, inputs, out);
}

void Team::add_slices(Lane& lane, int layer, const Routed& inputs, Rows<float> out) {
  const std::lock_guard turn(lane.lock);
  if (workers_ == 1) return shard_.compute(cpu_, layer, inputs, out);
  if (!lane.siblings) throw Unavailable("Some of its workers are not attached.");
  for (int first = 0; first < out.count; first += lane.slot_tokens) {
    const auto piece = [&](auto rows) { return rows_from(rows, first, lane.slot_tokens); };
    const Routed some{piece(inputs.hidden), piece(inputs.ids), piece(inputs.weights)};
    const Rows<float> ours = piece(out);
    const Rows<float> theirs{lane.theirs.take<float>(size_t(ours.count) * ours.dims), ours.count,
                             ours.dims, ours.dims};
    lane.siblings->submit(layer, some);
    shard_.compute(cpu_, layer, some, ours);
    lane.siblings->wait(theirs);
    cpu_.threads.run_light(ours.count, ours.dims, [&](int t) {
      std::transform(ours[t], ours[t] + ours.dims, theirs[t], ours[t], std::plus{});
    });
  }
}

// Each pair becomes a token with one expert.
void Team::compute_apart(Lane& lane, int layer, const Routed& inputs, Rows<float> out) {
  struct Pair {
    int id, token, row;
    float weight;
  };
  std::vector<Pair> pairs;
  for (int t = 0; t < inputs.ids.count; ++t) {
    for (int slot = 0; slot < inputs.ids.dims; ++slot) {
      const int id = inputs.ids[t][slot];
      if (id >= 0) pairs.push_back({id, t, int(pairs.size()), inputs.weights[t][slot]});
    }
  }
  std::ranges::stable_sort(pairs, {}, &Pair::id);  // so that few pieces read an expert's weights

  const RequestShape shape{out.dims, inputs.ids.dims};
  thread_local Scratch request, reply;
  for (size_t first = 0; first < pairs.size(); first += kPiecePairs) {
    const Pair* const piece = &pairs[first];
    const int count = std::min<size_t>(kPiecePairs, pairs.size() - first);
    const Routed some = shape.view(request.take<uint8_t>(shape.payload_bytes(count)), count);
    const Rows<float> rows{reply.take<float>(size_t(count) * out.dims), count, out.dims, out.dims};
    cpu_.threads.run_light(count, out.dims, [&](int i) {
      std::copy_n(inputs.hidden[piece[i].token], out.dims, some.hidden[i]);
      std::fill_n(some.weights[i], shape.active, piece[i].weight);
      std::fill_n(some.ids[i], shape.active, -1);
      some.ids[i][0] = piece[i].id;
    });
    add_slices(lane, layer, some, rows);
    cpu_.threads.run_light(count, out.dims,
                           [&](int i) { std::copy_n(rows[i], out.dims, out[piece[i].row]); });
  }
}

}  // namespace moeray

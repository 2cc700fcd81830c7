#include "recurrent/ring.h"

namespace moeray {

Ring::Ring(Rows<float> x, int reach, const Slots& slots, const SlotBatch& batch)
    : x_(x), reach_(reach), slots_(slots), batch_(batch), runs_(batch.runs(slots.count)) {
  require(size_t(x.count) == batch.positions.size() && slots.dims == x.dims,
          "x must be [tokens, the ring's dims]");
  require(reach >= 0 && slots.rows >= std::max(reach, kRewindTokens) + kRewindTokens,
          "a ring must hold what a token reaches, and 16 more");
}

void Ring::advance(Cpu& cpu) const {
  for (int token = 0; token < x_.count; ++token) {
    if (batch_.snapshots[token] >= 0) fill_snapshot(cpu, token);
  }
  std::vector<int> newest;
  for (const Run& run : runs_) {
    const int first = std::max(run.start, run.stop() - std::max(reach_, kRewindTokens));
    for (int position = first; position < run.stop(); ++position)
      newest.push_back(run.token_at(position));
  }
  cpu.threads.run_light(newest.size(), x_.dims, [&](int i) {
    const int t = newest[i];
    std::copy_n(x_[t], x_.dims, slots_.at(batch_.slots[t], batch_.positions[t] % slots_.rows));
  });
}

// A long ring is saved whole, so it must hold nothing of the slot's last owner.
void Ring::fill_snapshot(Cpu& cpu, int token) const {
  const int rows = reach_ > kRewindTokens ? slots_.rows : reach_;
  cpu.threads.run_light(rows, x_.dims, [&](int age) {
    const int position = batch_.positions[token] - age;
    float* row = slots_.at(batch_.snapshots[token], (position + slots_.rows) % slots_.rows);
    if (position < 0 || age >= reach_) return void(std::fill_n(row, x_.dims, 0.f));
    std::copy_n(at(run_of(token), position), x_.dims, row);
  });
}

void remember(Cpu& cpu, Rows<float> x, int reach, const Slots& ring, const SlotBatch& batch) {
  Ring(x, reach, ring, batch).advance(cpu);
}

}  // namespace moeray

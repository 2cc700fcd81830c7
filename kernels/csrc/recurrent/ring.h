// A sequence's latest rows: those of this step, and before them those in its slot.
#pragma once

#include <algorithm>

#include "recurrent/slots.h"

namespace moeray {

// In a slot, a position's row is position % rows. A token reads at most `reach` back.
class Ring {
 public:
  Ring(Rows<float> x, int reach, const Slots& slots, const SlotBatch& batch);

  const std::vector<Run>& runs() const { return runs_; }

  const Run& run_of(int token) const {
    return *(std::ranges::upper_bound(runs_, token, {}, &Run::first_token) - 1);
  }

  const float* at(const Run& run, int position) const {
    return position < run.start ? slots_.at(run.slot, position % slots_.rows)
                                : x_[run.token_at(position)];
  }

  // Fills the snapshots, and then puts the step's rows in their slots. `at` is void afterwards.
  void advance(Cpu& cpu) const;

 private:
  void fill_snapshot(Cpu& cpu, int token) const;

  Rows<float> x_;
  int reach_;
  Slots slots_;
  SlotBatch batch_;
  std::vector<Run> runs_;
};

void remember(Cpu& cpu, Rows<float> x, int reach, const Slots& ring, const SlotBatch& batch);

}  // namespace moeray

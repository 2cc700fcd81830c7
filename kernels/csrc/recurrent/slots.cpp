#include "recurrent/slots.h"

namespace moeray {

std::vector<Run> SlotBatch::runs(int slot_count) const {
  require(slots.size() == positions.size() && snapshots.size() == positions.size(),
          "each token needs a position, a slot and a snapshot's slot or -1");
  std::vector<Run> found;
  std::vector<bool> written(slot_count);
  const auto claim = [&](int slot) {
    require(slot >= 0 && slot < slot_count, "a slot is out of range");
    require(!written[slot], "a step may use a slot only once");
    written[slot] = true;
  };
  for (size_t t = 0; t < slots.size(); ++t) {
    if (t == 0 || slots[t] != slots[t - 1]) {
      claim(slots[t]);
      found.push_back({int(t), 0, positions[t], slots[t]});
    }
    require(positions[t] >= 0 && positions[t] == found.back().stop(),
            "a slot's positions must count up");
    ++found.back().tokens;
    if (snapshots[t] < 0) continue;
    require((positions[t] + 1) % kPageTokens == 0, "a snapshot must follow a whole page");
    claim(snapshots[t]);
  }
  return found;
}

}  // namespace moeray

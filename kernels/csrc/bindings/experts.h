// What the bindings of the mailbox and of the TCP channel share.
#pragma once

#include "bindings/device.h"
#include "paging/pager.h"
#include "transport/mailbox.h"

namespace moeray {

inline Held<Routed> routed_of(nb::object hidden, nb::object ids, nb::object weights) {
  return {{rows_of<const float>(hidden).view, rows_of<const int32_t>(ids).view,
           rows_of<const float>(weights).view},
          nb::make_tuple(hidden, ids, weights)};
}

// From [(slot, file, whatever owns them), ...].
inline std::vector<MailboxClient::Peer> peers_of(nb::handle slots_and_files) {
  std::vector<MailboxClient::Peer> peers;
  for (nb::handle pair : slots_and_files) {
    peers.push_back({nb::cast<Slot>(pair[0]), nb::cast<int>(pair[1])});
  }
  return peers;
}

// Keeps alive the matrices that it holds, and only those.
struct OwningShard : Shard {
  OwningShard(int width, nb::dict layers, nb::handle activation);

  void replace(nb::dict layers);

  nb::object matrices;
};

struct OwningPager : Pager {
  void compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out);

  nb::object report;  // is told why a read failed, since a mailbox passes on only that it did
  nb::object kept;    // what its views point into
};

template <class Experts>
void compute(Experts& experts, Device& device, int layer, nb::object hidden, nb::object ids,
             nb::object weights, nb::object out) {
  device.perform(
      [&experts, layer, self = nb::find(experts)](Cpu& cpu, const Routed& inputs, Rows<float> sum) {
        experts.compute(cpu, layer, inputs, sum);
      },
      routed_of(hidden, ids, weights), rows_of(out));
}

inline nb::tuple tuple_of(const Shard::Counters& counters) {
  const auto& [calls, pairs, nanoseconds, bytes] = counters;
  return nb::make_tuple(calls.load(), pairs.load(), nanoseconds * 1e-9, bytes.load());
}

void bind_hosts(nb::module_& m);
void bind_paging(nb::module_& m);

}  // namespace moeray

// What the bindings of the mailbox and of the TCP channel share.
#pragma once

#include "bindings/device.h"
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

void bind_hosts(nb::module_& m);

}  // namespace moeray

// Both ends of the TCP channel to expert hosts.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/experts.h"
#include "transport/session.h"
#include "transport/tcp_client.h"

namespace moeray {
namespace {

using Object = nb::object;

struct OwningTeam : Team {
  using Team::Team;

  Object mailboxes;
};

void bind_server(nb::module_& m) {
  nb::class_<OwningTeam>(m, "Team")
      .def(nb::init<Device&, const OwningShard&, int>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>())
      .def("attach", [](OwningTeam& team, nb::list lanes, bool share_cores, double timeout) {
        Team::Siblings siblings{peers_of(lanes[0]), peers_of(lanes[1])};
        {
          const nb::gil_scoped_release released;
          team.attach(std::move(siblings), share_cores, timeout);
        }
        team.mailboxes = lanes;
      });
  nb::class_<Session>(m, "Session")
      .def(nb::init<int, OwningTeam&, RequestShape, bool, double>(), nb::keep_alive<1, 3>())
      .def_prop_ro("ended", &Session::ended)
      .def("close", &Session::close, nb::call_guard<nb::gil_scoped_release>());
}

// On a device, where it may be recorded; or at once, if there is none.
template <class Operation, class Argument>
void perform_on(Device* device, Operation operation, Held<Argument> argument) {
  if (device) {
    return device->perform([=](Cpu& cpu, const Argument& view) { operation(&cpu.threads, view); },
                           argument);
  }
  const nb::gil_scoped_release released;
  operation(nullptr, argument.view);
}

// The last owner may be a native thread, which must not need Python's lock to let go.
struct SharedLink {
  std::shared_ptr<Link> link;
};

void bind_client(nb::module_& m) {
  nb::class_<SharedLink>(m, "Link")
      .def(nb::new_([](const std::string& name, double silence_seconds) {
        return SharedLink{std::make_shared<Link>(name, silence_seconds)};
      }))
      .def("connect", [](SharedLink& self, int socket,
                         bool shares_cores) { self.link->connect(socket, shares_cores); })
      .def("fail", [](SharedLink& self, const std::string& reason) { self.link->fail(reason); })
      .def_prop_ro("failing", [](SharedLink& self) { return self.link->failing(); })
      .def_prop_ro("failure", [](SharedLink& self) { return self.link->failure(); });
  nb::class_<TcpClient>(m, "TcpClient", nb::is_weak_referenceable())
      .def(nb::init<RequestShape, bool>())
      .def("follow",
           [](TcpClient& client, std::vector<SharedLink> shared,
              std::vector<std::vector<int>> holders) {
             std::vector<std::shared_ptr<Link>> links;
             for (const SharedLink& each : shared) links.push_back(each.link);
             const nb::gil_scoped_release released;
             client.follow(std::move(links), std::move(holders));
           })
      .def("counters",
           [](const TcpClient& client) {
             const auto& [calls, sent, received, waited, transport] = client.counters();
             return std::vector<double>{calls, sent, received, waited, transport};
           })
      .def(
          "submit",
          [](TcpClient& client, Device* device, int layer, Object hidden, Object ids,
             Object weights, bool behind) {
            const auto submit = [&client, layer, behind, self = nb::find(client)](
                                    ThreadPool* threads, const Routed& inputs) {
              client.submit(threads, layer, inputs, behind);
            };
            perform_on(device, submit, routed_of(hidden, ids, weights));
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def(
          "wait",
          [](TcpClient& client, Device* device, Object out) {
            const auto wait = [&client, self = nb::find(client)](ThreadPool* threads,
                                                                 Rows<float> sum) {
              client.wait(threads, sum);
            };
            perform_on(device, wait, rows_of(out));
          },
          nb::arg().none(), nb::arg());
}

}  // namespace

void bind_hosts(nb::module_& m) {
  m.attr("HEADER_BYTES") = kHeaderBytes;
  m.attr("MAX_REQUEST_TOKENS") = kMaxRequestTokens;
  nb::class_<RequestShape>(m, "RequestShape").def(nb::init<uint16_t, uint16_t>());
  bind_server(m);
  bind_client(m);
}

}  // namespace moeray

// Routed experts, and the mailbox that reaches them.
#include "bindings/experts.h"

#include "transport/tcp_client.h"

namespace moeray {
namespace {

using Object = nb::object;

// From {layer: [(gate, up, down) or None, ...]}, which must not change. Biases may follow down.
Shard::Layers layers_of(nb::dict layers) {
  Shard::Layers viewed;
  for (auto [layer, experts] : layers) {
    auto& held = viewed[nb::cast<int>(layer)];
    for (nb::handle parts : experts) {
      auto& expert = held.emplace_back();
      if (parts.is_none()) continue;
      expert = {matrix_of(parts[0]).view, matrix_of(parts[1]).view, matrix_of(parts[2]).view};
      if (nb::len(parts) > 3) expert->biases = rows_of<const float>(parts[3]).view;
    }
  }
  return viewed;
}

Slot slot_of(Object memory, const SlotShape& shape) {
  const auto bytes = checked<uint8_t, 1>(memory);
  require(bytes.size() == shape.bytes() && uintptr_t(bytes.data()) % alignof(SlotHeader) == 0,
          "a slot's memory must be aligned and of its size");
  return {bytes.data(), shape};
}

// The call that it waits for at its end may need Python.
struct Server {
  std::optional<SlotServer> running;

  ~Server() {
    const nb::gil_scoped_release released;
    running.reset();
  }
};

template <class Experts>
void serve(Server* self, Slot slot, uint32_t placement, Device& device, Experts& experts) {
  const auto compute = [&](int layer, const Routed& in, Rows<float> out) {
    experts.compute(device, layer, in, out);
  };
  (new (self) Server)->running.emplace(slot, placement, device, compute);
}

struct Client : MailboxClient {
  Client(Device& device, uint32_t placement, bool shares_cores, double timeout)
      : MailboxClient(device.threads, placement, shares_cores, timeout), device(device) {}

  Device& device;
  Object memory;
};

template <class Error>
void raise_as(Object type) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          PyErr_SetString(static_cast<PyObject*>(type), error.what());
        }
      },
      type.release().ptr());
}

void bind_mailbox(nb::module_& m) {
  m.def("raise_when_unavailable", raise_as<Unavailable>);
  m.def("raise_when_unreadable", raise_as<Unreadable>);
  m.def("server_lives", server_lives);
  nb::class_<SlotShape>(m, "SlotShape")
      .def(nb::init<uint16_t, uint16_t, uint16_t>())
      .def_ro("tokens", &SlotShape::tokens)
      .def_ro("width", &SlotShape::width)
      .def_ro("active", &SlotShape::active)
      .def_prop_ro("ids_at", &SlotShape::ids_at)
      .def_prop_ro("weights_at", &SlotShape::weights_at)
      .def_prop_ro("hidden_at", &SlotShape::hidden_at)
      .def_prop_ro("out_at", &SlotShape::out_at)
      .def_prop_ro("bytes", &SlotShape::bytes);
  nb::class_<Slot>(m, "Slot")
      .def(nb::new_(&slot_of), nb::keep_alive<0, 2>())
      .def("ring", &Slot::ring)
      .def("set_polled", [](const Slot& slot, bool polled) {
        slot.header().polled = polled;
        if (polled) slot.ring();
      });
  nb::class_<Server>(m, "SlotServer")
      .def("__init__", &serve<OwningPager>, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>())
      .def("__init__", &serve<OwningShard>, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>())
      .def("__init__", &serve<TcpClient>, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>());
  nb::class_<Client>(m, "MailboxClient")
      .def(nb::init<Device&, uint32_t, bool, double>(), nb::keep_alive<1, 2>())
      .def_prop_ro("calls", &Client::calls)
      .def_prop_ro("wait_seconds", &Client::wait_seconds)
      .def_prop_ro("transport_seconds", &Client::transport_seconds)
      .def("attach",
           [](Client& client, nb::list slots_and_files, nb::list neighbours) {
             auto peers = peers_of(slots_and_files);
             for (size_t i = 0; i < peers.size(); ++i)
               peers[i].neighbour = nb::cast<bool>(neighbours[i]);
             client.attach(std::move(peers));
             client.memory = slots_and_files;
           })
      .def("submit",
           [](Client& client, int layer, Object hidden, Object ids, Object weights) {
             client.device.perform(
                 [&client, layer, self = nb::find(client)](Cpu&, const Routed& inputs) {
                   client.submit(layer, inputs);
                 },
                 routed_of(hidden, ids, weights));
           })
      .def("wait", [](Client& client, Object out) {
        client.device.perform(
            [&client, self = nb::find(client)](Cpu&, Rows<float> sum) { client.wait(sum); },
            rows_of(out));
      });
}

}  // namespace

OwningShard::OwningShard(int width, nb::dict layers, nb::handle activation)
    : Shard(width, layers_of(layers), activation_of(activation)), matrices(layers) {}

void OwningShard::replace(nb::dict layers) {
  Layers viewed = layers_of(layers);
  {
    const nb::gil_scoped_release released;
    hold(std::move(viewed));
  }
  matrices = layers;
}

void bind_experts(nb::module_& m) {
  nb::class_<OwningShard>(m, "Shard")
      .def(nb::init<int, nb::dict, nb::handle>())
      .def("hold", &OwningShard::replace)
      .def("counters", [](const OwningShard& shard) { return tuple_of(shard.counters()); })
      .def("compute", compute<OwningShard>);
  bind_paging(m);
  bind_mailbox(m);
  bind_hosts(m);
}

}  // namespace moeray

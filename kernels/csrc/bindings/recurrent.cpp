// The operations of kernels/ops.py for recurrent layers and gates.
#include "bindings/device.h"
#include "recurrent/compressor.h"
#include "recurrent/convolution.h"
#include "recurrent/delta_rule.h"
#include "recurrent/ring.h"
#include "tokenwise/gates.h"
#include "tokenwise/streams.h"

namespace moeray {
namespace {

using Object = nb::object;

// From a kernels.ops.DeltaState.
Held<DeltaState> delta_state_of(Object state) {
  const auto part = [&](const char* name) { return slots_of(state.attr(name)).view; };
  return {{part("matrices"), part("folded"), part("log")}, state};
}

// From a kernels.ops.DeltaInputs.
Held<DeltaInputs> delta_inputs_of(Object x) {
  const auto heads = [&](const char* name) { return heads_of(x.attr(name)).view; };
  const auto rows = [&](const char* name) { return rows_of<const float>(x.attr(name)).view; };
  const auto list = [&](const char* name) { return list_of<float>(x.attr(name)).view; };
  return {{heads("queries"), heads("keys"), heads("values"), rows("rates"), rows("decays"),
           list("decay_scales"), list("decay_biases"), nb::cast<bool>(x.attr("tiled")),
           nb::cast<float>(x.attr("decay_floor"))},
          x};
}

// From a kernels.ops.StreamWeighing.
Held<StreamWeighing> weighing_of(Object how) {
  const auto list = [&](const char* name) { return list_of<float>(how.attr(name)).view; };
  const auto number = [&](const char* name) { return nb::cast<float>(how.attr(name)); };
  return {{list("scales"), list("biases"), nb::cast<int>(how.attr("rounds")), number("eps"),
           number("norm_eps")},
          how};
}

}  // namespace

void bind_recurrent(nb::module_& m) {
  m.def("convolve", [](Device& d, Object x, Object taps, int dilation, bool silu, Object history,
                       Object batch, Object out) {
    d.perform(convolve, rows_of<const float>(x), rows_of<const float>(taps), dilation, silu,
              slots_of(history), slot_batch_of(batch), rows_of(out));
  });
  m.def("remember", [](Device& d, Object x, int reach, Object ring, Object batch) {
    d.perform(remember, rows_of<const float>(x), reach, slots_of(ring), slot_batch_of(batch));
  });
  m.def("compress",
        [](Device& d, Object x, Object biases, Object history, Object batch, Object out) {
          d.perform(compress, rows_of<const float>(x), rows_of<const float>(biases),
                    slots_of(history), slot_batch_of(batch), rows_of(out));
        });
  m.def("delta_rule", [](Device& d, Object x, Object state, Object batch, Object out) {
    d.perform(delta_rule, delta_inputs_of(x), delta_state_of(state), slot_batch_of(batch),
              heads_of(out));
  });
  m.def("gate", [](Device& d, Object gates, bool silu, Object x) {
    d.perform(gate, rows_of<const float>(gates), silu, rows_of(x));
  });
  m.def("gelu", [](Device& d, Object x, bool exact) { d.perform(gelu, rows_of(x), exact); });
  m.def("gate_by_dot", [](Device& d, Object hidden, Object weight, Object x) {
    d.perform(gate_by_dot, rows_of<const float>(hidden), list_of<float>(weight), rows_of(x));
  });
  m.def("gate_by_match", [](Device& d, Object keys, Object queries, Object value, Object out) {
    d.perform(gate_by_match, heads_of(keys), heads_of(queries), rows_of<const float>(value),
              heads_of(out));
  });
  m.def("sum_streams", [](Device& d, Object streams, Object out) {
    d.perform(sum_streams, heads_of(streams), rows_of(out));
  });
  m.def("weigh_streams", [](Device& d, Object streams, Object products, Object how, Object out) {
    d.perform(weigh_streams, heads_of(streams), heads_of(products), weighing_of(how), rows_of(out));
  });
  m.def("read_streams", [](Device& d, Object streams, Object reads, Object mixes, Object out) {
    d.perform(read_streams, heads_of(streams), rows_of<const float>(reads),
              rows_of<const float>(mixes), rows_of(out));
  });
  m.def("add_to_streams", [](Device& d, Object x, Object gates, Object streams) {
    d.perform(add_to_streams, rows_of<const float>(x), rows_of<const float>(gates),
              heads_of(streams));
  });
}

}  // namespace moeray

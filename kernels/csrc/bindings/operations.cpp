// The operations of kernels/ops.py.
#include <nanobind/stl/string.h>

#include "attention/latent.h"
#include "bindings/device.h"
#include "tokenwise/tokenwise.h"
#include "weights/experts.h"
#include "weights/projections.h"

namespace moeray {
namespace {

using Object = nb::object;

Router router_of(nb::handle router) {
  const auto number = [&](const char* name) { return nb::cast<int>(router.attr(name)); };
  const auto scoring = nb::cast<std::string>(router.attr("scoring"));
  const std::string kinds[] = {"softmax", "sigmoid", "sqrtsoftplus"};  // as Router numbers them
  const auto* kind = std::ranges::find(kinds, scoring);
  require(kind != std::end(kinds), "scoring must be softmax, sigmoid or sqrtsoftplus");
  return {Router::Scoring(kind - kinds),
          nb::cast<bool>(router.attr("normalize")),
          nb::cast<float>(router.attr("scale")),
          number("groups"),
          number("kept_groups"),
          number("group_best")};
}

Held<std::vector<Projection>> projections_of(nb::args pairs) {
  std::vector<Projection> projections;
  for (nb::handle pair : pairs)
    projections.push_back({matrix_of(pair[0]).view, rows_of(pair[1]).view});
  return {projections, pairs};
}

}  // namespace

void bind_operations(nb::module_& m) {
  m.def("embed", [](Device& d, Object table, Object tokens, float scale, Object out) {
    d.perform(embed, matrix_of(table), list_of<int32_t>(tokens), scale, rows_of(out));
  });
  m.def("gather", [](Device& d, Object x, Object rows, Object out) {
    d.perform(gather, rows_of<const float>(x), list_of<int32_t>(rows), rows_of(out));
  });
  m.def("copy", [](Device& d, Object x, Object out) {
    d.perform(copy, rows_of<const float>(x), rows_of(out));
  });
  m.def("add", [](Device& d, Object x, float scale, Object out) {
    d.perform(add, rows_of<const float>(x), scale, rows_of(out));
  });
  m.def("add_bias", [](Device& d, Object bias, Object out) {
    d.perform(add_bias, list_of<float>(bias), rows_of(out));
  });
  m.def("rms_norm", [](Device& d, Object x, Object weight, float eps, Object out) {
    d.perform(rms_norm, rows_of<const float>(x), list_of<float>(weight), eps, rows_of(out));
  });
  m.def("project", [](Device& d, Object x, nb::args pairs) {
    d.perform(project, rows_of<const float>(x), projections_of(pairs));
  });
  m.def("project_groups", [](Device& d, Object x, Object matrix, Object out) {
    d.perform(project_groups, heads_of(x), matrix_of(matrix), heads_of(out));
  });
  m.def("mlp", [](Device& d, Object x, Object gate, Object up, Object down, Object activation,
                  Object out) {
    const Held<Expert> expert{{matrix_of(gate).view, matrix_of(up).view, matrix_of(down).view},
                              nb::make_tuple(gate, up, down)};
    d.perform(mlp, expert, activation_of(activation), rows_of<const float>(x), rows_of(out));
  });
  m.def("route",
        [](Device& d, Object logits, Object bias, Object router, Object ids, Object weights) {
          d.perform(route, rows_of<const float>(logits), list_of<float>(bias), router_of(router),
                    rows_of<int32_t>(ids), rows_of(weights));
        });
  m.def("route_by_token", [](Device& d, Object logits, Object table, Object tokens, Object router,
                             Object ids, Object weights) {
    d.perform(route_by_token, rows_of<const float>(logits), rows_of<const float>(table),
              list_of<int32_t>(tokens), router_of(router), rows_of<int32_t>(ids), rows_of(weights));
  });
  m.def("add_rows", [](Device& d, Object table, Object ids, Object weights, Object out) {
    d.perform(add_rows, rows_of<const float>(table), rows_of<const int32_t>(ids),
              rows_of<const float>(weights), rows_of(out));
  });
  m.def("defer", [](Device& d, Object weights, int count, Object ids, Object late) {
    d.perform(defer, rows_of<const float>(weights), count, rows_of<int32_t>(ids),
              rows_of<int32_t>(late));
  });
  m.def("rotate", [](Device& d, Object x, Object cos_sin, bool adjacent_pairs) {
    d.perform(rotate, heads_of(x), rows_of<const float>(cos_sin), adjacent_pairs);
  });
  m.def("store", [](Device& d, Object x, Object batch, Object cache) {
    d.perform(store, rows_of<const float>(x), batch_of(batch), cache_of(cache));
  });
  m.def(
      "attend_grouped",
      [](Device& d, Object queries, Object cache, Object batch, float scale, Object out,
         Object sinks) {
        d.perform(attend_grouped, heads_of(queries), cache_of(cache), batch_of(batch), scale,
                  heads_of(out), unless_none(sinks, list_of<float>));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg("sinks") = nb::none());
  m.def("attend_all",
        [](Device& d, Object queries, Object cache, int length, float scale, Object out) {
          d.perform(attend_all, heads_of(queries), cache_of(cache), length, scale, heads_of(out));
        });
  m.def("attend_latent", [](Device& d, Object queries, Object up, Object cache, Object batch,
                            float scale, Object out) {
    d.perform(attend_latent, heads_of(queries), up_projections_of(up), cache_of(cache),
              batch_of(batch), scale, heads_of(out));
  });
}

}  // namespace moeray

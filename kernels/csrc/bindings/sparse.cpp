// The operations of kernels/ops.py for attention that sees only some positions.
#include "attention/indexer.h"
#include "attention/latent.h"
#include "attention/window.h"
#include "bindings/device.h"

namespace moeray {
namespace {

using Object = nb::object;

// Each is from the class of its name in kernels/ops.py.
Held<Blocks> blocks_of(Object blocks) {
  return {{rows_of<int32_t>(blocks.attr("chosen")).view, nb::cast<int>(blocks.attr("size"))},
          blocks};
}

Held<SlidingWindow> window_of(Object window) {
  return {{rows_of<const float>(window.attr("rows")).view, slots_of(window.attr("ring")).view,
           nb::cast<int>(window.attr("size")), nb::cast<int>(window.attr("first"))},
          window};
}

Held<CompressedRows> compressed_of(Object rows) {
  return {{cache_of(rows.attr("cache")).view, nb::cast<int>(rows.attr("group")),
           unless_none(rows.attr("chosen"), rows_of<const int32_t>).view},
          rows};
}

}  // namespace

void bind_sparse(nb::module_& m) {
  m.def("layer_norm", [](Device& d, Object x, Object weight, Object bias, float eps, Object out) {
    d.perform(layer_norm, rows_of<const float>(x), list_of<float>(weight), list_of<float>(bias),
              eps, rows_of(out));
  });
  m.def("choose",
        [](Device& d, Object queries, Object weights, Object cache, Object batch, Object chosen) {
          d.perform(choose, heads_of(queries), rows_of<const float>(weights), cache_of(cache),
                    batch_of(batch), rows_of<int32_t>(chosen));
        });
  m.def(
      "choose_rows",
      [](Device& d, Object queries, Object weights, Object cache, Object batch, Object chosen,
         Object among) {
        d.perform(choose_rows, heads_of(queries), rows_of<const float>(weights), cache_of(cache),
                  batch_of(batch), rows_of<int32_t>(chosen), unless_none(among, blocks_of));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg("among") = nb::none());
  m.def("choose_blocks",
        [](Device& d, Object queries, Object weights, Object cache, Object batch, Object blocks) {
          d.perform(choose_blocks, heads_of(queries), rows_of<const float>(weights),
                    cache_of(cache), batch_of(batch), blocks_of(blocks));
        });
  m.def(
      "attend_window",
      [](Device& d, Object queries, Object window, Object batch, Object sinks, float scale,
         Object out, Object compressed) {
        d.perform(attend_window, heads_of(queries), window_of(window),
                  unless_none(compressed, compressed_of), batch_of(batch), slot_batch_of(batch),
                  list_of<float>(sinks), scale, heads_of(out));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
      nb::arg("compressed") = nb::none());
  m.def("attend_groups", [](Device& d, Object queries, Object cache, Object batch, Object chosen,
                            int group, float scale, Object out) {
    d.perform(attend_groups, heads_of(queries), cache_of(cache), batch_of(batch),
              rows_of<const int32_t>(chosen), group, scale, heads_of(out));
  });
  m.def("attend_sparse", [](Device& d, Object queries, Object up, Object cache, Object batch,
                            Object chosen, int group, float scale, Object out) {
    d.perform(attend_sparse, heads_of(queries), up_projections_of(up), cache_of(cache),
              batch_of(batch), rows_of<const int32_t>(chosen), group, scale, heads_of(out));
  });
}

}  // namespace moeray

// The operations of kernels/ops.py that only sparse attention uses.
#include "attention/indexer.h"
#include "attention/latent.h"
#include "bindings/device.h"

namespace moeray {

void bind_sparse(nb::module_& m) {
  using Object = nb::object;
  m.def("layer_norm", [](Device& d, Object x, Object weight, Object bias, float eps, Object out) {
    d.perform(layer_norm, rows_of<const float>(x), list_of<float>(weight), list_of<float>(bias),
              eps, rows_of(out));
  });
  m.def("choose",
        [](Device& d, Object queries, Object weights, Object cache, Object batch, Object chosen) {
          d.perform(choose, heads_of(queries), rows_of<const float>(weights), cache_of(cache),
                    batch_of(batch), rows_of<int32_t>(chosen));
        });
  m.def("attend_groups", [](Device& d, Object queries, Object cache, Object batch, Object chosen,
                            int group, float scale, Object out) {
    d.perform(attend_groups, heads_of(queries), cache_of(cache), batch_of(batch),
              rows_of<const int32_t>(chosen), group, scale, heads_of(out));
  });
  m.def("attend_sparse", [](Device& d, Object queries, Object up, Object cache, Object batch,
                            Object chosen, float scale, Object out) {
    d.perform(attend_sparse, heads_of(queries), up_projections_of(up), cache_of(cache),
              batch_of(batch), rows_of<const int32_t>(chosen), scale, heads_of(out));
  });
}

}  // namespace moeray

// Experts that are read from the checkpoint as they are chosen.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/experts.h"
#include "weights/types.h"

namespace moeray {
namespace {

using Object = nb::object;

uint8_t* start_of(nb::handle memory) { return checked<uint8_t, 1>(memory).data(); }

// From (file or None, offset, type, row bytes, first column, whole, format, rows, columns).
StoredPart part_of(nb::handle fields) {
  const auto number = [&](int i) { return nb::cast<int>(fields[i]); };
  return {nb::cast<const File*>(fields[0]),
          nb::cast<int64_t>(fields[1]),
          type_named(nb::cast<std::string>(fields[2])),
          number(3),
          number(4),
          nb::cast<bool>(fields[5]),
          {nullptr, format_of(fields[6]), number(7), number(8)}};
}

// From {layer: (uses, [(parts, biases or None, stored bytes, place or None), ...])}.
std::map<int, Pager::Layer> layers_of(nb::dict layers) {
  std::map<int, Pager::Layer> viewed;
  for (auto [index, fields] : layers) {
    const auto uses = checked<double, 1>(fields[0]);
    require(uses.size() == nb::len(nb::handle(fields[1])), "each expert needs a count of its uses");
    Pager::Layer& layer = viewed[nb::cast<int>(index)];
    layer.uses = uses.data();
    for (nb::handle own : fields[1]) {
      const Object parts = own[0], place = own[3];
      layer.experts.push_back({{part_of(parts[0]), part_of(parts[1]), part_of(parts[2])},
                               unless_none(own[1], rows_of<const float>).view,
                               nb::cast<size_t>(own[2]),
                               place.is_none() ? nullptr : start_of(place),
                               !place.is_none()});
    }
  }
  return viewed;
}

Pager::Join joining_by(nb::handle join) {
  return [join](const Pager::Piece& piece, Rows<uint8_t> out) {
    const nb::gil_scoped_acquire acquired;
    nb::ndarray<nb::numpy, uint8_t> view(out.data, {size_t(out.count), size_t(out.dims)});
    try {
      join(piece.layer, piece.id, piece.part, piece.first_row, view.cast(nb::rv_policy::reference));
    } catch (const nb::python_error& error) {
      throw Unreadable(nb::str(error.value()).c_str());
    }
  };
}

// Python ends its turn by dropping it. The reads that it then waits for may need Python.
struct Turn {
  std::optional<Pager::Fetch> fetch;

  ~Turn() {
    const nb::gil_scoped_release released;
    fetch.reset();
  }
};

void bind_disk(nb::module_& m) {
  nb::class_<File>(m, "File")
      .def(nb::init<std::string, int, int, int64_t, int64_t>())
      .def("read", [](const File& file, int64_t offset, size_t bytes, bool directly, Object into) {
        const auto buffer = checked<uint8_t, 1>(into);
        const nb::gil_scoped_release released;
        return file.read(offset, bytes, directly, {buffer.data(), buffer.size()}) - buffer.data();
      });
  nb::class_<Readers>(m, "Readers")
      .def(
          "__init__",
          [](Readers* self, int count, const std::vector<int>& cpus, Object buffers) {
            new (self) Readers(count, cpus, rows_of<uint8_t>(buffers).view);
          },
          nb::keep_alive<1, 4>())
      .def("pass_over", [](Readers& readers, const File& file, const std::vector<int64_t>& offsets,
                           size_t bytes) {
        const nb::gil_scoped_release released;
        Readers::Reading reading(readers, offsets.size(), [&](int i, std::span<uint8_t> buffer) {
          return file.read(offsets[i], bytes, true, buffer);
        });
        for (size_t i = 0; i < offsets.size(); ++i) reading.take();
      });
}

}  // namespace

void OwningPager::compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out) try {
  Pager::compute(cpu, layer, inputs, out);
} catch (const Unreadable& error) {
  const nb::gil_scoped_acquire acquired;
  report(error.what());
  throw;
}

void bind_paging(nb::module_& m) {
  bind_disk(m);
  nb::class_<OwningPager>(m, "Pager")
      .def("__init__",
           [](OwningPager* self, int width, Object activation, double half_life, int wave_pairs,
              Object spare, nb::dict layers, Readers& readers, Object join, Object report) {
             const Pager::Settings settings{width, activation_of(activation), half_life, wave_pairs,
                                            start_of(spare)};
             new (self) OwningPager{{settings, layers_of(layers), readers, joining_by(join)},
                                    report,
                                    nb::make_tuple(spare, layers, join, nb::find(readers))};
           })
      .def("open", &OwningPager::open)
      .def("counters", [](const OwningPager& pager) { return tuple_of(pager.counters()); })
      .def("paging_counters",
           [](const OwningPager& pager) {
             const Pager::Counters& c = pager.counters();
             return nb::make_tuple(c.hits.load(), c.misses.load(), c.disk_bytes.load());
           })
      .def("compute", compute<OwningPager>);
  nb::class_<Turn>(m, "Fetch")
      .def(
          "__init__",
          [](Turn* self, OwningPager& pager, int layer, const std::vector<int32_t>& ids) {
            const nb::gil_scoped_release released;
            (new (self) Turn)->fetch.emplace(pager, layer, ids);
          },
          nb::keep_alive<1, 2>())
      .def_prop_ro("missing", [](const Turn& turn) { return turn.fetch->missing(); })
      .def("bring", [](Turn& turn, Device& device, int id) {
        Expert expert;
        const std::function<void()> work = [&] { expert = turn.fetch->bring(device, id); };
        std::ranges::count(turn.fetch->missing(), id) ? device.run({&work, 1}) : work();
        return uintptr_t(expert.gate.data);
      });
}

}  // namespace moeray

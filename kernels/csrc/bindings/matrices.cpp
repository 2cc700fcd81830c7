#include <nanobind/stl/string.h>

#include <algorithm>

#include "bindings/device.h"
#include "weights/pack.h"
#include "weights/table.h"
#include "weights/types.h"
#include "weights/unpack.h"

namespace moeray {
namespace {

nb::tuple describe(Table table, int entries) {
  nb::list values;
  for (int i = 0; table != Table::kNone && i < entries; ++i) values.append(kTables[int(table)][i]);
  return nb::tuple(values);
}

nb::dict describe(const Layout& l) {
  constexpr const char* kinds[] = {"integer", "f32", "f16", "bf16", "fp8"};
  constexpr const char* subs[] = {"none", "bytes", "nibbles", "indexed", "float8"};
  constexpr const char* entries[] = {"none", "codebook", "pairs", "trellis"};
  nb::dict fields;
  fields["kind"] = kinds[int(l.kind)];
  fields["entries"] = entries[int(l.entries)];
  fields["low_bits"] = l.low_bits;
  fields["high_bits"] = l.high_bits;
  fields["index_bits"] = l.index_bits;
  fields["entry_columns"] = l.entry_columns;
  fields["group"] = l.group;
  fields["block"] = l.block;
  fields["zero"] = l.zero;
  fields["has_min"] = l.has_min;
  fields["subs"] = subs[int(l.subs)];
  fields["sub_table"] = describe(l.sub_table, 16);
  fields["table"] = describe(l.table, sizeof kTables[0]);
  fields["shift"] = l.shift;
  fields["d_kind"] = kinds[int(l.d_kind)];
  fields["divisor"] = l.divisor;
  fields["block_bytes"] = l.block_bytes();
  fields["indices_at"] = l.indices_at();
  fields["subs_at"] = l.subs_at();
  fields["shifts_at"] = l.shifts_at();
  fields["d_at"] = l.d_at();
  return fields;
}

nb::dict describe(const Type& type) {
  nb::dict fields;
  fields["gguf_id"] = type.gguf_id;
  fields["format"] = type.format;
  fields["block_bytes"] = type.block_bytes;
  fields["row_scale_bytes"] = type.row_scale_bytes;
  fields["interleaved_rows"] = type.interleaved_rows;
  return fields;
}

void set_codebook(nb::handle format, nb::object array) {
  const auto entries = list_of<uint32_t>(array).view;
  require(entries.size() <= kCodebookEntries, "a codebook has at most 4096 entries");
  const int index = format_of(format), shift = kFormats[index].layout.fold_shift();
  std::ranges::copy(entries, codebooks[index]);
  std::ranges::transform(entries, folded_codebooks[index],
                         [shift](uint32_t entry) -> uint16_t { return entry | entry >> shift; });
}

struct Packing {
  Rows<uint8_t> source;
  int first_column, columns;
  Packer pack_panel;
  Rows<uint8_t> panels;
};

// From (type, stored rows, first column, matrix).
Packing packing_of(nb::handle fields) {
  const int index = type_named(nb::cast<std::string>(fields[0])), first = nb::cast<int>(fields[2]);
  require(index >= 0, "there is no reader for this type");
  const Type& type = kTypes[index];
  const auto source = rows_of<const uint8_t>(fields[1]).view;
  const Matrix matrix = matrix_of(fields[3]).view;
  const int block = type.layout().block, bytes = source.dims - type.row_scale_bytes;
  require(source.count == matrix.rows && first >= 0 && first % block == 0 &&
              bytes % type.block_bytes == 0 &&
              int64_t{bytes} / type.block_bytes * block >= int64_t{first} + matrix.columns,
          "the stored rows do not have the matrix's size");
  require(type.interleaved_rows == 1 || source.count == 0 ||
              (source.count % type.interleaved_rows == 0 && source.stride == source.dims),
          "interleaved rows must come together");
  return {source, first, matrix.columns, packer(index, matrix.format),
          rows_of<uint8_t>(fields[3].attr("panels")).view};
}

// Without a device, on the calling thread.
void pack(Device* device, nb::list all) {
  constexpr uintptr_t kHugePage = 2 << 20;
  std::vector<Packing> packings;
  std::vector<std::pair<int, int>> panels;
  std::vector<uint8_t*> pages;
  for (nb::handle fields : all) {
    const Rows<uint8_t> own = packings.emplace_back(packing_of(fields)).panels;
    for (int panel = 0; panel < own.count; ++panel) panels.emplace_back(packings.size() - 1, panel);
    const uintptr_t end = uintptr_t(own.data) + size_t(own.count) * own.dims;
    for (auto at = uintptr_t(own.data); at < end; at += kHugePage - at % kHugePage)
      pages.push_back(reinterpret_cast<uint8_t*>(at));
  }
  const auto task = [&](int index) {
    const auto& [source, first, columns, pack_panel, out] = packings[panels[index].first];
    const int panel = panels[index].second, row = panel * kPanelRows;
    pack_panel({source[row], std::min(kPanelRows, source.count - row), source.dims, source.stride},
               first, columns, out[panel]);
  };
  const std::function<void()> work = [&] {
    // Threads that met in a new page would each have the kernel clear one, and all but one in vain.
    device->threads.run(pages.size(), [&](int page) { *pages[page] = 0; });
    device->threads.run(panels.size(), task);
  };
  if (device) return device->run({&work, 1});
  const nb::gil_scoped_release released;
  for (size_t index = 0; index < panels.size(); ++index) task(index);
}

void unpack(nb::object packed, nb::object floats) {
  const Matrix matrix = matrix_of(packed).view;
  const auto out = rows_of(floats).view;
  require(out.count == matrix.rows && out.dims == matrix.columns,
          "out must have the matrix's size");
  const nb::gil_scoped_release released;
  for (int row = 0; row < matrix.rows; ++row) unpack_row(matrix, row, out[row]);
}

}  // namespace

int format_of(nb::handle name) {
  const auto wanted = nb::cast<std::string>(name);
  if (const int format = format_named(wanted); format >= 0) return format;
  throw std::invalid_argument("there are no kernels for the format " + wanted);
}

Held<Matrix> matrix_of(nb::object object) {
  const auto panels = rows_of<const uint8_t>(object.attr("panels")).view;
  const Matrix m{panels.data, format_of(object.attr("format")), nb::cast<int>(object.attr("rows")),
                 nb::cast<int>(object.attr("columns"))};
  require(m.rows >= 0 && m.rows <= INT_MAX - kPanelRows && m.columns >= 0 &&
              m.columns % m.layout().block == 0,
          "a matrix's columns must be whole blocks");
  require(panels.count == m.panels() && size_t(panels.dims) == m.layout().panel_bytes(m.columns) &&
              (panels.count <= 1 || panels.dims == 0 || panels.stride == panels.dims),
          "a matrix's panels must be contiguous and of its size");
  require(m.rows == 0 || m.columns == 0 || uintptr_t(m.data) % 64 == 0,
          "a matrix's panels must be aligned to 64 bytes");
  return {m, object};
}

void bind_matrices(nb::module_& m) {
  const auto file_rows = [](nb::object files, nb::object offsets, int bytes) {
    return Held<FileRows>{{list_of<int32_t>(files).view, list_of<int64_t>(offsets).view, bytes},
                          nb::make_tuple(files, offsets)};
  };
  m.def("request_rows", [=](Device& d, nb::object files, nb::object offsets, int bytes) {
    d.perform(request_rows, file_rows(files, offsets, bytes));
  });
  m.def("read_rows", [=](Device& d, nb::object files, nb::object offsets, nb::object out) {
    const auto rows = rows_of<uint8_t>(out);
    d.perform(read_rows, file_rows(files, offsets, rows.view.dims), rows);
  });
  nb::dict formats, types;
  for (const Format& format : kFormats) formats[format.name] = describe(format.layout);
  for (const Type& type : kTypes) types[type.name] = describe(type);
  m.attr("FORMATS") = formats;
  m.attr("TYPES") = types;
  m.def("set_codebook", set_codebook);
  m.def("pack", pack, nb::arg().none(), nb::arg());
  m.def("unpack", unpack);
}

}  // namespace moeray

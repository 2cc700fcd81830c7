#include "weights/projections.h"

#include <algorithm>
#include <cstring>

#include "core/sums.h"

namespace moeray {
namespace {

constexpr int kMostProjections = 8;
constexpr int kSliceStep = 256;  // columns: whole blocks of every format
constexpr int kSumSteps = 6;     // adding up slices takes as long as this many of them

void copy_rows(const PanelRow* rows, int tokens, int width, float* out, ptrdiff_t stride) {
  for (int t = 0; t < tokens; ++t, out += stride) {
    width == kPanelRows ? std::memcpy(out, rows[t], sizeof(PanelRow))
                        : std::memcpy(out, rows[t], width * sizeof(float));
  }
}

// Into how many runs of columns to cut each panel, so that the threads finish together.
int slices_for(const Cpu& cpu, Rows<float> x, int panels) {
  const int threads = cpu.splitting_threads(), steps = ceil_div(x.dims, kSliceStep);
  const auto time = [&](int slices) {
    const int rounds = ceil_div(panels * slices, threads);
    return rounds * (ceil_div(steps, slices) + 1) + (slices > 1) * kSumSteps;
  };
  int best = 1;
  for (int slices = 2; threads > 1 && x.count <= kSlicedTokens && slices <= steps / 2; ++slices) {
    if (time(slices) < time(best)) best = slices;
  }
  return best;
}

void project_in_slices(Cpu& cpu, Rows<float> x, std::span<const Projection> projections, int panels,
                       int slices) {
  const int steps = ceil_div(x.dims, kSliceStep);
  const ptrdiff_t stride = panels * kPanelRows;
  thread_local Scratch scratch;
  float* partials = scratch.take<float>(slices * x.count * stride);
  cpu.threads.run(panels * slices, [&](int task) {
    const int slice = task % slices, first = slice * steps / slices * kSliceStep;
    const int columns = std::min((slice + 1) * steps / slices * kSliceStep, x.dims) - first;
    int panel = task / slices;
    float* to = partials + slice * x.count * stride + panel * kPanelRows;
    const Projection* p = projections.data();
    for (; panel >= p->matrix.panels(); ++p) panel -= p->matrix.panels();
    const Product& product = cpu.kernels.products[p->matrix.format];
    thread_local Scratch own;
    std::byte* prepared = own.take(product.group_bytes(columns, x.count));
    for (int t = 0; t < x.count; ++t) product.prepare(x[t] + first, columns, t, x.count, prepared);
    alignas(64) PanelRow rows[kGroupTokens];
    const uint8_t* weights = p->matrix.panel(panel) + p->matrix.layout().panel_bytes(first);
    product.multiply(weights, columns, prepared, x.count, rows);
    copy_rows(rows, x.count, kPanelRows, to, stride);
  });
  for (const auto& [matrix, out] : projections) {
    std::vector<Rows<float>> parts;
    for (int slice = 0; slice < slices; ++slice)
      parts.push_back({partials + slice * x.count * stride, x.count, matrix.rows, stride});
    add_up(cpu.threads, parts, out);
    partials += matrix.panels() * kPanelRows;
  }
}

}  // namespace

void project(Cpu& cpu, Rows<float> x, std::span<const Projection> projections) {
  require(projections.size() <= kMostProjections, "at most eight matrices share an input");
  const int size = group_size(x.count), groups = ceil_div(x.count, size);
  const auto tokens_in = [&](int group) { return std::min(size, x.count - group * size); };

  // Matrices of one format read the same prepared tokens.
  size_t offsets[kFormatCount], group_bytes = 0;
  int formats[kMostProjections], format_count = 0, panels = 0;
  for (const auto& [matrix, out] : projections) {
    require(matrix.columns == x.dims, "a matrix needs a column for each input value");
    require(out.count == x.count && out.dims == matrix.rows, "out must be [tokens, matrix rows]");
    panels += matrix.panels();
    if (std::count(formats, formats + format_count, matrix.format)) continue;
    formats[format_count++] = matrix.format;
    offsets[matrix.format] = group_bytes;
    group_bytes += cpu.kernels.products[matrix.format].group_bytes(x.dims, size);
  }
  if (const int slices = slices_for(cpu, x, panels); slices > 1)
    return project_in_slices(cpu, x, projections, panels, slices);
  thread_local Scratch scratch;
  std::byte* prepared = scratch.take(groups * group_bytes);

  cpu.threads.run_light(x.count, x.dims, [&](int token) {
    const int group = token / size;
    for (int format : std::span(formats, format_count)) {
      cpu.kernels.products[format].prepare(x[token], x.dims, token % size, tokens_in(group),
                                           prepared + group * group_bytes + offsets[format]);
    }
  });
  cpu.threads.run(groups * panels, [&](int task) {
    const int group = task / panels;
    int panel = task % panels;
    const Projection* p = projections.data();
    for (; panel >= p->matrix.panels(); ++p) panel -= p->matrix.panels();
    const int format = p->matrix.format, row = panel * kPanelRows;
    for (int t = 0; t < tokens_in(group); ++t) prefetch_row(p->out[group * size + t] + row);
    alignas(64) PanelRow rows[kGroupTokens];
    cpu.kernels.products[format].multiply(p->matrix.panel(panel), x.dims,
                                          prepared + group * group_bytes + offsets[format],
                                          tokens_in(group), rows);
    copy_rows(rows, tokens_in(group), std::min(kPanelRows, p->matrix.rows - row),
              p->out[group * size] + row, p->out.stride);
  });
}

void project_heads(Cpu& cpu, Heads x, const Matrix& matrix, Heads out) {
  const Product& product = cpu.kernels.products[matrix.format];
  const int panels = out.dims / kPanelRows;
  const int parts =
      std::clamp(ceil_div(2 * cpu.threads.size(), std::max(x.heads, 1)), 1, std::max(panels, 1));
  cpu.threads.run(x.heads * parts, [&](int task) {
    const int head = task / parts, part = task % parts;
    thread_local Scratch scratch;
    std::byte* prepared = scratch.take(product.group_bytes(matrix.columns, x.tokens));
    for (int t = 0; t < x.tokens; ++t) {
      product.prepare(x.at(t, head), matrix.columns, t, x.tokens, prepared);
    }
    alignas(64) PanelRow rows[kGroupTokens];
    for (int i = part * panels / parts; i < (part + 1) * panels / parts; ++i) {
      product.multiply(matrix.panel(head * panels + i), matrix.columns, prepared, x.tokens, rows);
      copy_rows(rows, x.tokens, kPanelRows, out.at(0, head) + i * kPanelRows, out.token_stride);
    }
  });
}

void project_groups(Cpu& cpu, Heads x, const Matrix& matrix, Heads out) {
  require(x.dims == matrix.columns && out.tokens == x.tokens && out.heads == x.heads &&
              out.heads * out.dims == matrix.rows && out.dims % kPanelRows == 0,
          "each group needs its own rows of the matrix, a multiple of 32");
  const Product& product = cpu.kernels.products[matrix.format];
  const int size = group_size(x.tokens), panels = out.dims / kPanelRows;
  const size_t bytes = product.group_bytes(x.dims, size);
  thread_local Scratch scratch;
  std::byte* prepared = scratch.take(x.heads * bytes);
  for (int first = 0; first < x.tokens; first += size) {
    const int tokens = std::min(size, x.tokens - first);
    cpu.threads.run_light(x.heads * tokens, x.dims, [&](int task) {
      const int group = task / tokens, t = task % tokens;
      product.prepare(x.at(first + t, group), x.dims, t, tokens, prepared + group * bytes);
    });
    cpu.threads.run(matrix.panels(), [&](int panel) {
      const int group = panel / panels;
      alignas(64) PanelRow rows[kGroupTokens];
      product.multiply(matrix.panel(panel), x.dims, prepared + group * bytes, tokens, rows);
      copy_rows(rows, tokens, kPanelRows, out.at(first, group) + panel % panels * kPanelRows,
                out.token_stride);
    });
  }
}

}  // namespace moeray

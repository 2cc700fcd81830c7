#include "paging/pager.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "weights/pack.h"

namespace moeray {

Expert PagedExpert::at(const uint8_t* memory) const {
  const auto next = [&](Matrix m) {
    m.data = memory, memory = m.panel(m.panels());
    return m;
  };
  return {next(parts[0].packed), next(parts[1].packed), next(parts[2].packed), biases};
}

Pager::Pager(Settings settings, std::map<int, Layer> layers, Readers& readers, Join join)
    : settings_(settings), layers_(std::move(layers)), readers_(readers), join_(std::move(join)) {
  for (const auto& [index, layer] : layers_) {
    for (const PagedExpert& expert : layer.experts) {
      expert.at(settings.spare).check(settings.width);
      for (const StoredPart& part : expert.parts) {
        require(size_t(part.row_bytes) * kPanelRows + 2 * File::kPage <= readers.buffer_bytes(),
                "a reader's buffer must hold a panel's rows");
      }
    }
  }
}

Pager::Layer& Pager::layer_at(int layer) {
  if (!open_) throw Unavailable("The experts are still loading.");
  const auto found = layers_.find(layer);
  require(found != layers_.end(), "this worker holds no experts of that layer");
  return found->second;
}

Pager::Fetch::Fetch(Pager& pager, int layer, std::span<const int32_t> ids)
    : pager_(pager), layer_(pager.layer_at(layer)), turn_(pager.mutex_) {
  const size_t room = pager.readers_.buffer_bytes() - 2 * File::kPage;
  for (const int id : ids) {
    require(size_t(id) < layer_.experts.size(), "an expert id is out of range");
    const PagedExpert& expert = layer_.experts[id];
    if (expert.present) continue;
    missing_.push_back(id);
    pager.counters_.disk_bytes += expert.stored_bytes;
    for (int part = 0; part < 3 && expert.parts[0].packed.rows; ++part) {
      const int rows = expert.parts[part].packed.rows;
      const int most = room / expert.parts[part].row_bytes / kPanelRows * kPanelRows;
      for (int row = 0; row < rows; row += most)
        pieces_.push_back({layer, id, part, row, std::min(most, rows - row)});
    }
  }
  reading_.emplace(pager.readers_, pieces_.size(),
                   [this](int i, std::span<uint8_t> buffer) { return read(pieces_[i], buffer); });
}

const uint8_t* Pager::Fetch::read(const Piece& piece, std::span<uint8_t> buffer) const {
  const StoredPart& part = layer_.experts[piece.id].parts[piece.part];
  const int64_t row = part.row_bytes;
  if (!part.file) {
    pager_.join_(piece, {buffer.data(), piece.rows, part.row_bytes, row});
    return buffer.data();
  }
  // If each worker needs a share of every row, the page cache reads them once for all.
  return part.file->read(part.offset + piece.first_row * row, piece.rows * row, part.whole, buffer);
}

Expert Pager::Fetch::bring(Cpu& cpu, int id) {
  PagedExpert& paged = layer_.experts.at(id);
  const Expert expert = paged.at(paged.place ? paged.place : pager_.settings_.spare);
  if (paged.present || !expert.gate.rows) return paged.present = paged.place, expert;
  require(taken_ < pieces_.size() && pieces_[taken_].id == id, "experts must be taken in order");
  for (; taken_ < pieces_.size() && pieces_[taken_].id == id; ++taken_) {
    const Piece& piece = pieces_[taken_];
    const StoredPart& part = paged.parts[piece.part];
    const Matrix& m = *std::array{&expert.gate, &expert.up, &expert.down}[piece.part];
    cpu.threads.rest();  // spinning would keep the readers from their cores, and the disk idle
    const Rows<const uint8_t> rows{reading_->take(), piece.rows, part.row_bytes, part.row_bytes};
    const Packer pack = packer(part.type, m.format);
    cpu.threads.run(piece.rows / kPanelRows, [&](int panel) {
      pack({rows[panel * kPanelRows], kPanelRows, rows.dims, rows.stride}, part.first_column,
           m.columns, const_cast<uint8_t*>(m.panel(piece.first_row / kPanelRows + panel)));
    });
  }
  paged.present = paged.place;
  return expert;
}

// A missing expert takes the place of one that has been used less lately, and is not needed now.
void Pager::follow(Layer& layer, std::span<const Queue> queues, std::vector<int32_t> rising) const {
  const double kept = std::exp2(-double(pairs_in(queues)) / settings_.half_life);
  for (size_t id = 0; id < queues.size(); ++id)
    layer.uses[id] = layer.uses[id] * kept + queues[id].tokens.size();
  std::erase_if(rising, [&](int id) { return layer.experts[id].place; });
  if (rising.empty()) return;
  std::vector<int32_t> idle;
  for (size_t id = 0; id < queues.size(); ++id) {
    if (layer.experts[id].place && queues[id].tokens.empty()) idle.push_back(id);
  }
  const auto uses = [&](int id) { return layer.uses[id]; };
  const size_t most = std::min(rising.size(), idle.size());
  std::ranges::stable_sort(rising, std::greater{}, uses);
  std::ranges::partial_sort(idle, idle.begin() + most, {}, uses);
  for (size_t i = 0; i < most && uses(rising[i]) > uses(idle[i]); ++i) {
    PagedExpert& old = layer.experts[idle[i]];
    layer.experts[rising[i]].place = std::exchange(old.place, nullptr), old.present = false;
  }
}

// Those in RAM are computed first, and then each that arrives. They are added in the order of ids.
void Pager::add_wave(Cpu& cpu, Fetch& fetch, std::span<Queue> queues, std::span<const int32_t> ids,
                     Rows<float> x, Rows<float> out) {
  const std::span wave = queues.subspan(ids.front(), ids.back() + 1 - ids.front());
  std::vector<Expert> present;
  std::vector<int> missing;
  present.reserve(ids.size());
  for (const int id : ids) {
    if (fetch.layer_.experts[id].present) {
      queues[id].expert = &present.emplace_back(fetch.bring(cpu, id));
    } else {
      missing.push_back(id);
    }
  }
  if (missing.empty()) return serve(cpu, wave, settings_.activation, x, out);
  float* results = results_.take<float>(pairs_in(wave) * x.dims);
  for (Queue& queue : wave)
    queue.results = std::exchange(results, results + queue.tokens.size() * x.dims);
  serve(cpu, wave, settings_.activation, x, out, true);
  for (const int id : missing) {
    queues[id].expert = &present.emplace_back(fetch.bring(cpu, id));
    serve(cpu, queues.subspan(id, 1), settings_.activation, x, out, true);
  }
  add_results(cpu, wave, out);
}

void Pager::compute(Cpu& cpu, int index, const Routed& inputs, Rows<float> out) {
  const auto began = std::chrono::steady_clock::now();
  Layer& layer = layer_at(index);
  const std::span<Queue> queues = queue_up(cpu, inputs, layer.experts.size(), settings_.width, out);
  std::vector<int32_t> ids;
  uint64_t bytes = 0;
  for (size_t id = 0; id < queues.size(); ++id) {
    if (queues[id].tokens.empty()) continue;
    ids.push_back(id), bytes += layer.experts[id].at(settings_.spare).bytes();
  }
  Fetch fetch(*this, index, ids);
  counters_.misses += fetch.missing().size(), counters_.hits += ids.size() - fetch.missing().size();
  follow(layer, queues, fetch.missing());
  for (auto first = ids.begin(), end = first; first != ids.end(); first = end) {
    int pairs = queues[*end++].tokens.size();
    while (end != ids.end() && (pairs += queues[*end].tokens.size()) <= settings_.wave_pairs) ++end;
    add_wave(cpu, fetch, queues, {first, end}, inputs.hidden, out);
  }
  counters_.add(began, pairs_in(queues), bytes);
}

}  // namespace moeray

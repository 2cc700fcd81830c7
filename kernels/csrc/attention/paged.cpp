#include "attention/paged.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "attention/splits.h"
#include "attention/tiles.h"

namespace moeray {
namespace {

class PagedAttention {
 public:
  PagedAttention(Cpu& cpu, Heads queries, const Cache& cache, KeyHeads key_heads,
                 std::span<Tile> tiles, float scale, Heads out, Sinks sinks)
      : cpu_(cpu),
        queries_(queries),
        out_(out),
        cache_(cache),
        key_heads_(key_heads),
        share_(queries.heads / key_heads.count),
        scale_(scale),
        sinks_(sinks),
        tiles_(tiles) {
    size_t floats = 0;
    for (Tile& tile : tiles_) {
      tile.first_task = std::exchange(tasks_, tasks_ + tile.splits());
      tile.partials = floats;
      if (tile.splits() > 1) floats += size_t(tile.splits()) * tile.all_rows() * (out_.dims + 1);
    }
    thread_local Scratch scratch;
    partials_ = scratch.take<float>(floats);
  }

  void run() const {
    cpu_.threads.run(tasks_, [&](int task) {
      const Tile& tile = *(std::ranges::upper_bound(tiles_, task, {}, &Tile::first_task) - 1);
      attend(tile, task - tile.first_task);
    });
    if (size_t(tasks_) == tiles_.size()) return;
    const size_t values = size_t(tasks_) / tiles_.size() * out_.dims;
    const int most_rows = std::ranges::max(tiles_, {}, &Tile::all_rows).all_rows();
    cpu_.threads.run_light(tiles_.size() * most_rows, values, [&](int task) {
      const Tile& tile = tiles_[task / most_rows];
      if (tile.splits() > 1 && task % most_rows < tile.all_rows()) merge(tile, task % most_rows);
    });
  }

 private:
  // Here a row counts through all of a tile's key heads.
  int head_of(const Tile& tile, int row) const {
    const int own = tile.first_row + row % tile.rows;
    return (tile.first_head + row / tile.rows) * share_ + own % share_;
  }

  float* row_of(const Heads& x, const Tile& tile, int row) const {
    const int token = tile.piece.first_token + (tile.first_row + row % tile.rows) / share_;
    return x.at(token, head_of(tile, row));
  }

  float* partial(const Tile& tile, int split, int row) const {
    return partials_ + tile.partials + (size_t(split) * tile.all_rows() + row) * out_.dims;
  }

  float* log_sums(const Tile& tile, int split) const {
    return partial(tile, tile.splits(), 0) + split * tile.all_rows();
  }

  void attend(const Tile& tile, int split) const {
    const Attention& kernel = tile.narrow ? cpu_.kernels.narrow_attention : cpu_.kernels.attention;
    const int pages = tile.pages(), stripe = tile.deal.stripe_pages, splits = tile.splits();
    int32_t positions[kMostTileRows];
    for (int row = 0; row < tile.rows; ++row)
      positions[row] = tile.piece.first_position + (tile.first_row + row) / share_;
    thread_local Scratch scratch;
    const size_t bytes = (kernel.state_bytes(tile.rows, queries_.dims, out_.dims) + 63) / 64 * 64;
    std::byte* states = scratch.take(tile.heads * bytes);
    const auto state = [&](int head) {
      return Queries{tile.rows, queries_.dims, out_.dims, positions, states + head * bytes};
    };
    float* rows[kMostTileRows];
    for (int head = 0; head < tile.heads; ++head) {
      for (int i = 0; i < tile.rows; ++i) rows[i] = row_of(queries_, tile, head * tile.rows + i);
      kernel.start(state(head), rows, scale_);
    }
    for (int first = split * stripe; first < pages; first += splits * stripe) {
      for (int page = first, end = std::min(first + stripe, pages); page < end; ++page) {
        // After its last page, this thread will most likely take the next split.
        const int later = first + splits * stripe;
        const int next = page + 1 == end && later < pages ? later : page + 1;
        for (int head = 0; head < tile.heads; ++head)
          kernel.attend(state(head), read_head(tile, head, page, next));
      }
    }
    for (int head = 0, first = 0; head < tile.heads; ++head, first += tile.rows) {
      for (int i = 0; i < tile.rows; ++i)
        rows[i] = splits > 1 ? partial(tile, split, first + i) : row_of(out_, tile, first + i);
      float own[kMostTileRows];
      float* sums = splits > 1 ? log_sums(tile, split) + first : sinks_.empty() ? nullptr : own;
      kernel.finish(state(head), rows, sums);
      for (int i = 0; i < tile.rows && sums == own; ++i) {
        const float kept = 1 / (1 + std::exp2(sink(tile, first + i) - sums[i]));
        for (float& value : std::span(rows[i], out_.dims)) value *= kept;
      }
    }
  }

  // As a log2, like the kernels' sums.
  float sink(const Tile& tile, int row) const {
    return sinks_.empty() ? -INFINITY : sinks_[head_of(tile, row)] * std::numbers::log2e_v<float>;
  }

  // Memory is fastest in order, so each of a tile's heads prefetches some rows of them all.
  Keys read_head(const Tile& tile, int head, int page, int next) const {
    const int keys_at = (tile.first_head + head) * queries_.dims;
    Keys keys =
        read(tile, page, next, {keys_at, queries_.dims, keys_at + key_heads_.values_at, out_.dims});
    auto& [start, runs, bytes, stride] = keys.upcoming;
    const int skipped = head * runs / tile.heads;
    start += skipped * stride - head * bytes;
    runs = (head + 1) * runs / tile.heads - skipped, bytes *= tile.heads;
    return keys;
  }

  Keys read(const Tile& tile, int page, int next, Columns columns) const {
    const Piece& piece = tile.piece;
    const int own = ceil_div(piece.window_rows, kPageTokens), first = page * kPageTokens;
    if (page < own) {
      const ptrdiff_t stride = key_heads_.count * queries_.dims + key_heads_.values_at;
      const uint16_t* rows = piece.window + first * stride;
      const int count = std::min(kPageTokens, piece.window_rows - first);
      return {rows + columns.keys_at, rows + columns.values_at, stride, first, count, {}};
    }
    if (!piece.chosen)
      return cache_.read(cpu_.kernels, piece.pages, page, tile.length, next, columns);
    const std::span chosen(piece.chosen, tile.length - own * kPageTokens);
    return cache_.gather(cpu_.kernels, piece.pages, chosen, page - own, columns);
  }

  void merge(const Tile& tile, int row) const {
    const Splits splits{tile.splits(), size_t(tile.all_rows()), partial(tile, 0, row),
                        log_sums(tile, 0) + row};
    splits.merge(out_.dims, row_of(out_, tile, row), sink(tile, row));
  }

  Cpu& cpu_;
  Heads queries_, out_;
  Cache cache_;
  KeyHeads key_heads_;
  int share_;  // query heads per key head
  float scale_;
  Sinks sinks_;
  std::span<Tile> tiles_;
  int tasks_ = 0;
  float* partials_;
};

}  // namespace

std::vector<Piece> Batch::pieces(const Cache& cache) const {
  require(owners.size() == positions.size(), "each token needs a position and an owner");
  std::vector<Piece> found;
  for (size_t t = 0; t < owners.size(); ++t) {
    require(owners[t] >= 0 && owners[t] < page_table.count, "an owner has no row of pages");
    require(positions[t] >= 0 && positions[t] / kPageTokens < page_table.dims,
            "a position lies beyond the page table");
    if (t == 0 || owners[t] != owners[t - 1]) {
      found.push_back({int(t), 0, positions[t], page_table[owners[t]]});
    }
    require(positions[t] == found.back().length(), "a sequence's positions must count up");
    ++found.back().tokens;
  }
  for (const Piece& piece : found) {
    const auto [least, most] =
        std::ranges::minmax(std::span(piece.pages, ceil_div(piece.length(), kPageTokens)));
    require(least >= 0 && most < cache.pages, "a page is outside the cache");
  }
  return found;
}

void Chosen::split(const Piece& piece, std::vector<Piece>& parts) const {
  const Piece rest = sparse_part(piece);
  parts.push_back(piece.part(0, piece.tokens - rest.tokens));
  for (int i = 0; i < rest.tokens; ++i) {
    const auto own = of(rest.first_token + i, rest.first_position + i);
    parts.push_back({rest.first_token + i, 1, int(own.size()) - 1, piece.pages, own.data()});
  }
}

void Chosen::check(const Batch& batch) const {
  require(size_t(positions.count) == batch.positions.size() && group > 0 && positions.dims >= group,
          "chosen must be [tokens, top], with room for a group");
  for (int t = 0; t < positions.count; ++t) {
    if (batch.positions[t] < positions.dims) continue;
    const auto [least, most] = std::ranges::minmax(of(t, batch.positions[t]));
    require(least >= 0 && most <= batch.positions[t], "a token has chosen what it cannot see");
  }
}

void store(Cpu& cpu, Rows<float> x, const Batch& batch, const Cache& cache) {
  require(size_t(x.count) == batch.positions.size() && x.dims == cache.dims,
          "x must be [tokens, cached dims]");
  batch.pieces(cache);
  cpu.threads.run_light(x.count, x.dims, [&](int t) {
    const int position = batch.positions[t];
    const int page = batch.page_table[batch.owners[t]][position / kPageTokens];
    const int group = cache.tokens_per_row();
    if ((position + 1) % group == 0) cache.write(page, position % kPageTokens / group, x[t]);
  });
}

void attend_pages(Cpu& cpu, Heads queries, const Cache& cache, KeyHeads key_heads,
                  std::span<const Piece> pieces, float scale, Heads out, Sinks sinks) {
  require(sinks.empty() || sinks.size() == size_t(queries.heads), "each head needs a sink");
  for (const Piece& piece : pieces)
    require(piece.window || cache.rows == kPageTokens, "attention needs a row for each token");
  std::vector<Tile> tiles = tiles_for(cpu, queries, key_heads.count, pieces, out.dims);
  for (std::span left(tiles); !left.empty();) {
    const size_t count = next_wave(cpu, left);
    PagedAttention(cpu, queries, cache, key_heads, left.first(count), scale, out, sinks).run();
    left = left.subspan(count);
  }
}

namespace {

KeyHeads grouped_heads(Heads queries, const Cache& cache, size_t tokens, Heads out) {
  require(queries.dims > 0 && queries.dims % 32 == 0, "a head's size must be a multiple of 32");
  const int key_heads = cache.dims / (2 * queries.dims);
  require(
      key_heads > 0 && cache.dims == 2 * key_heads * queries.dims && queries.heads % key_heads == 0,
      "the cache must hold key and value heads that the query heads share evenly");
  require(size_t(queries.tokens) == tokens && out.tokens == queries.tokens &&
              out.heads == queries.heads && out.dims == queries.dims,
          "queries and out must both be [tokens, heads, dims]");
  return {key_heads, cache.dims / 2};
}

}  // namespace

void attend_grouped(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch, float scale,
                    Heads out, Sinks sinks) {
  const KeyHeads key_heads = grouped_heads(queries, cache, batch.positions.size(), out);
  attend_pages(cpu, queries, cache, key_heads, batch.pieces(cache), scale, out, sinks);
}

void attend_all(Cpu& cpu, Heads queries, const Cache& cache, int length, float scale, Heads out) {
  const KeyHeads key_heads = grouped_heads(queries, cache, queries.tokens, out);
  require(length > 0 && ceil_div(length, kPageTokens) <= cache.pages,
          "the cache must have that many rows");
  std::vector<int32_t> pages(cache.pages);
  std::iota(pages.begin(), pages.end(), 0);
  const Piece piece{.first_token = 0,
                    .tokens = queries.tokens,
                    .first_position = length,
                    .pages = pages.data(),
                    .cached = false};
  attend_pages(cpu, queries, cache, key_heads, {&piece, 1}, scale, out);
}

void attend_groups(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch,
                   Rows<int32_t> chosen, int group, float scale, Heads out) {
  const KeyHeads key_heads = grouped_heads(queries, cache, batch.positions.size(), out);
  const Chosen choice{chosen, group};
  choice.check(batch);
  std::vector<Piece> pieces;
  for (const Piece& piece : batch.pieces(cache)) choice.split(piece, pieces);
  attend_pages(cpu, queries, cache, key_heads, pieces, scale, out);
}

}  // namespace moeray

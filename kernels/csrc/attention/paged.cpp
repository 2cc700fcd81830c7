#include "attention/paged.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "attention/splits.h"

namespace moeray {
namespace {

constexpr int kFewestTileRows = 16, kTileRows = 64, kMostTileRows = 256;
constexpr int kSplitPages = 4;  // with fewer, smaller tiles are the cheaper way to more tasks
constexpr int kTileStateBytes = 256 << 10;  // half of the smallest L2 cache
constexpr int kDeepPositions = 2048;
constexpr int kWantedTasks = 256, kTasksPerThread = 4;
// In invariant mode a page's split depends on its place alone, however many tiles there are.
constexpr int kFixedSplits = 16, kFixedStripePages = 8;
constexpr size_t kFixedWaveTiles = 64;  // bounds the memory for their partial results

// Query rows of one key head and piece. A row is a token's query head; a token's rows are adjacent.
// A tile's pages are split between tasks when there are too few tiles to share out: they are
// dealt to the splits in turn, a stripe at a time.
struct Tile {
  const Piece* piece;
  int key_head, first_row, rows;
  int length;  // of the sequence, up to the tile's last token
  int first_task = 0, splits = 1, stripe_pages = 0;
  size_t partials = 0;  // offset of [splits][rows][value dims], and after them [splits][rows]
};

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
    split();
  }

  void run() const {
    cpu_.threads.run(tasks_, [&](int task) {
      const Tile& tile = *(std::ranges::upper_bound(tiles_, task, {}, &Tile::first_task) - 1);
      attend(tile, task - tile.first_task);
    });
    if (size_t(tasks_) == tiles_.size()) return;
    const size_t values = size_t(tasks_) / tiles_.size() * out_.dims;
    const int most_rows = std::ranges::max(tiles_, {}, &Tile::rows).rows;
    cpu_.threads.run_light(tiles_.size() * most_rows, values, [&](int task) {
      const Tile& tile = tiles_[task / most_rows];
      if (tile.splits > 1 && task % most_rows < tile.rows) merge(tile, task % most_rows);
    });
  }

 private:
  int position(const Piece& piece, int row) const { return piece.first_position + row / share_; }

  float* row_of(const Heads& x, const Tile& tile, int row) const {
    row += tile.first_row;
    return x.at(tile.piece->first_token + row / share_, tile.key_head * share_ + row % share_);
  }

  float* partial(const Tile& tile, int split, int row) const {
    return partials_ + tile.partials + (size_t(split) * tile.rows + row) * out_.dims;
  }

  float* log_sums(const Tile& tile, int split) const {
    return partial(tile, tile.splits, 0) + split * tile.rows;
  }

  void split() {
    const int threads = cpu_.splitting_threads();
    const int wanted = std::max(kWantedTasks, kTasksPerThread * threads);
    const int most = cpu_.invariant ? kFixedSplits : ceil_div(wanted, tiles_.size());
    size_t all_pages = 0;
    for (const Tile& tile : tiles_) all_pages += ceil_div(tile.length, kPageTokens);
    size_t floats = 0;
    for (Tile& tile : tiles_) {
      // Starting and ending a split costs a part of a page's time, so longer sequences get more.
      const int pages = ceil_div(tile.length, kPageTokens);
      const int fitted = std::max(ceil_div(pages, most), int(std::sqrt(pages)));
      tile.stripe_pages = cpu_.invariant ? kFixedStripePages : fitted;
      tile.splits = std::min(ceil_div(pages, tile.stripe_pages), most);
      // Where that leaves threads idle, each gets one task of equal length.
      const int fair = std::min<size_t>(pages, size_t(threads) * pages / all_pages);
      if (fair > 1 && tile.splits < 2 * fair) tile.splits = fair, tile.stripe_pages = 1;
      tile.first_task = tasks_;
      tile.partials = floats;
      tasks_ += tile.splits;
      if (tile.splits > 1) floats += size_t(tile.splits) * tile.rows * (out_.dims + 1);
    }
    thread_local Scratch scratch;
    partials_ = scratch.take<float>(floats);
  }

  void attend(const Tile& tile, int split) const {
    const bool narrow = tile.rows <= kNarrowRows && !cpu_.invariant;
    const Attention& kernel = narrow ? cpu_.kernels.narrow_attention : cpu_.kernels.attention;
    const float* queries[kMostTileRows];
    float* outs[kMostTileRows];
    int32_t positions[kMostTileRows];
    for (int row = 0; row < tile.rows; ++row) {
      queries[row] = row_of(queries_, tile, row);
      outs[row] = tile.splits > 1 ? partial(tile, split, row) : row_of(out_, tile, row);
      positions[row] = position(*tile.piece, tile.first_row + row);
    }
    thread_local Scratch scratch;
    const Queries q{tile.rows, queries_.dims, out_.dims, positions,
                    scratch.take(kernel.state_bytes(tile.rows, queries_.dims, out_.dims))};
    const int keys_at = tile.key_head * queries_.dims;
    const Columns columns{keys_at, queries_.dims, keys_at + key_heads_.values_at, out_.dims};
    const int pages = ceil_div(tile.length, kPageTokens), stripe = tile.stripe_pages;
    kernel.start(q, queries, scale_);
    for (int first = split * stripe; first < pages; first += tile.splits * stripe) {
      for (int page = first, end = std::min(first + stripe, pages); page < end; ++page) {
        // After its last page, this thread will most likely take the next split.
        const int later = first + tile.splits * stripe;
        const int next = page + 1 == end && later < pages ? later : page + 1;
        kernel.attend(q, read(tile, page, next, columns));
      }
    }
    if (tile.splits > 1) return kernel.finish(q, outs, log_sums(tile, split));
    float sums[kMostTileRows];
    kernel.finish(q, outs, sinks_.empty() ? nullptr : sums);
    for (int row = 0; row < tile.rows && !sinks_.empty(); ++row) {
      const float kept = 1 / (1 + std::exp2(sink(tile, row) - sums[row]));
      for (float& value : std::span(outs[row], out_.dims)) value *= kept;
    }
  }

  // As a log2, like the kernels' sums.
  float sink(const Tile& tile, int row) const {
    if (sinks_.empty()) return -INFINITY;
    const int head = tile.key_head * share_ + (tile.first_row + row) % share_;
    return sinks_[head] * std::numbers::log2e_v<float>;
  }

  Keys read(const Tile& tile, int page, int next, Columns columns) const {
    const Piece& piece = *tile.piece;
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
    const Splits splits{tile.splits, size_t(tile.rows), partial(tile, 0, row),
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

// Each tile converts every page for itself. Deep in a prompt, few tiles still give many splits.
int tile_rows(const Cpu& cpu, const Piece& piece, int key_dims, int value_dims) {
  const bool shallow = piece.cached && piece.first_position < kDeepPositions;
  if (cpu.invariant || shallow || piece.tokens < kPageTokens) return kTileRows;
  const int fitting = kTileStateBytes / (2 * key_dims + 4 * value_dims) / 32 * 32;
  return std::clamp(fitting, kTileRows, kMostTileRows);
}

// The most rows in a tile that still leave each thread a task.
int affordable_rows(const Cpu& cpu, std::span<const Piece> pieces, int key_heads, int share) {
  if (cpu.threads.size() <= kFewThreads) return kMostTileRows;
  const auto tasks = [&](int rows) {
    size_t count = 0;
    for (const Piece& piece : pieces) {
      const int pages = ceil_div(piece.length(), kPageTokens);
      const int splits = cpu.invariant ? std::min(ceil_div(pages, kFixedStripePages), kFixedSplits)
                                       : ceil_div(pages, kSplitPages);
      count += size_t(key_heads) * ceil_div(piece.tokens * share, rows) * splits;
    }
    return count;
  };
  int rows = kMostTileRows;
  while (rows > kFewestTileRows && tasks(rows) < size_t(cpu.threads.size())) rows /= 2;
  return rows;
}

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
  const int share = queries.heads / key_heads.count;
  const int affordable = affordable_rows(cpu, pieces, key_heads.count, share);
  std::vector<Tile> tiles;
  for (const Piece& piece : pieces) {
    require(piece.window || cache.rows == kPageTokens, "attention needs a row for each token");
    const int most = std::min(affordable, tile_rows(cpu, piece, queries.dims, out.dims));
    for (int head = 0; head < key_heads.count; ++head) {
      for (int row = 0; row < piece.tokens * share; row += most) {
        const int rows = std::min(most, piece.tokens * share - row);
        const int reach = piece.first_position + ceil_div(row + rows, share);
        tiles.push_back({&piece, head, row, rows, std::min(reach, piece.length())});
      }
    }
  }
  for (std::span left(tiles); !left.empty();) {
    const size_t count = cpu.invariant ? std::min(kFixedWaveTiles, left.size()) : left.size();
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

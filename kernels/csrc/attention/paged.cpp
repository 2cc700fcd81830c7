#include "attention/paged.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

#include "attention/splits.h"

namespace moeray {
namespace {

constexpr int kFewestTileRows = 16, kTileRows = 64, kMostTileRows = 256;
constexpr int kNarrowHeads = 4;  // to a key head. So few would not repay rounding the keys.
constexpr int kSplitPages = 4;   // with fewer, smaller tiles are the cheaper way to more tasks
constexpr int kTileStateBytes = 256 << 10;  // half of the smallest L2 cache
constexpr int kDeepPositions = 2048;
constexpr int kWantedTasks = 128, kTasksPerThread = 4;
constexpr int kWaveSplits = 1024;  // that run together; bounds the memory for their partial results

// A tile's pages are split between tasks when there are too few tiles to share out: they are dealt
// in turn, a stripe at a time, to at most that many splits. This decides how a row's sums round.
struct Deal {
  int stripe_pages, splits;

  bool operator==(const Deal&) const = default;
};

constexpr Deal kFixedDeal{8, 16};  // in invariant mode. Stored caches were computed so.

// For one of `tiles` tiles, which have `all_pages` between them.
Deal deal_for(const Cpu& cpu, int pages, size_t tiles, size_t all_pages) {
  if (cpu.invariant) return kFixedDeal;
  const int threads = cpu.splitting_threads();
  const int most = ceil_div(std::max(kWantedTasks, kTasksPerThread * threads), tiles);
  // Starting and ending a split costs a part of a page's time, so longer sequences get more.
  const int stripe = std::max(ceil_div(pages, most), int(std::sqrt(pages)));
  // Where that leaves threads idle, each gets one task of equal length.
  const int fair = std::min<size_t>(pages, size_t(threads) * pages / all_pages);
  return fair > 1 && ceil_div(pages, stripe) < 2 * fair ? Deal{1, fair} : Deal{stripe, most};
}

// Query rows of one piece, for some adjacent key heads. A row is a token's query head; a token's
// rows are adjacent.
struct Tile {
  Piece piece;
  int first_row, rows;
  int length;  // of the sequence, up to the tile's last token
  bool narrow;
  Deal deal = {};
  int first_head = 0, heads = 1;
  int first_task = 0;
  size_t partials = 0;  // offset of [splits][heads][rows][value dims], and then of their log sums

  int pages() const { return ceil_div(length, kPageTokens); }
  int splits() const { return std::min(ceil_div(pages(), deal.stripe_pages), deal.splits); }
  int all_rows() const { return heads * rows; }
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

  // Each of a tile's heads prefetches some whole rows of them all, since memory is fastest in
  // order.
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

// Each tile converts every page for itself. Deep in a prompt, few tiles still give many splits.
int tile_rows(const Cpu& cpu, const Piece& piece, Heads queries, int value_dims) {
  if (cpu.invariant || piece.tokens < kPageTokens) return kTileRows;
  int rows = kTileStateBytes / (2 * queries.dims + 4 * value_dims);
  if (piece.cached && piece.first_position < kDeepPositions)
    rows = std::min(rows, piece.tokens * queries.heads / kWantedTasks);
  return std::clamp(rows / 32 * 32, kTileRows, kMostTileRows);
}

// The most rows in a tile that still leave each thread a task.
int affordable_rows(const Cpu& cpu, std::span<const Piece> pieces, int key_heads, int share) {
  if (cpu.threads.size() <= kFewThreads) return kMostTileRows;
  const auto tasks = [&](int rows) {
    size_t count = 0;
    for (const Piece& piece : pieces) {
      const int pages = ceil_div(piece.length(), kPageTokens);
      const int splits = cpu.invariant
                             ? std::min(ceil_div(pages, kFixedDeal.stripe_pages), kFixedDeal.splits)
                             : ceil_div(pages, kSplitPages);
      count += size_t(key_heads) * ceil_div(piece.tokens * share, rows) * splits;
    }
    return count;
  };
  int rows = kMostTileRows;
  while (rows > kFewestTileRows && tasks(rows) < size_t(cpu.threads.size())) rows /= 2;
  return rows;
}

// The deal for that token if it had a step to itself.
Deal deal_alone(const Cpu& cpu, int position, int key_heads, int share) {
  const Piece alone{0, 1, position, nullptr};
  const int rows = std::min(affordable_rows(cpu, {&alone, 1}, key_heads, share), kTileRows);
  const int tiles = key_heads * ceil_div(share, rows), pages = position / kPageTokens + 1;
  return deal_for(cpu, pages, tiles, size_t(tiles) * pages);
}

// Each stands for all key heads. In a step that may have drafts, a row's kernel and its deal depend
// on nothing but its position.
std::vector<Tile> cut_tiles(const Cpu& cpu, Heads queries, int key_heads,
                            std::span<const Piece> pieces, int value_dims) {
  const int share = queries.heads / key_heads;
  const int affordable = affordable_rows(cpu, pieces, key_heads, share);
  std::vector<Tile> tiles;
  const auto cut = [&](const Piece& piece, Deal deal) {
    const int most = std::min(affordable, tile_rows(cpu, piece, queries, value_dims));
    const bool narrow = !cpu.invariant && share <= kNarrowHeads && piece.tokens <= kRewindTokens;
    for (int row = 0; row < piece.tokens * share; row += most) {
      const int rows = std::min(most, piece.tokens * share - row);
      const int reach = piece.first_position + ceil_div(row + rows, share);
      tiles.push_back({piece, row, rows, std::min(reach, piece.length()), narrow, deal});
    }
  };
  if (queries.tokens <= kRewindTokens && (pieces.empty() || pieces[0].cached)) {
    for (const Piece& piece : pieces) {
      const Piece rest =
          piece.from_position((piece.first_position / kPageTokens + 1) * kPageTokens);
      const Deal first = deal_alone(cpu, piece.first_position, key_heads, share);
      const Deal later = deal_alone(cpu, rest.first_position, key_heads, share);
      const bool alike = rest.tokens == 0 || first == later;
      cut(alike ? piece : piece.part(0, piece.tokens - rest.tokens), first);
      if (!alike) cut(rest, later);
    }
    return tiles;
  }
  for (const Piece& piece : pieces) cut(piece, {});
  size_t all_pages = 0;
  for (const Tile& tile : tiles) all_pages += key_heads * tile.pages();
  for (Tile& tile : tiles)
    tile.deal = deal_for(cpu, tile.pages(), key_heads * tiles.size(), all_pages);
  return tiles;
}

// Few rows wait for memory, so they take as many key heads together as leaves enough tasks.
std::vector<Tile> by_key_heads(const Cpu& cpu, std::span<const Tile> tiles, int key_heads) {
  size_t tasks = 0;
  int most_rows = 0;
  for (const Tile& tile : tiles)
    tasks += key_heads * tile.splits(), most_rows = std::max(most_rows, tile.rows);
  int heads = std::min<size_t>(key_heads, tasks / (kTasksPerThread * cpu.threads.size()));
  heads = std::max(std::min(heads, kTileRows / std::max(most_rows, 1)), 1);
  while (key_heads % heads) --heads;
  std::vector<Tile> all;
  for (int first = 0; first < key_heads; first += heads) {
    for (Tile tile : tiles) tile.first_head = first, tile.heads = heads, all.push_back(tile);
  }
  return all;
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
  for (const Piece& piece : pieces)
    require(piece.window || cache.rows == kPageTokens, "attention needs a row for each token");
  std::vector<Tile> tiles = by_key_heads(
      cpu, cut_tiles(cpu, queries, key_heads.count, pieces, out.dims), key_heads.count);
  const int wave = std::max(kWaveSplits, 2 * kTasksPerThread * cpu.threads.size());
  for (std::span left(tiles); !left.empty();) {
    size_t count = 0;
    for (int splits = 0; count < left.size() && splits < wave; ++count)
      splits += left[count].splits() > 1 ? left[count].splits() : 0;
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

#include "attention/tiles.h"

#include <cmath>

namespace moeray {
namespace {

constexpr int kFewestTileRows = 16, kTileRows = 64;
constexpr int kNarrowHeads = 4;  // to a key head. So few would not repay rounding the keys.
constexpr int kSplitPages = 4;   // with fewer, smaller tiles are the cheaper way to more tasks
constexpr int kTileStateBytes = 256 << 10;  // half of the smallest L2 cache
constexpr int kDeepPositions = 2048;
constexpr int kWantedTasks = 128, kTasksPerThread = 4;
constexpr int kWaveSplits = 1024;  // that run together; bounds the memory for their partial results

constexpr Deal kFixedDeal{8, 16};  // in invariant mode. Stored caches were computed so.

// For one of `tiles` tiles, which have `all_pages` between them.
Deal deal_for(const Cpu& cpu, int pages, size_t tiles, size_t all_pages) {
  if (cpu.invariant) return kFixedDeal;
  const int threads = cpu.splitting_threads();
  const int most = ceil_div(std::max(kWantedTasks, kTasksPerThread * threads), tiles);
  // Starting and ending a split costs a part of a page's time, so longer sequences get more.
  const int stripe = std::max({ceil_div(pages, most), int(std::sqrt(pages)), 2});
  // Where that leaves threads idle, each gets one task of equal length.
  const int fair = std::min<size_t>(pages, size_t(threads) * pages / all_pages);
  return fair > 1 && ceil_div(pages, stripe) < 2 * fair ? Deal{1, fair} : Deal{stripe, most};
}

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

std::vector<Tile> tiles_for(const Cpu& cpu, Heads queries, int key_heads,
                            std::span<const Piece> pieces, int value_dims) {
  return by_key_heads(cpu, cut_tiles(cpu, queries, key_heads, pieces, value_dims), key_heads);
}

size_t next_wave(const Cpu& cpu, std::span<const Tile> tiles) {
  const int most = std::max(kWaveSplits, 2 * kTasksPerThread * cpu.threads.size());
  size_t count = 0;
  for (int splits = 0; count < tiles.size() && splits < most; ++count)
    splits += tiles[count].splits() > 1 ? tiles[count].splits() : 0;
  return count;
}

}  // namespace moeray

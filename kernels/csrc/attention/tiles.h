// How attention is cut into tasks.
#pragma once

#include "attention/paged.h"

namespace moeray {

constexpr int kMostTileRows = 256;

// A tile's pages are split between tasks when there are too few tiles to share out: they are dealt
// in turn, a stripe at a time, to at most that many splits. This decides how a row's sums round.
struct Deal {
  int stripe_pages, splits;

  bool operator==(const Deal&) const = default;
};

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

std::vector<Tile> tiles_for(const Cpu& cpu, Heads queries, int key_heads,
                            std::span<const Piece> pieces, int value_dims);

// How many of them to run together.
size_t next_wave(const Cpu& cpu, std::span<const Tile> tiles);

}  // namespace moeray

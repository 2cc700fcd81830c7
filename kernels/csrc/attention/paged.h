// Attention straight from the KV cache's pages.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "attention/cache.h"

namespace moeray {

// Adjacent tokens of one sequence.
struct Piece {
  int first_token;
  int tokens;
  int first_position;
  const int32_t* pages;
  // If given, the piece is one token, and its sequence is taken to be just these positions.
  const int32_t* chosen = nullptr;

  int length() const { return first_position + tokens; }
  Piece part(int skipped, int count) const {
    return {first_token + skipped, count, first_position + skipped, pages};
  }
  // It may have no tokens.
  Piece from_position(int position) const {
    const int skipped = std::clamp(position - first_position, 0, tokens);
    return part(skipped, tokens - skipped);
  }
};

// Calls use(some pieces) for each `size` tokens, cutting pieces where it must.
template <class Use>
void in_rounds(std::span<const Piece> pieces, int size, Use use) {
  std::vector<Piece> round;
  int room = size;
  for (const Piece& piece : pieces) {
    for (int done = 0, taken; done < piece.tokens; done += taken) {
      taken = std::min(room, piece.tokens - done);
      round.push_back(piece.part(done, taken));
      if ((room -= taken) == 0) use(round), round.clear(), room = size;
    }
  }
  if (!round.empty()) use(round);
}

struct Batch {
  std::span<const int32_t> positions;
  std::span<const int32_t> owners;
  Rows<int32_t> page_table;

  // Checks every page that the tokens reach.
  std::vector<Piece> pieces(const Cache& cache) const;
};

void store(Cpu& cpu, Rows<float> x, const Batch& batch, const Cache& cache);

// Key head h starts at h * queries.dims of a cached row, and its values `values_at` further on.
struct KeyHeads {
  int count;
  int values_at;
};

void attend_pages(Cpu& cpu, Heads queries, const Cache& cache, KeyHeads key_heads,
                  std::span<const Piece> pieces, float scale, Heads out);

void attend_grouped(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch, float scale,
                    Heads out);

void attend_groups(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch,
                   Rows<int32_t> chosen, int group, float scale, Heads out);

}  // namespace moeray

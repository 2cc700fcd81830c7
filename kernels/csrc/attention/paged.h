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
  // Such a token's sliding window, in bfloat16. It comes first, and counts as whole pages.
  const uint16_t* window = nullptr;
  int window_rows = 0;
  bool cached = true;  // or the tokens are no part of the sequence, and each sees all of it

  int length() const { return first_position + cached * tokens; }
  Piece part(int skipped, int count) const {
    return {first_token + skipped, count, first_position + skipped, pages, chosen};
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

// The positions that `choose` gave each token, in groups of that many.
struct Chosen {
  Rows<int32_t> positions;
  int group = 1;

  // The piece's tokens that do not see every earlier position.
  Piece sparse_part(const Piece& piece) const { return piece.from_position(positions.dims); }
  // For those tokens.
  std::span<const int32_t> of(int token, int position) const {
    return {positions[token], size_t(positions.dims - (group - 1) + (position + 1) % group)};
  }
  // A piece for the tokens that see all, and one for each of the others.
  void split(const Piece& piece, std::vector<Piece>& parts) const;
  void check(const Batch& batch) const;
};

using Sinks = std::span<const float>;  // none, or for each head the score of a key without a value

// `out` may be `queries`.
void attend_pages(Cpu& cpu, Heads queries, const Cache& cache, KeyHeads key_heads,
                  std::span<const Piece> pieces, float scale, Heads out, Sinks sinks = {});

void attend_grouped(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch, float scale,
                    Heads out, Sinks sinks);

void attend_all(Cpu& cpu, Heads queries, const Cache& cache, int length, float scale, Heads out);

void attend_groups(Cpu& cpu, Heads queries, const Cache& cache, const Batch& batch,
                   Rows<int32_t> chosen, int group, float scale, Heads out);

}  // namespace moeray

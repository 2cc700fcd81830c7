#include "latent.h"

#include <algorithm>

#include "numbers.h"
#include "projections.h"

namespace moeray {
namespace {

constexpr int kRoundTokens = 32;  // absorbed together; bounds the scratch memory

class LatentAttention {
 public:
  LatentAttention(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                  float scale, Heads out)
      : cpu_(cpu),
        queries_(queries),
        out_(out),
        up_(up),
        cache_(cache),
        scale_(scale),
        rank_(up.value.columns),
        nope_(up.absorb.columns),
        rope_(cache.dims - rank_) {
    const int heads = queries.heads;
    require(rope_ > 0 && rope_ % 32 == 0 && out.dims > 0 && out.dims % 32 == 0,
            "rope and value sizes must be multiples of 32");
    require(queries.dims == nope_ + rope_ && out.tokens == queries.tokens && out.heads == heads,
            "queries must be [tokens, heads, nope + rope], and out [tokens, heads, value dims]");
    require(up.absorb.rows == heads * rank_ && up.value.rows == heads * out.dims &&
                up.expand.rows == heads * (nope_ + out.dims) && up.expand.columns == rank_,
            "the up-projections must match the heads");
    require(up.expand.format == kBF16Format, "the expanding matrix must be BF16");
  }

  // Expanding a key costs the same for any number of queries, and makes each of them cheaper.
  bool worth_expanding(const Piece& piece) const {
    const double seen = piece.first_position + piece.tokens / 2.;
    const double saved = piece.tokens * seen * (2 * rank_ - nope_ - out_.dims);
    return piece.tokens > kRoundTokens && saved > 1. * piece.length() * rank_ * (nope_ + out_.dims);
  }

  // Moves the queries to the latent's space and the results back, so keys are read as cached.
  // The pieces are adjacent.
  void absorbed(std::vector<Piece>& pieces) const {
    if (pieces.empty()) return;
    const int first = pieces[0].first_token, heads = queries_.heads;
    const int tokens = pieces.back().first_token + pieces.back().tokens - first;
    for (Piece& piece : pieces) piece.first_token -= first;
    thread_local Scratch scratch;
    float* memory = scratch.take<float>(size_t(tokens) * heads * (cache_.dims + rank_));
    const Heads given = queries_.slice(first, tokens);
    const Heads moved = Heads::dense(memory, tokens, heads, cache_.dims);
    const Heads mixed = Heads::dense(moved.at(tokens, 0), tokens, heads, rank_);
    Heads latent_part = moved;
    latent_part.dims = rank_;

    cpu_.pool.run_light(tokens, heads * rope_, [&](int t) {
      for (int h = 0; h < heads; ++h)
        std::copy_n(given.at(t, h) + nope_, rope_, moved.at(t, h) + rank_);
    });
    project_heads(cpu_, given, up_.absorb, latent_part);
    attend_pages(cpu_, moved, cache_, {1, 0}, pieces, scale_, mixed);
    project_heads(cpu_, mixed, up_.value, out_.slice(first, tokens));
    pieces.clear();
  }

  // Turns one page at a time into a head's keys and values.
  void expanded(const Piece& piece) const {
    const int wanted = ceil_div(cpu_.pool.threads(), queries_.heads);
    const int size = ceil_div(piece.tokens, std::max(wanted, ceil_div(piece.tokens, 1024)));
    const int parts = ceil_div(piece.tokens, size);
    cpu_.pool.run(parts * queries_.heads, [&](int task) {
      const int skipped = task % parts * size;
      const Piece part{piece.first_token + skipped, std::min(size, piece.tokens - skipped),
                       piece.first_position + skipped, piece.pages};
      attend_head(part, task / parts);
    });
  }

 private:
  void attend_head(const Piece& piece, int head) const {
    const Attention& kernel = cpu_.kernels.attention;
    std::vector<int32_t> positions(piece.tokens);
    std::vector<float*> queries(piece.tokens), outs(piece.tokens);
    for (int t = 0; t < piece.tokens; ++t) {
      positions[t] = piece.first_position + t;
      queries[t] = queries_.at(piece.first_token + t, head);
      outs[t] = out_.at(piece.first_token + t, head);
    }
    thread_local Scratch state, page;
    const int stride = queries_.dims + out_.dims;
    const Queries q{piece.tokens, queries_.dims, out_.dims, positions.data(),
                    state.take(kernel.state_bytes(piece.tokens, queries_.dims, out_.dims))};
    uint16_t* keys = page.take<uint16_t>(kPageTokens * stride);
    kernel.start(q, queries.data(), scale_);
    for (int place = 0, pages = ceil_div(piece.length(), kPageTokens); place < pages; ++place) {
      const Keys cached = cache_.read(cpu_.kernels, piece.pages, place, piece.length(),
                                      place + 1 < pages, {0, cache_.dims, 0, rank_});
      expand(cached.keys, cached.count, head, {keys, cached.count, stride, stride});
      kernel.attend(q, {keys, keys + queries_.dims, stride, cached.first_position, cached.count,
                        cached.upcoming});
    }
    kernel.finish(q, outs.data(), nullptr);
  }

  // A row of `out` is the key's nope and rope parts, and then the value.
  void expand(const uint16_t* cached, int count, int head, Rows<uint16_t> out) const {
    const Product& product = cpu_.kernels.expansion;
    thread_local Scratch group, row;
    // Always a whole page's form, so that a key does not depend on where a piece ends.
    std::byte* prepared = group.take(product.group_bytes(rank_, kPageTokens));
    float* latent = row.take<float>(rank_);
    for (int t = 0; t < kPageTokens; ++t) {
      const uint16_t* source = cached + std::min(t, count - 1) * cache_.dims;
      std::transform(source, source + rank_, latent, from_bf16);
      product.prepare(latent, rank_, t, kPageTokens, prepared);
      std::copy_n(source + rank_, rope_, out[t] + nope_);
    }
    const int panels = (nope_ + out_.dims) / kPanelRows;
    alignas(64) PanelRow rows[kGroupTokens];
    for (int i = 0; i < panels; ++i) {
      product.multiply(up_.expand.panel(head * panels + i), rank_, prepared, kPageTokens, rows);
      const int column = i * kPanelRows + (i * kPanelRows < nope_ ? 0 : rope_);
      for (int t = 0; t < count; ++t)
        std::transform(rows[t], rows[t] + kPanelRows, out[t] + column, to_bf16);
    }
  }

  Cpu& cpu_;
  Heads queries_, out_;
  const LatentMatrices& up_;
  Cache cache_;
  float scale_;
  int rank_, nope_, rope_;
};

}  // namespace

void attend_latent(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                   const Batch& batch, float scale, Heads out) {
  require(size_t(queries.tokens) == batch.positions.size(), "each query needs a position");
  const LatentAttention attention(cpu, queries, up, cache, scale, out);
  std::vector<Piece> round;
  int room = kRoundTokens;
  const auto flush = [&] { attention.absorbed(round), room = kRoundTokens; };
  for (Piece piece : batch.pieces(cache)) {
    if (!cpu.invariant && attention.worth_expanding(piece)) {
      flush();
      attention.expanded(piece);
      continue;
    }
    while (piece.tokens > 0) {
      const int taken = std::min(room, piece.tokens);
      round.push_back({piece.first_token, taken, piece.first_position, piece.pages});
      piece.first_token += taken, piece.first_position += taken, piece.tokens -= taken;
      if ((room -= taken) == 0) flush();
    }
  }
  flush();
}

}  // namespace moeray

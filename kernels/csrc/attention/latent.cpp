#include "attention/latent.h"

#include <algorithm>
#include <climits>

#include "attention/splits.h"
#include "weights/projections.h"

namespace moeray {
namespace {

constexpr int kRoundTokens = 32;  // absorbed together; bounds the scratch memory

class LatentAttention {
 public:
  LatentAttention(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                  const Chosen& chosen, float scale, Heads out)
      : cpu_(cpu),
        queries_(queries),
        out_(out),
        up_(up),
        cache_(cache),
        chosen_(chosen),
        scale_(scale),
        rank_(up.value.columns),
        nope_(up.absorb.columns),
        rope_(queries.dims - nope_) {
    const int heads = queries.heads;
    require(rope_ >= 0 && rope_ % 32 == 0 && out.dims > 0 && out.dims % 32 == 0,
            "rope and value sizes must be multiples of 32");
    require(rank_ + rope_ <= cache.dims, "a cached row must hold the latent and the rope key");
    require(out.tokens == queries.tokens && out.heads == heads,
            "queries must be [tokens, heads, nope + rope], and out [tokens, heads, value dims]");
    require(up.absorb.rows == heads * rank_ && up.value.rows == heads * out.dims &&
                up.expand.rows == heads * (nope_ + out.dims) && up.expand.columns == rank_,
            "the up-projections must match the heads");
    require(up.expand.format == kBF16Format, "the expanding matrix must be BF16");
  }

  void run(const Batch& batch) const {
    require(size_t(queries_.tokens) == batch.positions.size(), "each query needs a position");
    std::vector<Piece> waiting;
    const auto flush = [&] {
      in_rounds(waiting, kRoundTokens, [&](std::span<const Piece> round) { absorbed(round); });
      waiting.clear();
    };
    for (const Piece& piece : batch.pieces(cache_)) {
      if (cpu_.invariant || !worth_expanding(piece)) {
        waiting.push_back(piece);
        continue;
      }
      flush();
      expanded(piece);
    }
    flush();
  }

 private:
  struct Results {
    Rows<float> rows;
    float* log_sums = nullptr;
  };

  // Expanding a key costs the same for any number of queries, and makes each of them cheaper.
  // But every key is then expanded and scored, chosen or not.
  bool worth_expanding(const Piece& piece) const {
    const auto pairs = [](Piece p) { return p.tokens * (p.first_position + p.tokens / 2.); };
    const Piece sparse = chosen_.sparse_part(piece);
    const double read = pairs(piece) - pairs(sparse) + 1. * sparse.tokens * chosen_.positions.dims;
    const double expanding = 1. * piece.length() * rank_ * (nope_ + out_.dims);
    return piece.tokens > kRoundTokens &&
           expanding + pairs(piece) * (queries_.dims + out_.dims) < read * (2 * rank_ + rope_);
  }

  // Moves the queries to the latent's space and the results back, so keys are read as cached.
  // The pieces are adjacent.
  void absorbed(std::span<const Piece> pieces) const {
    const int first = pieces[0].first_token, heads = queries_.heads;
    const int tokens = pieces.back().first_token + pieces.back().tokens - first;
    std::vector<Piece> parts;
    for (const Piece& piece : pieces) chosen_.split(piece, parts);
    for (Piece& part : parts) part.first_token -= first;
    thread_local Scratch scratch;
    float* memory = scratch.take<float>(size_t(tokens) * heads * (2 * rank_ + rope_));
    const Heads given = queries_.slice(first, tokens);
    const Heads moved = Heads::dense(memory, tokens, heads, rank_ + rope_);
    const Heads mixed = Heads::dense(moved.at(tokens, 0), tokens, heads, rank_);
    Heads latent_part = moved;
    latent_part.dims = rank_;

    cpu_.threads.run_light(tokens, heads * rope_, [&](int t) {
      for (int h = 0; h < heads; ++h)
        std::copy_n(given.at(t, h) + nope_, rope_, moved.at(t, h) + rank_);
    });
    project_heads(cpu_, given, up_.absorb, latent_part);
    attend_pages(cpu_, moved, cache_, {1, 0}, parts, scale_, mixed);
    project_heads(cpu_, mixed, up_.value, out_.slice(first, tokens));
  }

  // A head's pages are dealt to that many tasks, so that the threads finish together. Sharing out
  // its tokens would have each task expand every key.
  int splits_of(const Piece& piece) const {
    const int threads = cpu_.splitting_threads(), heads = queries_.heads;
    const int pages = ceil_div(piece.length(), kPageTokens);
    const auto time = [&](int splits) {
      return ceil_div(heads * splits, threads) * (ceil_div(pages, splits) + 1);
    };
    int best = 1;
    for (int splits = 2; splits <= std::min(pages, ceil_div(3 * threads, heads)); ++splits) {
      if (time(splits) < 0.9 * time(best)) best = splits;
    }
    return best;
  }

  // Turns one page at a time into a head's keys and values.
  void expanded(const Piece& piece) const {
    const int heads = queries_.heads, splits = splits_of(piece);
    const int wanted = splits > 1 ? 1 : std::max(cpu_.threads.size() / heads, 1);
    const int size = ceil_div(piece.tokens, std::max(wanted, ceil_div(piece.tokens, 1024)));
    const int parts = ceil_div(piece.tokens, size);
    const Rows<uint64_t> seen = masks(piece);
    const size_t rows = size_t(heads) * piece.tokens;  // of a split: [heads][tokens]
    thread_local Scratch scratch;
    float* partials = splits > 1 ? scratch.take<float>(splits * rows * (out_.dims + 1)) : nullptr;
    float* log_sums = partials ? partials + splits * rows * out_.dims : nullptr;
    cpu_.threads.run(splits * heads * parts, [&](int task) {
      const int skipped = task % parts * size, head = task / parts % heads;
      const int split = task / parts / heads;
      Rows<uint64_t> own = seen;
      if (own.data) own.data += skipped;
      const Piece part = piece.part(skipped, std::min(size, piece.tokens - skipped));
      const size_t row = split * rows + size_t(head) * piece.tokens + skipped;
      Results results{{out_.at(part.first_token, head), part.tokens, out_.dims, out_.token_stride}};
      if (partials)
        results = {{partials + row * out_.dims, part.tokens, out_.dims, out_.dims}, log_sums + row};
      attend_head(part, head, own, split, splits, results);
    });
    if (!partials) return;
    cpu_.threads.run(rows, [&](size_t row) {
      const Splits each{splits, rows, partials + row * out_.dims, log_sums + row};
      each.merge(out_.dims, out_.at(piece.first_token + row % piece.tokens, row / piece.tokens));
    });
  }

  // [pages][tokens]: a bit for each key that a token has chosen. Null if they see all.
  Rows<uint64_t> masks(const Piece& piece) const {
    if (chosen_.sparse_part(piece).tokens == 0) return {};
    const int pages = ceil_div(piece.length(), kPageTokens);
    thread_local Scratch scratch;
    const Rows<uint64_t> seen{scratch.take<uint64_t>(size_t(pages) * piece.tokens), pages,
                              piece.tokens, piece.tokens};
    cpu_.threads.run(piece.tokens, [&](int t) {
      const bool all = piece.first_position + t < chosen_.positions.dims;
      for (int page = 0; page < pages; ++page) seen[page][t] = all ? UINT64_MAX : 0;
      if (all) return;
      for (int position : chosen_.of(piece.first_token + t, piece.first_position + t))
        seen[position / kPageTokens][t] |= uint64_t{1} << position % kPageTokens;
    });
    return seen;
  }

  void attend_head(const Piece& piece, int head, Rows<uint64_t> seen, int split, int splits,
                   Results results) const {
    const Attention& kernel = cpu_.kernels.attention;
    std::vector<int32_t> positions(piece.tokens);
    std::vector<float*> queries(piece.tokens), outs(piece.tokens);
    for (int t = 0; t < piece.tokens; ++t) {
      positions[t] = piece.first_position + t;
      queries[t] = queries_.at(piece.first_token + t, head);
      outs[t] = results.rows[t];
    }
    thread_local Scratch state, page;
    const int stride = queries_.dims + out_.dims;
    const Queries q{piece.tokens, queries_.dims, out_.dims, positions.data(),
                    state.take(kernel.state_bytes(piece.tokens, queries_.dims, out_.dims))};
    uint16_t* keys = page.take<uint16_t>(kPageTokens * stride);
    kernel.start(q, queries.data(), scale_);
    for (int place = split; place * kPageTokens < piece.length(); place += splits) {
      const Keys cached = cache_.read(cpu_.kernels, piece.pages, place, piece.length(),
                                      place + splits, {0, rank_ + rope_, 0, rank_});
      expand(cached, head, {keys, cached.count, stride, stride});
      kernel.attend(q, {keys, keys + queries_.dims, stride, cached.first_position, cached.count,
                        cached.upcoming, seen.data ? seen[place] : nullptr});
    }
    kernel.finish(q, outs.data(), results.log_sums);
  }

  // A row of `out` is the key's nope and rope parts, and then the value.
  void expand(const Keys& cached, int head, Rows<uint16_t> out) const {
    const int count = cached.count;
    const Product& product = cpu_.kernels.expansion;
    thread_local Scratch group, row;
    // Always a whole page's form, so that a key does not depend on where a piece ends.
    std::byte* prepared = group.take(product.group_bytes(rank_, kPageTokens));
    float* latent = row.take<float>(rank_);
    for (int t = 0; t < kPageTokens; ++t) {
      const uint16_t* source = cached.keys + std::min(t, count - 1) * cached.stride;
      cpu_.kernels.widen_row(source, rank_, latent);
      product.prepare(latent, rank_, t, kPageTokens, prepared);
      std::copy_n(source + rank_, rope_, out[t] + nope_);
    }
    const int panels = (nope_ + out_.dims) / kPanelRows;
    alignas(64) PanelRow rows[kGroupTokens];
    for (int i = 0; i < panels; ++i) {
      product.multiply(up_.expand.panel(head * panels + i), rank_, prepared, kPageTokens, rows);
      const int column = i * kPanelRows + (i * kPanelRows < nope_ ? 0 : rope_);
      cpu_.kernels.narrow_rows(rows, count, out.data + column, out.stride);
    }
  }

  Cpu& cpu_;
  Heads queries_, out_;
  const LatentMatrices& up_;
  Cache cache_;
  Chosen chosen_;
  float scale_;
  int rank_, nope_, rope_;
};

}  // namespace

void attend_latent(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                   const Batch& batch, float scale, Heads out) {
  LatentAttention(cpu, queries, up, cache, {{.dims = INT_MAX}}, scale, out).run(batch);
}

void attend_sparse(Cpu& cpu, Heads queries, const LatentMatrices& up, const Cache& cache,
                   const Batch& batch, Rows<int32_t> chosen, int group, float scale, Heads out) {
  const Chosen choice{chosen, group};
  choice.check(batch);
  LatentAttention(cpu, queries, up, cache, choice, scale, out).run(batch);
}

}  // namespace moeray

#include "attention/window.h"

#include "core/numbers.h"
#include "recurrent/ring.h"

namespace moeray {
namespace {

KeyHeads key_heads_of(Heads queries, int row_dims) {
  require(queries.dims > 0 && queries.dims % 32 == 0, "a head's size must be a multiple of 32");
  if (row_dims == queries.dims) return {1, 0};
  const int count = row_dims / (2 * queries.dims);
  require(count > 0 && row_dims == 2 * count * queries.dims && queries.heads % count == 0,
          "a row must be one head, or key and value heads that the query heads share evenly");
  return {count, row_dims / 2};
}

// A piece for each token. Its window starts a page, so it needs no mask.
std::vector<Piece> lay_out_windows(Cpu& cpu, const SlidingWindow& window, const SlotBatch& slots) {
  const Ring ring(window.rows, window.size - 1, window.ring, slots);
  const auto start_of = [&](int position) {
    return std::max(position + 1 - window.size, std::min(window.first, position));
  };
  std::vector<const float*> sources;
  for (const Run& run : ring.runs()) {
    for (int position = start_of(run.start); position < run.stop(); ++position)
      sources.push_back(ring.at(run, position));
  }
  const size_t dims = window.rows.dims;
  thread_local Scratch scratch;
  // The kernels may read all of a page.
  uint16_t* rows = scratch.take<uint16_t>((sources.size() + kPageTokens) * dims);
  cpu.threads.run_light(sources.size(), dims, [&](int i) {
    std::transform(sources[i], sources[i] + dims, rows + i * dims, to_bf16);
  });

  std::vector<Piece> pieces;
  for (const Run& run : ring.runs()) {
    for (int position = run.start; position < run.stop(); ++position) {
      const int count = position + 1 - start_of(position);
      const int length = ceil_div(count, kPageTokens) * kPageTokens;
      const uint16_t* own = rows + (start_of(position) - start_of(run.start)) * dims;
      pieces.push_back({run.token_at(position), 1, length - 1, nullptr, nullptr, own, count});
    }
    rows += (run.stop() - start_of(run.start)) * dims;
  }
  return pieces;
}

// `all` keeps the list of rows for tokens that see every one.
void add_compressed(const CompressedRows& compressed, const Batch& batch, std::span<Piece> pieces,
                    std::vector<int32_t>& all) {
  const auto& [cache, group, chosen] = compressed;
  const int spacing = group / cache.tokens_per_row();  // a group may span pages
  require(spacing > 0 && group % cache.tokens_per_row() == 0, "a group must be whole cached rows");
  require(!chosen.data || (spacing == 1 && size_t(chosen.count) == pieces.size()),
          "chosen must be [tokens, top], and its groups within a page");
  for (const Piece& sequence : batch.pieces(cache)) {
    while (!chosen.data && int(all.size()) < sequence.length() / group)
      all.push_back((all.size() + 1) * spacing - 1);
  }
  for (Piece& piece : pieces) {
    const int t = piece.first_token, finished = (batch.positions[t] + 1) / group;
    const int count = chosen.data ? std::min(finished, chosen.dims) : finished;
    piece.pages = batch.page_table[batch.owners[t]];
    piece.chosen = chosen.data ? chosen[t] : all.data();
    piece.first_position += count;
    if (!chosen.data || !count) continue;
    const auto [least, most] = std::ranges::minmax(std::span(piece.chosen, count));
    require(least >= 0 && most < finished, "a token has chosen what it cannot see");
  }
}

}  // namespace

void attend_window(Cpu& cpu, Heads queries, const SlidingWindow& window,
                   const CompressedRows& compressed, const Batch& batch, const SlotBatch& slots,
                   Sinks sinks, float scale, Heads out) {
  require(queries.tokens == window.rows.count && out.tokens == queries.tokens &&
              out.heads == queries.heads && out.dims == queries.dims,
          "queries and out must both be [tokens, heads, dims]");
  require(window.size > 0 && window.first >= 0, "a window must hold its own token");
  require(!compressed.group || compressed.cache.dims == window.rows.dims,
          "compressed rows must be like the window's");
  const KeyHeads key_heads = key_heads_of(queries, window.rows.dims);
  std::vector<Piece> pieces = lay_out_windows(cpu, window, slots);
  std::vector<int32_t> all;
  if (compressed.group) add_compressed(compressed, batch, pieces, all);
  attend_pages(cpu, queries, compressed.cache, key_heads, pieces, scale, out, sinks);
}

}  // namespace moeray

#include "attention/indexer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moeray {
namespace {

// Both bound the scratch memory.
constexpr int kRoundTokens = 32, kRoundScores = 1 << 22;
constexpr int kSamples = 2048;

// Larger is better, and of equal ranks the earlier position.
int64_t merit(int32_t rank, int32_t position) { return int64_t{rank} * (1LL << 32) - position; }

// Leaves the `count` best in front, and returns the least of them.
template <class T>
T least_of_best(std::span<T> values, int count) {
  if (count == 0) return std::numeric_limits<T>::max();
  std::ranges::nth_element(values, values.begin() + count - 1, std::greater());
  return values[count - 1];
}

// Lists at least the `wanted` best positions, ascending. A sample says how high they score.
std::span<const int32_t> candidates(std::span<const int32_t> ranks, int wanted) {
  const int length = ranks.size(), step = length / kSamples;
  int32_t floor = INT32_MIN;
  if (step > 1 && length > 2 * wanted) {
    int32_t sample[kSamples];
    for (int i = 0; i < kSamples; ++i) sample[i] = ranks[i * step];
    const double expected = double(wanted) / step;
    const int safe = std::min<int>(expected + 4 * std::sqrt(expected) + 4, kSamples);
    floor = least_of_best<int32_t>(sample, safe);
  }
  thread_local Scratch scratch;
  int32_t* listed = scratch.take<int32_t>(std::bit_ceil(ranks.size()));
  for (;; floor = INT32_MIN) {
    int count = 0;
    for (int i = 0; i < length; ++i) listed[count] = i, count += ranks[i] >= floor;
    if (count >= wanted) return {listed, size_t(count)};
  }
}

// One token's choice. Those of its positions that score about as high as the last chosen one are
// in doubt, until their exact scores decide.
struct Choice {
  int token, rows, length;  // the length counts blocks, if those are chosen
  const int32_t* pages;
  const int32_t* listed_rows;  // null if it may choose any
  int32_t* ranks;              // rough by position, and then exact by doubtful one
  std::span<int32_t> sure, doubtful;

  void shortlist() const {
    const int wanted = sure.size() + doubtful.size();
    const auto listed = candidates({ranks, size_t(length)}, wanted);
    const auto merit_of = [&](int32_t position) { return merit(ranks[position], position); };
    thread_local Scratch scratch;
    const std::span merits(scratch.take<int64_t>(std::bit_ceil(listed.size())), listed.size());
    std::ranges::transform(listed, merits.begin(), merit_of);
    const int64_t least = least_of_best(merits, wanted);
    const int64_t least_sure = least_of_best(merits.first(wanted), sure.size());
    int32_t *next_sure = sure.data(), *next_doubtful = doubtful.data();
    for (int32_t position : listed) {
      const int64_t found = merit_of(position);
      if (found >= least) *(found >= least_sure ? next_sure : next_doubtful)++ = position;
    }
  }

  void decide(std::span<int32_t> chosen) const {
    thread_local Scratch scratch;
    const std::span merits(scratch.take<int64_t>(doubtful.size()), doubtful.size());
    std::transform(ranks, ranks + doubtful.size(), doubtful.begin(), merits.begin(), merit);
    const int64_t least = least_of_best(merits, chosen.size() - sure.size());
    size_t kept = 0;
    for (size_t i = 0; i < doubtful.size(); ++i) {
      if (merit(ranks[i], doubtful[i]) >= least) doubtful[kept++] = doubtful[i];
    }
    std::ranges::merge(sure, doubtful.first(kept), chosen.begin());
  }
};

class Indexer {
 public:
  // It chooses `top` blocks of rows for each token. The newest is among them, unless they are rows.
  Indexer(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache, Rows<int32_t> chosen,
          int top, int block = 1)
      : cpu_(cpu),
        scoring_(cpu.kernels.scoring),
        queries_(queries),
        weights_(weights),
        cache_(cache),
        chosen_(chosen),
        group_(cache.tokens_per_row()),
        top_(top),
        block_(block),
        margin_(top_ / 8 + 8),
        columns_{cache.dims - queries.dims, queries.dims, cache.dims - queries.dims, 0} {
    require(queries.heads > 0 && queries.dims > 0 && queries.dims % 32 == 0 &&
                queries.dims <= std::min(kMostIndexDims, cache.dims),
            "an index head's size must be a multiple of 32, at most 256, that fits a cached row");
    require(weights.count == queries.tokens && weights.dims == queries.heads &&
                chosen.count == queries.tokens && top > 0,
            "weights must be [tokens, index heads], and chosen [tokens, top]");
    require(block > 0 && kPageTokens % block == 0, "a block's size must divide 64");
  }

  std::vector<Piece> pieces(const Batch& batch) const {
    require(size_t(queries_.tokens) == batch.positions.size(), "each query needs a position");
    return batch.pieces(cache_);
  }

  // Fewer than `top` are followed by -1.
  void run(std::span<const Piece> pieces) const {
    std::vector<Piece> beyond;
    int stride = kPageTokens;
    for (const Piece& piece : pieces) {
      const Piece rest = piece.from_position((top_ * block_ + 1) * group_ - 1);
      cpu_.threads.run_light(piece.tokens - rest.tokens, top_, [&](int t) {
        int32_t* all = chosen_[piece.first_token + t];
        const int count = ceil_div((piece.first_position + t + 1) / group_, block_);
        for (int i = 0; i < top_; ++i) all[i] = i >= count ? -1 : row_of(piece.chosen, i);
      });
      beyond.push_back(rest);
      stride = std::max(stride, ceil_div(piece.length() / group_, kPageTokens) * kPageTokens);
    }
    in_rounds(beyond, std::clamp(kRoundScores / stride, 1, kRoundTokens),
              [&](std::span<const Piece> round) { search(round, stride); });
  }

 private:
  static int32_t row_of(const int32_t* listed, int index) { return listed ? listed[index] : index; }

  // For tokens that have more rows than they may choose, and at most `stride`.
  void search(std::span<const Piece> pieces, size_t stride) const {
    const int sure = std::max(top_ - margin_, 0);
    const size_t most = top_ + margin_;
    size_t tokens = 0;
    for (const Piece& piece : pieces) tokens += piece.tokens;
    thread_local Scratch scores, lists;
    int32_t* ranks = scores.take<int32_t>(std::bit_ceil(tokens * stride));
    int32_t* listed = lists.take<int32_t>(tokens * most);
    std::vector<Choice> choices;
    for (const Piece& piece : pieces) {
      for (int t = 0; t < piece.tokens; ++t, ranks += stride, listed += most) {
        const int rows = (piece.first_position + t + 1) / group_, length = ceil_div(rows, block_);
        const std::span both(listed, std::min<size_t>(most, length));
        choices.push_back({piece.first_token + t, rows, length, piece.pages, piece.chosen, ranks,
                           both.first(sure), both.subspan(sure)});
      }
    }
    score_roughly(pieces, choices, stride);
    cpu_.threads.run(tokens, [&](int i) {
      if (block_ > 1) rank_blocks(choices[i]);
      choices[i].shortlist();
    });
    const int pages = ceil_div((most - sure) * block_, kPageTokens);
    cpu_.threads.run(tokens * pages, [&](int i) { score_exactly(choices[i / pages], i % pages); });
    cpu_.threads.run(tokens, [&](int i) {
      int32_t* chosen = chosen_[choices[i].token];
      choices[i].decide({chosen, size_t(top_)});
      for (int32_t& row : std::span(chosen, top_)) row = row_of(choices[i].listed_rows, row);
    });
  }

  void rank_blocks(const Choice& choice) const {
    for (int i = 0; i < choice.length - 1; ++i)
      choice.ranks[i] = std::ranges::max(std::span(choice.ranks + i * block_, block_));
    choice.ranks[choice.length - 1] = INT32_MAX;
  }

  IndexQuery query(int token) const {
    return {queries_.heads, queries_.dims, queries_.at(token, 0), queries_.head_stride,
            weights_[token]};
  }

  // A task is one page for all of a piece's tokens, so even one token is shared out.
  void score_roughly(std::span<const Piece> pieces, std::span<const Choice> choices,
                     size_t stride) const {
    const size_t bytes = scoring_.query_bytes(queries_.heads, queries_.dims);
    thread_local Scratch scratch;
    std::byte* rounded = scratch.take(choices.size() * bytes);
    cpu_.threads.run_light(choices.size(), bytes, [&](int i) {
      scoring_.round(query(choices[i].token), rounded + i * bytes);
    });
    std::vector<int> first_tasks{0}, first_choices{0};
    for (const Piece& piece : pieces) {
      first_tasks.push_back(first_tasks.back() + ceil_div(piece.length() / group_, kPageTokens));
      first_choices.push_back(first_choices.back() + piece.tokens);
    }
    cpu_.threads.run(first_tasks.back(), [&](int task) {
      const int index = std::ranges::upper_bound(first_tasks, task) - first_tasks.begin() - 1;
      const Piece& piece = pieces[index];
      const int place = task - first_tasks[index], first = first_choices[index];
      const size_t rows = piece.length() / group_;
      const Keys page =
          piece.chosen
              ? cache_.gather(cpu_.kernels, piece.pages, {piece.chosen, rows}, place, columns_)
              : cache_.read(cpu_.kernels, piece.pages, place, rows, place + 1, columns_);
      scoring_.rough({piece.tokens, queries_.heads, queries_.dims, rounded + first * bytes}, page,
                     choices[first].ranks + page.first_position, stride);
    });
  }

  void score_exactly(const Choice& choice, int place) const {
    const int first = place * kPageTokens / block_;
    const int count = std::min<int>(kPageTokens / block_, choice.doubtful.size() - first);
    if (count <= 0) return;
    int32_t rows[kPageTokens], ranks[kPageTokens];
    for (int i = 0; i < count * block_; ++i) {
      const int index = choice.doubtful[first + i / block_] * block_ + i % block_;
      rows[i] = row_of(choice.listed_rows, std::min(index, choice.rows - 1));
    }
    const std::span wanted(rows, count * block_);
    const Keys page = cache_.gather(cpu_.kernels, choice.pages, wanted, 0, columns_);
    scoring_.exact(query(choice.token), page, ranks);
    for (int i = 0; i < count; ++i) {
      const bool newest = block_ > 1 && choice.doubtful[first + i] == choice.length - 1;
      choice.ranks[first + i] =
          newest ? INT32_MAX : std::ranges::max(std::span(ranks + i * block_, block_));
    }
  }

  Cpu& cpu_;
  const Scoring& scoring_;
  Heads queries_;
  Rows<float> weights_;
  Cache cache_;
  Rows<int32_t> chosen_;
  int group_, top_, block_;  // tokens to a row, blocks to choose, and rows to a block
  int margin_;  // how many places 8 bits may move a position without changing the choice
  Columns columns_;
};

}  // namespace

void layer_norm(Cpu& cpu, Rows<float> x, std::span<const float> weight, std::span<const float> bias,
                float eps, Rows<float> out) {
  require(x.count == out.count && x.dims == out.dims, "out must have the input's shape");
  require(weight.size() == size_t(x.dims) && bias.size() == weight.size(),
          "the norm needs a weight and a bias for each value");
  cpu.threads.run_light(x.count, 8 * x.dims, [&](int t) {
    const float mean = std::accumulate(x[t], x[t] + x.dims, 0.f) / x.dims;
    float squares = 0;
    for (int i = 0; i < x.dims; ++i) squares += (x[t][i] - mean) * (x[t][i] - mean);
    const float inverse = 1 / std::sqrt(squares / x.dims + eps);
    for (int i = 0; i < x.dims; ++i) out[t][i] = (x[t][i] - mean) * inverse * weight[i] + bias[i];
  });
}

void choose(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache, const Batch& batch,
            Rows<int32_t> chosen) {
  const int group = cache.tokens_per_row(), top = chosen.dims / group;
  require((chosen.dims + 1) % group == 0,
          "chosen must hold whole groups, and all but one token of another");
  const Indexer indexer(cpu, queries, weights, cache, chosen, top);
  indexer.run(indexer.pieces(batch));
  if (group == 1) return;
  // From the chosen groups to their positions, and then those of the unfinished one.
  cpu.threads.run_light(chosen.count, chosen.dims, [&](int t) {
    const int length = batch.positions[t] + 1, whole = std::min(length / group, top) * group;
    const int unfinished = length - length % group - whole;
    int32_t* own = chosen[t];
    for (int i = whole; i < chosen.dims; ++i)
      own[i] = unfinished + i < length ? unfinished + i : -1;
    for (int i = whole - 1; i >= 0; --i) own[i] = own[i / group] * group + i % group;
  });
}

void choose_rows(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache,
                 const Batch& batch, Rows<int32_t> chosen, const Blocks& among) {
  const Indexer indexer(cpu, queries, weights, cache, chosen, chosen.dims);
  const std::vector<Piece> pieces = indexer.pieces(batch);
  if (!among.size) return indexer.run(pieces);
  require(among.chosen.count == chosen.count && among.chosen.dims > 0, "each token needs blocks");
  const int group = cache.tokens_per_row(), size = among.size, most = among.chosen.dims * size;
  std::vector<Piece> free, confined;
  for (const Piece& piece : pieces) {
    confined.push_back(piece.from_position((most + 1) * group - 1));
    free.push_back(piece.part(0, piece.tokens - confined.back().tokens));
  }
  indexer.run(free);
  in_rounds(confined, kRoundTokens, [&](std::span<const Piece> round) {
    thread_local Scratch scratch;
    int32_t* rows = scratch.take<int32_t>(size_t(kRoundTokens) * most);
    std::vector<Piece> singles;
    for (const Piece& piece : round) {
      for (int t = piece.first_token; t < piece.first_token + piece.tokens; ++t, rows += most) {
        const int last = (batch.positions[t] + 1) / group - 1;
        const auto [least, newest] = std::ranges::minmax(std::span(among.chosen[t], most / size));
        require(least >= 0 && newest == last / size &&
                    std::ranges::count(std::span(among.chosen[t], most / size - 1), newest) == 0,
                "a token's blocks must end with its newest");
        for (int i = 0; i < most; i += size)
          std::iota(rows + i, rows + i + size, among.chosen[t][i / size] * size);
        const int count = most - size + last % size + 1;
        singles.push_back({t, 1, count * group - 1, piece.pages, rows});
      }
    }
    indexer.run(singles);
  });
}

void choose_blocks(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache,
                   const Batch& batch, const Blocks& blocks) {
  require(blocks.size > 1, "a block must have several rows");
  const Indexer indexer(cpu, queries, weights, cache, blocks.chosen, blocks.chosen.dims,
                        blocks.size);
  indexer.run(indexer.pieces(batch));
}

}  // namespace moeray

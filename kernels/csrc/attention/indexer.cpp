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
  int token, position, length;
  const int32_t* pages;
  int32_t* ranks;  // rough by position, and then exact by doubtful one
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
  Indexer(Cpu& cpu, Heads queries, Rows<float> weights, const Cache& cache, Rows<int32_t> chosen)
      : cpu_(cpu),
        scoring_(cpu.kernels.scoring),
        queries_(queries),
        weights_(weights),
        cache_(cache),
        chosen_(chosen),
        group_(cache.tokens_per_row()),
        top_(chosen.dims / group_),
        margin_(top_ / 8 + 8),
        columns_{cache.dims - queries.dims, queries.dims, cache.dims - queries.dims, 0} {}

  // For tokens that have more positions than they may choose, and at most `stride`.
  void run(std::span<const Piece> pieces, size_t stride) const {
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
        const int length = (piece.first_position + t + 1) / group_;
        const std::span both(listed, std::min<size_t>(most, length));
        choices.push_back({piece.first_token + t, piece.first_position + t, length, piece.pages,
                           ranks, both.first(sure), both.subspan(sure)});
      }
    }
    score_roughly(pieces, choices, stride);
    cpu_.threads.run(tokens, [&](int i) { choices[i].shortlist(); });
    const int pages = ceil_div(most - sure, kPageTokens);
    cpu_.threads.run(tokens * pages, [&](int i) { score_exactly(choices[i / pages], i % pages); });
    cpu_.threads.run(tokens, [&](int i) {
      int32_t* chosen = chosen_[choices[i].token];
      choices[i].decide({chosen, size_t(top_)});
      if (group_ > 1) spread(chosen, choices[i].position);
    });
  }

 private:
  // From the chosen groups to their positions, and then those of the unfinished one.
  void spread(int32_t* chosen, int position) const {
    const int rest = (position + 1) % group_;
    for (int i = 0; i < group_ - 1; ++i)
      chosen[top_ * group_ + i] = i < rest ? position + 1 - rest + i : -1;
    for (int i = top_ * group_ - 1; i >= 0; --i)
      chosen[i] = chosen[i / group_] * group_ + i % group_;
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
      const Keys page = cache_.read(cpu_.kernels, piece.pages, place, piece.length() / group_,
                                    place + 1, columns_);
      scoring_.rough({piece.tokens, queries_.heads, queries_.dims, rounded + first * bytes}, page,
                     choices[first].ranks + page.first_position, stride);
    });
  }

  void score_exactly(const Choice& choice, int place) const {
    if (size_t(place) * kPageTokens >= choice.doubtful.size()) return;
    const Keys page = cache_.gather(cpu_.kernels, choice.pages, choice.doubtful, place, columns_);
    scoring_.exact(query(choice.token), page, choice.ranks + page.first_position);
  }

  Cpu& cpu_;
  const Scoring& scoring_;
  Heads queries_;
  Rows<float> weights_;
  Cache cache_;
  Rows<int32_t> chosen_;
  int group_, top_;  // tokens to a key, and keys to choose
  int margin_;       // how many places 8 bits may move a position without changing the choice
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
  require(queries.heads > 0 && queries.dims > 0 && queries.dims % 32 == 0 &&
              queries.dims <= std::min(kMostIndexDims, cache.dims),
          "an index head's size must be a multiple of 32, at most 256, that fits a cached row");
  require(size_t(queries.tokens) == batch.positions.size() && weights.count == queries.tokens &&
              weights.dims == queries.heads && chosen.count == queries.tokens && chosen.dims > 0,
          "weights must be [tokens, index heads], and chosen [tokens, top]");
  const int top = chosen.dims, group = cache.tokens_per_row();
  require(top >= group && (top + 1) % group == 0,
          "chosen must hold whole groups, and all but one token of another");
  std::vector<Piece> beyond;
  int stride = kPageTokens;
  for (const Piece& piece : batch.pieces(cache)) {
    const Piece rest = piece.from_position(top);
    cpu.threads.run_light(piece.tokens - rest.tokens, top, [&](int t) {
      int32_t *all = chosen[piece.first_token + t], *end = all + piece.first_position + t + 1;
      std::iota(all, end, 0);
      std::fill(end, all + top, -1);
    });
    beyond.push_back(rest);
    stride = std::max(stride, ceil_div(piece.length() / group, kPageTokens) * kPageTokens);
  }
  const Indexer indexer(cpu, queries, weights, cache, chosen);
  in_rounds(beyond, std::clamp(kRoundScores / stride, 1, kRoundTokens),
            [&](std::span<const Piece> round) { indexer.run(round, stride); });
}

}  // namespace moeray

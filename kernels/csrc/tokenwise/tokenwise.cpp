#include "tokenwise/tokenwise.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "weights/unpack.h"

namespace moeray {
namespace {

constexpr int kMostExperts = 2048;

void require_same_shape(Rows<float> x, Rows<float> out) {
  require(x.count == out.count && x.dims == out.dims, "out must have the input's shape");
}

void score(const float* logits, int count, Router::Scoring scoring, float* scores) {
  if (scoring == Router::kRootOfSoftplus) {
    for (int i = 0; i < count; ++i)
      scores[i] = std::sqrt(logits[i] > 20 ? logits[i] : std::log1p(std::exp(logits[i])));
    return;
  }
  if (scoring == Router::kSigmoid) {
    for (int i = 0; i < count; ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
    return;
  }
  const float largest = *std::max_element(logits, logits + count);
  float total = 0;
  for (int i = 0; i < count; ++i) total += scores[i] = std::exp(logits[i] - largest);
  for (int i = 0; i < count; ++i) scores[i] /= total;
}

void weigh(const float* scores, std::span<const int32_t> ids, const Router& router,
           float* weights) {
  float total = 0;
  for (int id : ids) total += scores[id];
  const float factor = router.normalize ? router.scale / (total + 1e-20f) : router.scale;
  for (int id : ids) *weights++ = scores[id] * factor;
}

// The place of the first largest value. std::max_element would wait on a load for each one.
int best_of(const float* values, int count) {
  int best = 0;
  float largest = values[0];
  for (int i = 1; i < count; ++i) {
    if (values[i] > largest) [[unlikely]]
      best = i, largest = values[i];
  }
  return best;
}

int take_best(float* values, int count) {
  const int best = best_of(values, count);
  values[best] = -INFINITY;
  return best;
}

void strike_losing_groups(float* ranks, int experts, const Router& router) {
  const int size = experts / router.groups;
  float totals[kMostExperts], members[kMostExperts];
  for (int g = 0; g < router.groups; ++g) {
    const float* group = ranks + g * size;
    std::copy_n(group, size, members);
    totals[g] = 0;
    for (int i = 0; i < router.group_best; ++i) totals[g] += group[take_best(members, size)];
  }
  for (int i = 0; i < router.kept_groups; ++i) take_best(totals, router.groups);
  for (int g = 0; g < router.groups; ++g) {
    if (totals[g] != -INFINITY) std::fill_n(ranks + g * size, size, -INFINITY);
  }
}

}  // namespace

float dot(const float* x, const float* y, int count) {
  float sums[16] = {};  // independent, so that they fit in vectors
  int i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int lane = 0; lane < 16; ++lane) sums[lane] += x[i + lane] * y[i + lane];
  }
  for (; i < count; ++i) sums[0] += x[i] * y[i];
  return std::accumulate(sums, sums + 16, 0.f);
}

void embed(Cpu& cpu, const Matrix& table, std::span<const int32_t> tokens, float scale,
           Rows<float> out) {
  require(size_t(out.count) == tokens.size() && out.dims == table.columns,
          "out must be [tokens, table columns]");
  for (int token : tokens) require(token >= 0 && token < table.rows, "a token is not in the table");
  cpu.threads.run(out.count, [&](int t) {
    unpack_row(table, tokens[t], out[t]);
    for (float& value : std::span(out[t], out.dims)) value *= scale;
  });
}

void gather(Cpu& cpu, Rows<float> x, std::span<const int32_t> rows, Rows<float> out) {
  require(size_t(out.count) == rows.size() && out.dims == x.dims, "out must be [rows, dims]");
  for (int row : rows) require(row >= 0 && row < x.count, "a row is out of range");
  cpu.threads.run_light(out.count, x.dims, [&](int i) { std::copy_n(x[rows[i]], x.dims, out[i]); });
}

void copy(Cpu& cpu, Rows<float> x, Rows<float> out) {
  require_same_shape(x, out);
  cpu.threads.run_light(x.count, x.dims, [&](int t) { std::copy_n(x[t], x.dims, out[t]); });
}

void add(Cpu& cpu, Rows<float> x, float scale, Rows<float> out) {
  require_same_shape(x, out);
  cpu.threads.run_light(x.count, x.dims, [&](int t) {
    std::transform(x[t], x[t] + x.dims, out[t], out[t],
                   [scale](float more, float sum) { return sum + scale * more; });
  });
}

void add_bias(Cpu& cpu, std::span<const float> bias, Rows<float> out) {
  require(bias.size() == size_t(out.dims), "there must be a bias for each value");
  cpu.threads.run_light(out.count, out.dims, [&](int t) {
    std::transform(bias.begin(), bias.end(), out[t], out[t], std::plus());
  });
}

void rms_norm(Cpu& cpu, Rows<float> x, std::span<const float> weight, float eps, Rows<float> out) {
  require_same_shape(x, out);
  const int run = weight.size();
  require(run > 0 && x.dims % run == 0, "a row must be whole runs as long as the norm's weights");
  cpu.threads.run_light(x.count, x.dims, [&](int t) {
    for (int at = 0; at < x.dims; at += run) {
      const float* values = x[t] + at;
      const float inverse = 1 / std::sqrt(dot(values, values, run) / run + eps);
      std::transform(values, values + run, weight.data(), out[t] + at,
                     [inverse](float value, float w) { return value * inverse * w; });
    }
  });
}

void rotate(Cpu& cpu, Heads x, Rows<float> cos_sin, bool adjacent_pairs) {
  require(cos_sin.count == x.tokens && cos_sin.dims == x.dims && x.dims % 2 == 0,
          "cos_sin must be [tokens, dims], in pairs");
  const int pairs = x.dims / 2;
  const auto turn = [](float& a, float& b, float cosine, float sine) {
    const float first = a * cosine - b * sine;
    b = a * sine + b * cosine;
    a = first;
  };
  cpu.threads.run_light(x.tokens, x.heads * x.dims, [&](int t) {
    const float *cosines = cos_sin[t], *sines = cosines + pairs;
    for (int head = 0; head < x.heads; ++head) {
      float* __restrict v = x.at(t, head);
      if (adjacent_pairs) {
        for (int i = 0; i < pairs; ++i) turn(v[2 * i], v[2 * i + 1], cosines[i], sines[i]);
      } else {
        for (int i = 0; i < pairs; ++i) turn(v[i], v[pairs + i], cosines[i], sines[i]);
      }
    }
  });
}

void route(Cpu& cpu, Rows<float> logits, std::span<const float> bias, const Router& router,
           Rows<int32_t> ids, Rows<float> weights) {
  const int experts = logits.dims, active = ids.dims;
  require(experts > 0 && experts <= kMostExperts && bias.size() == size_t(experts),
          "there must be 1 to 2048 experts, each with a bias");
  require(ids.count == logits.count && weights.count == ids.count && weights.dims == active,
          "ids and weights must both be [tokens, active]");
  require(router.kept_groups > 0 && router.kept_groups <= router.groups &&
              experts % router.groups == 0 && router.group_best <= experts / router.groups &&
              active <= experts / router.groups * router.kept_groups,
          "the kept groups must be equal and hold the active experts");
  cpu.threads.run_light(logits.count, 32 * experts, [&](int t) {
    float scores[kMostExperts], ranks[kMostExperts];
    score(logits[t], experts, router.scoring, scores);
    for (int i = 0; i < experts; ++i) ranks[i] = scores[i] + bias[i];
    if (router.kept_groups < router.groups) strike_losing_groups(ranks, experts, router);
    for (int i = 0; i < active; ++i) ids[t][i] = take_best(ranks, experts);
    weigh(scores, {ids[t], size_t(active)}, router, weights[t]);
  });
}

void route_by_token(Cpu& cpu, Rows<float> logits, Rows<float> table,
                    std::span<const int32_t> tokens, const Router& router, Rows<int32_t> ids,
                    Rows<float> weights) {
  const int experts = logits.dims, active = ids.dims;
  require(experts > 0 && experts <= kMostExperts, "there must be 1 to 2048 experts");
  require(size_t(logits.count) == tokens.size() && ids.count == logits.count &&
              weights.count == ids.count && weights.dims == active && table.dims == active,
          "ids and weights must both be [tokens, active], and the table as wide");
  for (int token : tokens) {
    require(token >= 0 && token < table.count, "a token is not in the table");
    for (float id : std::span(table[token], active))
      require(id >= 0 && id < experts, "an expert id is out of range");
  }
  cpu.threads.run_light(logits.count, 32 * experts, [&](int t) {
    float scores[kMostExperts];
    score(logits[t], experts, router.scoring, scores);
    std::copy_n(table[tokens[t]], active, ids[t]);
    weigh(scores, {ids[t], size_t(active)}, router, weights[t]);
  });
}

void add_rows(Cpu& cpu, Rows<float> table, Rows<int32_t> ids, Rows<float> weights,
              Rows<float> out) {
  require(table.dims == out.dims && ids.count == out.count && weights.count == out.count &&
              weights.dims == ids.dims,
          "ids and weights must both be [tokens, active], and the table as wide as out");
  for (int t = 0; t < ids.count; ++t) {
    for (int id : std::span(ids[t], ids.dims)) require(id < table.count, "an id is out of range");
  }
  cpu.threads.run_light(out.count, ids.dims * out.dims, [&](int t) {
    for (int i = 0; i < ids.dims; ++i) {
      if (ids[t][i] < 0) continue;
      std::transform(
          out[t], out[t] + out.dims, table[ids[t][i]], out[t],
          [weight = weights[t][i]](float sum, float more) { return sum + weight * more; });
    }
  });
}

void defer(Cpu& cpu, Rows<float> weights, int count, Rows<int32_t> ids, Rows<int32_t> late) {
  const int active = weights.dims;
  require(ids.count == weights.count && late.count == weights.count && ids.dims == active &&
              late.dims == active,
          "weights, ids and late must all be [tokens, active]");
  cpu.threads.run_light(weights.count, active * active, [&](int t) {
    const float* w = weights[t];
    for (int i = 0; i < active; ++i) {
      int lighter = 0;
      for (int j = 0; j < active; ++j) lighter += w[j] < w[i] || (w[j] == w[i] && j > i);
      late[t][i] = -1;
      if (lighter < count) std::swap(ids[t][i], late[t][i]);
    }
  });
}

}  // namespace moeray

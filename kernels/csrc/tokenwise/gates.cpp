#include "tokenwise/gates.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "tokenwise/tokenwise.h"

namespace moeray {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

void require_rows_like(Rows<float> x, Heads streams) {
  require(x.count == streams.tokens && x.dims == streams.dims && streams.heads > 0,
          "a row must be as long as each stream");
}

}  // namespace

void gate(Cpu& cpu, Rows<float> gates, bool silu, Rows<float> x) {
  require(gates.count == x.count && gates.dims == x.dims && x.dims % kPanelRows == 0,
          "each value needs a gate, and a row a multiple of 32");
  cpu.threads.run_light(x.count, x.dims,
                        [&](int t) { cpu.kernels.recurrent.gate(gates[t], x.dims, silu, x[t]); });
}

void gelu(Cpu& cpu, Rows<float> x, bool exact) {
  require(x.dims % kPanelRows == 0, "a row must be a multiple of 32");
  cpu.threads.run_light(x.count, 4 * x.dims, [&](int t) {
    if (exact) {
      for (float& v : std::span(x[t], x.dims)) v *= std::erfc(v * -0.70710678f) / 2;
      return;
    }
    // (1 + tanh(y)) / 2 is the sigmoid of 2y.
    thread_local Scratch scratch;
    float* gates = scratch.take<float>(x.dims);
    std::transform(x[t], x[t] + x.dims, gates,
                   [](float v) { return v * (1.5957691f + 0.071354816f * v * v); });
    cpu.kernels.recurrent.gate(gates, x.dims, false, x[t]);
  });
}

void gate_by_dot(Cpu& cpu, Rows<float> hidden, std::span<const float> weight, Rows<float> x) {
  require(hidden.count == x.count && weight.size() == size_t(hidden.dims),
          "each row needs an input as long as the weight");
  cpu.threads.run_light(x.count, x.dims, [&](int t) {
    const float share = sigmoid(dot(hidden[t], weight.data(), hidden.dims));
    for (float& value : std::span(x[t], x.dims)) value *= share;
  });
}

void gate_by_match(Cpu& cpu, Heads keys, Heads queries, Rows<float> value, Heads out) {
  for (const Heads& each : {keys, queries, out}) {
    require_rows_like(value, each);
    require(each.heads == out.heads, "each stream needs a key and a query");
  }
  cpu.threads.run_light(out.tokens * out.heads, out.dims, [&](int task) {
    const int t = task / out.heads, s = task % out.heads;
    const float match = dot(keys.at(t, s), queries.at(t, s), out.dims) / std::sqrt(float(out.dims));
    const float share = sigmoid(std::copysign(std::sqrt(std::fabs(match)), match));
    std::transform(value[t], value[t] + out.dims, out.at(t, s),
                   [share](float each) { return share * each; });
  });
}

void sum_streams(Cpu& cpu, Heads streams, Rows<float> out) {
  require_rows_like(out, streams);
  cpu.threads.run_light(out.count, streams.heads * out.dims, [&](int t) {
    std::copy_n(streams.at(t, 0), out.dims, out[t]);
    for (int s = 1; s < streams.heads; ++s)
      std::transform(out[t], out[t] + out.dims, streams.at(t, s), out[t], std::plus());
  });
}

void add_to_streams(Cpu& cpu, Rows<float> x, Rows<float> gates, Heads streams) {
  require_rows_like(x, streams);
  require(gates.count == x.count && gates.dims == streams.heads, "each stream needs a gate");
  cpu.threads.run_light(x.count, streams.heads * x.dims, [&](int t) {
    for (int s = 0; s < streams.heads; ++s) {
      const float share = 2 * sigmoid(gates[t][s]);
      std::transform(x[t], x[t] + x.dims, streams.at(t, s), streams.at(t, s),
                     [share](float more, float sum) { return sum + share * more; });
    }
  });
}

}  // namespace moeray

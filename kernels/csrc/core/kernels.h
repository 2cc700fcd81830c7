// What each instruction set supplies. These functions never allocate, schedule or throw.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/layouts.h"

namespace moeray {

constexpr int kGroupTokens = 96;  // the most that one pass over a panel serves
constexpr int kPageTokens = 64;
constexpr int kRewindTokens = 16;  // a run of up to this many may be taken back, whole or in part
constexpr int kMostIndexDims = 256, kMostDeltaDims = 256;

using PanelRow = float[kPanelRows];

// By a line's place in its 4 KiB page: what to add to its address to get the one to prefetch.
extern int16_t prefetch_stagger[64];

// Multiplies one format's panels by a group of tokens, which are first put in the form that suits
// the format and their number. Buffers are aligned to 64 bytes.
struct Product {
  size_t (*group_bytes)(int columns, int tokens);
  void (*prepare)(const float* x, int columns, int token, int tokens, std::byte* group);
  // Overwrites `out`, which has room for kGroupTokens rows.
  void (*multiply)(const uint8_t* panel, int columns, const std::byte* group, int tokens,
                   PanelRow* out);
  // A cheaper `prepare`, from what that made of the token in a group of one. It is null if there is
  // none, and returns false if so many tokens take another form.
  bool (*copy)(const std::byte* alone, int columns, int token, int tokens,
               std::byte* group) = nullptr;
};

// Query rows that read the same keys and values, and their running softmax.
struct Queries {
  int rows;
  int key_dims;
  int value_dims;
  const int32_t* positions;  // by row, ascending
  std::byte* state;
};

// What will be read next of the cache, and is worth prefetching: runs of bytes, `stride` apart.
struct Upcoming {
  const std::byte* start = nullptr;
  int runs = 0, bytes = 0, stride = 0;
};

// A page of bfloat16 keys and values, of which `count` are written. `values` may be `keys`.
struct Keys {
  const uint16_t* keys;
  const uint16_t* values;
  ptrdiff_t stride;
  int first_position;
  int count;
  Upcoming upcoming;
  const uint64_t* seen = nullptr;  // by query row, a bit for each key; null if all are seen
};

// Adjacent values of a row in an 8-bit cache.
struct ByteGroup {
  static constexpr int kValues = 32;

  uint16_t scale;  // bfloat16
  int8_t values[kValues];
};

struct Attention {
  size_t (*state_bytes)(int rows, int key_dims, int value_dims);
  void (*start)(const Queries& q, const float* const* queries, float scale);
  void (*attend)(const Queries& q, const Keys& keys);
  // Also gives each row's log2 of the sum of its weights, by which partial results are merged.
  void (*finish)(const Queries& q, float* const* outs, float* log_sums);
};

// One token's, for sparse attention's indexer.
struct IndexQuery {
  int heads;
  int dims;
  const float* values;
  ptrdiff_t stride;  // between heads
  const float* weights;
};

struct RoundedQueries {
  int tokens;
  int heads;
  int dims;
  const std::byte* data;
};

// Index scores are given as ranks: integers in the same order. There is room for a whole page's.
struct Scoring {
  size_t (*query_bytes)(int heads, int dims);
  void (*round)(const IndexQuery& q, std::byte* out);
  // On 8-bit integers. Tokens' ranks lie `stride` apart.
  void (*rough)(const RoundedQueries& q, const Keys& keys, int32_t* ranks, ptrdiff_t stride);
  void (*exact)(const IndexQuery& q, const Keys& keys, int32_t* ranks);
};

// A value head's matrix at the start of a chunk of kRewindTokens, and that chunk's log.
struct DeltaChunk {
  int dims;
  const float* matrix;
  float* log;
  bool by_channel = false;  // a token has a decay for each key channel, from `decay` on

  // The 16 keep rows on cache lines.
  [[gnu::always_inline]] int stride() const { return (2 + by_channel) * dims + 16; }
  [[gnu::always_inline]] float* key(int token) const { return log + token * stride(); }
  [[gnu::always_inline]] float* update(int token) const { return key(token) + dims; }
  [[gnu::always_inline]] float& decay(int token) const { return key(token)[2 * dims]; }
};

struct DeltaToken {
  const float *query, *key, *value;
  float rate, decay;  // decays by channel are in the log already
  float* out;
};

// kernels/activation.py has the formula.
struct Activation {
  float limit = __builtin_inff(), gain = 1, shift = 0;
};

struct Recurrent {
  // Logs `count` tokens after the chunk's first `first`, and gives their outputs.
  void (*delta_read)(const DeltaChunk& chunk, int first, int count, const DeltaToken* tokens);
  // The matrix after a whole chunk. `out` may be the chunk's own.
  void (*delta_fold)(const DeltaChunk& chunk, float* out);
  // out = exp(floor * sigmoid(scale * (x + biases)))
  void (*decays)(const float* x, const float* biases, float scale, float floor, int dims,
                 float* out);
  void (*convolve)(const float* const* inputs, const float* const* taps, int count, int dims,
                   bool silu, float* out);
  // x *= sigmoid(gates), or silu(gates)
  void (*gate)(const float* gates, int dims, bool silu, float* x);
};

struct Kernels {
  Product products[kFormatCount];
  Product expansion;  // of a BF16 matrix and cached latents, whose result is rounded to bfloat16
  Attention attention;
  Attention narrow_attention;  // for a few rows
  Scoring scoring;
  Recurrent recurrent;
  // To bfloat16. It prefetches as many groups at `upcoming`.
  void (*widen_groups)(const ByteGroup* groups, int count, const ByteGroup* upcoming,
                       uint16_t* out);
  // From bfloat16, and to it.
  void (*widen_row)(const uint16_t* row, int dims, float* out);
  void (*narrow_rows)(const PanelRow* rows, int tokens, uint16_t* out, ptrdiff_t stride);
  // out[t] = activation(gate[t], up[t]), 32 values each
  void (*gate)(const PanelRow* gate, const PanelRow* up, int tokens, Activation activation,
               float* out, ptrdiff_t stride);
  // out[t][0..32) += weights[t] * rows[t]
  void (*accumulate)(const PanelRow* rows, const float* weights, int tokens, float* const* out);
  // For measuring the machine: one reads `bytes`, the other returns how many operations it did.
  int32_t (*read_memory)(const uint8_t* data, size_t bytes);
  double (*multiply_registers)(int rounds);
};

}  // namespace moeray

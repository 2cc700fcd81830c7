#include "attention/cache.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/numbers.h"

namespace moeray {
namespace {

constexpr int kValues = ByteGroup::kValues;
constexpr int kRowsAhead = 8;

ByteGroup narrow(const float* values) {
  // As integers, sizes order as they do as floats, and a NaN wins, so it reaches the scale.
  uint32_t largest = 0;
  for (int i = 0; i < kValues; ++i)
    largest = std::max(largest, std::bit_cast<uint32_t>(std::fabs(values[i])));
  ByteGroup group{to_bf16(std::bit_cast<float>(largest) / 127), {}};
  const float scale = from_bf16(group.scale);
  if (!std::isnormal(scale)) return group;
  for (int i = 0; i < kValues; ++i) group.values[i] = std::lrint(values[i] / scale);
  return group;
}

}  // namespace

void Cache::write(size_t page, int row, const float* values) const {
  const size_t at = (page * rows + row) * dims;
  if (data) return void(std::transform(values, values + dims, data + at, to_bf16));
  for (int i = 0; i < dims; i += kValues) groups[(at + i) / kValues] = narrow(values + i);
}

Keys Cache::read(const Kernels& kernels, const int32_t* sequence, int place, int length,
                 int next_place, Columns c) const {
  const int first = place * kPageTokens, count = std::min(kPageTokens, length - first);
  if (rows != kPageTokens) {
    int32_t positions[kPageTokens];
    std::iota(positions, positions + count, first);
    Keys keys = gather(kernels, sequence, {positions, size_t(count)}, 0, c);
    keys.first_position = first;
    return keys;
  }
  const size_t page_values = size_t(kPageTokens) * dims, page = sequence[place] * page_values;
  const bool more_follow = next_place * kPageTokens < length;
  const size_t next = more_follow ? sequence[next_place] * page_values : page;
  const bool apart = c.values_at != c.keys_at;
  const auto bytes = [&](size_t values) {
    return data ? 2 * values : values / kValues * sizeof(ByteGroup);
  };
  const auto* start =
      data ? reinterpret_cast<std::byte*>(data) : reinterpret_cast<std::byte*>(groups);
  // A head's values lie half a row after its keys.
  const Upcoming following{start + bytes(next + c.keys_at), more_follow * (1 + apart) * kPageTokens,
                           int(bytes(c.key_dims)), int(bytes(dims)) / (1 + apart)};
  if (data)
    return {data + page + c.keys_at, data + page + c.values_at, dims, first, count, following};
  thread_local Scratch scratch;
  const int stride = c.key_dims + apart * c.value_dims;
  uint16_t* out = scratch.take<uint16_t>(kPageTokens * stride);
  for (int row = 0; row < count; ++row) {
    const int ahead = row + kRowsAhead;
    const size_t upcoming = (ahead < kPageTokens ? page : next) + ahead % kPageTokens * dims;
    const auto widen = [&](int at, int values, int to) {
      kernels.widen_groups(groups + (page + row * dims + at) / kValues, values / kValues,
                           groups + (upcoming + at) / kValues, out + row * stride + to);
    };
    widen(c.keys_at, c.key_dims, 0);
    if (apart) widen(c.values_at, c.value_dims, c.key_dims);
  }
  return {out, out + apart * c.key_dims, stride, first, count, following};
}

Keys Cache::gather(const Kernels& kernels, const int32_t* sequence,
                   std::span<const int32_t> positions, int place, Columns c) const {
  const int first = place * kPageTokens, last = positions.size() - 1;
  const int count = std::min(kPageTokens, last + 1 - first);
  const int shift = std::countr_zero(unsigned(rows));
  const auto start_of = [&](int index) {
    const size_t position = positions[std::min(index, last)];
    return ((size_t(sequence[position >> shift]) << shift) + (position & (rows - 1))) * dims;
  };
  const bool apart = c.values_at != c.keys_at;
  const int stride = c.key_dims + apart * c.value_dims;
  thread_local Scratch scratch;
  uint16_t* out = scratch.take<uint16_t>(kPageTokens * stride);
  for (int row = 0; row < count; ++row) {
    const size_t at = start_of(first + row), upcoming = start_of(first + row + kRowsAhead);
    const auto take = [&](int column, int values, uint16_t* to) {
      if (!data) {
        return kernels.widen_groups(groups + (at + column) / kValues, values / kValues,
                                    groups + (upcoming + column) / kValues, to);
      }
      for (int i = 0; i < values; i += 32) __builtin_prefetch(data + upcoming + column + i, 0, 2);
      std::copy_n(data + at + column, values, to);
    };
    take(c.keys_at, c.key_dims, out + row * stride);
    if (apart) take(c.values_at, c.value_dims, out + row * stride + c.key_dims);
  }
  return {out, out + apart * c.key_dims, stride, first, count, {}};
}

}  // namespace moeray

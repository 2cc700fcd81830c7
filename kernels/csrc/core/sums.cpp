#include "core/sums.h"

#include <algorithm>
#include <functional>

namespace moeray {
namespace {

constexpr int kBlockValues = 256;

// One token is shared out too: with eight workers, it is a quarter of a megabyte on other nodes.
template <class Task>
void in_blocks(ThreadPool& threads, Rows<float> x, std::span<const Rows<float>> others, Task task) {
  for (const Rows<float>& other : others)
    require(other.count == x.count && other.dims == x.dims, "the arrays must have one shape");
  const int size = x.count < threads.size() ? kBlockValues : std::max(x.dims, 1);
  const int blocks = ceil_div(x.dims, size);
  threads.run_light(x.count * blocks, size * others.size(), [&](int index) {
    const int first = index % blocks * size;
    task(index / blocks, first, std::min(size, x.dims - first));
  });
}

}  // namespace

void copy_to_each(ThreadPool& threads, Rows<float> x, std::span<const Rows<float>> copies) {
  in_blocks(threads, x, copies, [&](int t, int first, int count) {
    for (const Rows<float>& copy : copies) std::copy_n(x[t] + first, count, copy[t] + first);
  });
}

void add_up(ThreadPool& threads, std::span<const Rows<float>> parts, Rows<float> out) {
  require(!parts.empty(), "there is nothing to add up");
  in_blocks(threads, out, parts, [&](int t, int first, int count) {
    float* sum = out[t] + first;
    std::copy_n(parts[0][t] + first, count, sum);
    for (const Rows<float>& part : parts.subspan(1))
      std::transform(sum, sum + count, part[t] + first, sum, std::plus{});
  });
}

}  // namespace moeray

// A core's prefetcher follows one stream in each 4 KiB page, and one stream cannot use all that the
// core can fetch. So weights are prefetched from eight pages at once: the first eighth of the
// farthest, the second of the next, and so on. That reads two fifths faster on Ice Lake, and an
// eighth on Zen 3.
#include <thread>

#include "core/kernels.h"

namespace moeray {

int16_t prefetch_stagger[64];

#ifdef __x86_64__
[[gnu::constructor]] static void stagger() {
  __builtin_cpu_init();
  // From Zen 4 on, which brought AVX-512, reading in order is as fast. And many Zen cores fill the
  // memory bus in any order, so that what is fetched past the end of a thread's share is a loss.
  const bool few_old_cores =
      !__builtin_cpu_supports("avx512f") && std::thread::hardware_concurrency() <= 32;
  if (!__builtin_cpu_is("intel") && !few_old_cores) return;
  for (int line = 0; line < 64; ++line) {
    const int eighth = line % 8, target = (6 - eighth) * 64 + eighth * 8 + line / 8;
    prefetch_stagger[line] = (target - line) * 64;
  }
}
#endif

}  // namespace moeray

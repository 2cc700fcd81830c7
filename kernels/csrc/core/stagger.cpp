// An Intel core's prefetcher follows one stream in each 4 KiB page, and one stream cannot use all
// that the core can fetch. So weights are prefetched from eight pages at once: the first eighth of
// the farthest, the second of the next, and so on. On Ice Lake that reads two fifths faster.
#include "core/kernels.h"

namespace moeray {

int16_t prefetch_stagger[64];

#ifdef __x86_64__
[[gnu::constructor]] static void stagger() {
  __builtin_cpu_init();
  if (!__builtin_cpu_is("intel")) return;
  for (int line = 0; line < 64; ++line) {
    const int eighth = line % 8, target = (6 - eighth) * 64 + eighth * 8 + line / 8;
    prefetch_stagger[line] = (target - line) * 64;
  }
}
#endif

}  // namespace moeray

// Sleeping on a word, which may lie in memory that another process shares.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

namespace moeray {

inline void sleep_while(std::atomic<uint32_t>& word, uint32_t value,
                        const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, FUTEX_WAIT, value, timeout);
}

inline void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace moeray

// What every operation runs on: threads, one instruction set's kernels, and scratch memory.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "core/kernels.h"
#include "core/thread_pool.h"
#include "core/views.h"

namespace moeray {

// The instruction sets in this build that this CPU can run, fastest first.
std::vector<std::string> usable_isas();
const Kernels& kernels_of(const std::string& isa);

constexpr int kFewThreads = 16;

struct Cpu {
  Cpu(std::vector<int> cpus, const std::string& isa)
      : kernels(kernels_of(isa)), threads(std::move(cpus)) {}

  const Kernels& kernels;
  ThreadPool threads;
  bool invariant = false;  // attention sums a token alike, whatever shares its step

  // How many threads a sum may be split for. Up to kFewThreads, their number changes no result.
  int splitting_threads() const {
    return invariant || threads.size() <= kFewThreads ? 1 : threads.size();
  }
};

// Memory that is kept from call to call. Declare it thread_local.
class Scratch {
 public:
  template <class T = std::byte>
  T* take(size_t count) {
    const size_t bytes = (count * sizeof(T) + 63) / 64 * 64;
    if (bytes > bytes_) {
      bytes_ = 0;
      memory_.reset(std::aligned_alloc(64, bytes));
      if (!memory_) throw std::bad_alloc();
      bytes_ = bytes;
    }
    return static_cast<T*>(memory_.get());
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  std::unique_ptr<void, Free> memory_;
  size_t bytes_ = 0;
};

}  // namespace moeray

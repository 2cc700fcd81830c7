// The words that a thread pool's threads sleep on, in memory that other processes can map.
#pragma once

#include <atomic>
#include <cstdint>

namespace moeray {

// A word is 1 while its thread sleeps. Each CPU's are on a page of their own, because the kernel
// takes a reference to the page for every wait and wake.
class Sleepers {
 public:
  using Id = uint64_t;  // a process and its file descriptor

  Sleepers();
  Sleepers(const Sleepers&) = delete;
  ~Sleepers();

  // Of a pool's thread that has `earlier` others on its CPU.
  static int place(int cpu, int earlier);

  Id id() const;
  // Shows another pool's words in place of these, unless that pool is gone. Others may be reading.
  void mirror(Id other);

  std::atomic<uint32_t>& operator[](int place) const { return words_[place]; }
  bool wake(int place) const;  // whether it was asleep

 private:
  int file_;
  std::atomic<uint32_t>* words_;
};

}  // namespace moeray

// Pinned threads that share out a job's tasks.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

namespace moeray {

// The calling thread works too, on the first CPU. A job ends when its tasks are done, whoever did
// them, so a thread that is asleep or preempted between tasks delays nobody. Callers on several
// threads take turns, job by job.
class Pool {
 public:
  explicit Pool(std::vector<int> cpus);
  ~Pool();

  int threads() const { return cpus_.size(); }

  // Calls task(0) to task(count - 1). A task that throws ends the process.
  template <class Task>
  void run(int count, const Task& task) {
    run_job(count, &task, [](const void* erased, int first, int end) noexcept {
      for (int index = first; index < end; ++index) (*static_cast<const Task*>(erased))(index);
    });
  }

  // The same, for tasks that only pass over `values` numbers each: sharing few costs more.
  template <class Task>
  void run_light(int count, size_t values, const Task& task) {
    if (count * values > 16384) return run(count, task);
    for (int index = 0; index < count; ++index) task(index);
  }

  void rouse();  // jobs are coming
  void rest();   // none are, and others need the cores

  // Keeps the calling thread on the pool's first CPU while it lives.
  class Seat {
   public:
    explicit Seat(const Pool& pool) { resume(pool); }
    ~Seat() { leave(); }

    // For a while, so that threads which the caller starts do not inherit its one CPU.
    static void leave();
    static void resume(const Pool& pool);

   private:
    static inline thread_local cpu_set_t before_;
  };

 private:
  using Clock = std::chrono::steady_clock;
  using Range = void (*)(const void* task, int first, int end);

  void run_job(int count, const void* task, Range range);
  bool help();
  void work();
  void stop();

  std::vector<int> cpus_;
  std::vector<std::thread> workers_;
  std::atomic<uint32_t> next_ticket_ = 0, serving_ = 0;
  alignas(128) std::atomic<int> unclaimed_ = 0;
  const void* task_ = nullptr;
  Range range_ = nullptr;
  int count_ = 0;
  alignas(128) std::atomic<int> unfinished_ = 0;
  alignas(128) std::atomic<uint32_t> asleep_ = 0;
  std::atomic<Clock::time_point> rest_at_ = Clock::time_point::min();
  std::atomic<bool> stopping_ = false;
};

}  // namespace moeray

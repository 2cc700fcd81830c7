// Pinned threads that share out a job's tasks.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

namespace moeray {

// Each thread starts with an equal run of adjacent tasks, so that it reads memory in order, and
// then takes over what others have left. So a thread that is asleep or preempted holds up one task
// at most. The calling thread works too, on the first CPU. Callers on several threads take turns.
class ThreadPool {
 public:
  explicit ThreadPool(std::vector<int> cpus);
  ~ThreadPool();

  int size() const { return cpus_.size(); }

  // Calls task(0) to task(count - 1). A task that throws ends the process.
  template <class Task>
  void run(int count, const Task& task) {
    run_job(count, &task, [](const void* erased, int index) noexcept {
      (*static_cast<const Task*>(erased))(index);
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

  // Keeps the calling thread on the thread pool's first CPU while it lives.
  class Pin {
   public:
    explicit Pin(const ThreadPool& threads) { resume(threads); }
    ~Pin() { leave(); }

    // For a while, so that threads which the caller starts do not inherit its one CPU.
    static void leave();
    static void resume(const ThreadPool& threads);

   private:
    static inline thread_local cpu_set_t before_;
  };

 private:
  using Clock = std::chrono::steady_clock;
  using Call = void (*)(const void* task, int index);

  struct alignas(8) Range {
    int first = 0, end = 0;
  };
  // A thread's unclaimed tasks. It takes them from the front, and others from the back.
  struct alignas(128) Share {
    std::atomic<Range> tasks;

    std::optional<int> take_first();
    std::optional<Range> take_half();
  };

  void run_job(int count, const void* task, Call call);
  std::optional<int> take_over(int thread);
  void help(int thread, int first);
  void work(int thread);
  void stop();

  std::vector<int> cpus_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<uint32_t> next_ticket_ = 0, serving_ = 0;
  alignas(128) const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_ = 0;
  alignas(128) std::atomic<uint32_t> asleep_ = 0;
  std::atomic<Clock::time_point> rest_at_ = Clock::time_point::min();
  std::atomic<bool> stopping_ = false;
};

}  // namespace moeray

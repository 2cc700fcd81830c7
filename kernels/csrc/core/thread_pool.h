// Pinned threads that share out a job's tasks.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/sleepers.h"

namespace moeray {

// Each thread starts with an equal run of adjacent tasks, so that it reads memory in order, and
// then takes over what others have left. So a thread that is asleep or preempted holds up one task
// at most. The calling thread works too, on the first CPU. Callers on several threads take turns.
//
// A wake-up costs its caller microseconds, so no thread makes more than a few. Sleepers wake each
// other along a tree, and when two pools take turns on the same cores, each thread wakes its twin.
class ThreadPool {
 public:
  using Twins = std::list<Sleepers>;  // mirrors of other pools

  struct Job {
    int tasks;
    double seconds;
  };

  explicit ThreadPool(std::vector<int> cpus);
  ~ThreadPool();

  int size() const { return size_; }
  Sleepers::Id id() const { return sleepers_.id(); }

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

  // They last as long as the pool, whose threads may look at them at any time.
  Twins& add_twins(size_t count) {
    const std::lock_guard lock(adding_);
    return all_twins_.emplace_back(count);
  }
  // Rests, and every thread but the caller wakes the twin on its CPU.
  void hand_over(const Twins& twins);
  void wake_twin(const Twins& twins, int thread = 0);

  std::vector<uint64_t> wake_ups() const;  // that each thread has made
  // The jobs of `work`, cut for that many threads and all run by the caller. The pool must be idle.
  std::vector<Job> simulate(int threads, const std::function<void()>& work);

  // Keeps the calling thread on the thread pool's first CPU while it lives.
  class Pin {
   public:
    explicit Pin(const ThreadPool& threads) : outer_(before_) { resume(threads); }
    ~Pin() { leave(), before_ = outer_; }

    // For a while, so that threads which the caller starts do not inherit its one CPU.
    static void leave();
    static void resume(const ThreadPool& threads);

   private:
    static inline thread_local cpu_set_t before_;
    cpu_set_t outer_;  // of the pin that this one is within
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
    // Counts of its own: one for all would make the threads queue for it at the end of each job.
    alignas(128) std::atomic<uint64_t> done;
    std::atomic<uint64_t> wake_ups;
    uint32_t alarms = 0;  // that it has passed on

    std::optional<int> take_first();
    std::optional<Range> take_half();
  };

  void run_job(int count, const void* task, Call call);
  std::optional<int> take_over(int thread);
  void help(int thread, int first);
  uint64_t done() const;
  void wake_children(int thread);
  void pass_on_alarm(int thread);
  void work(int thread);
  void stop();

  std::vector<int> cpus_, places_;  // the latter among the sleepers
  int size_;
  Sleepers sleepers_;
  std::list<Twins> all_twins_;
  std::mutex adding_;
  std::vector<Job>* simulated_ = nullptr;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint32_t> next_ticket_ = 0, serving_ = 0;
  uint64_t given_ = 0;  // tasks, in all jobs so far
  alignas(128) const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<bool> asleep_ = false;  // some thread may be
  alignas(128) std::atomic<Clock::time_point> rest_at_ = Clock::time_point::min();
  std::atomic<const Twins*> twins_ = nullptr;
  std::atomic<uint32_t> alarms_ = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace moeray

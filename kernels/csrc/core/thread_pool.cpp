#include "core/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <string>

#include "core/futex.h"
#include "core/views.h"

namespace moeray {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpin = 1ms;  // outlasts the serial work between jobs, and a GPU's layer
// Long enough for the next owner of the core to be woken, since waking a halted core is slow.
constexpr auto kLinger = 10us;

bool pin(pthread_t thread, int cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  return pthread_setaffinity_np(thread, sizeof only, &only) == 0;
}

}  // namespace

ThreadPool::ThreadPool(std::vector<int> cpus) : cpus_(std::move(cpus)), shares_(cpus_.size()) {
  require(!cpus_.empty(), "a thread pool needs at least one CPU");
  for (int cpu : cpus_) require(cpu >= 0 && cpu < CPU_SETSIZE, "a CPU number is out of range");
  try {
    const Pin first(*this);
    for (size_t i = 1; i < cpus_.size(); ++i) {
      workers_.emplace_back(&ThreadPool::work, this, i);
      require(pin(workers_.back().native_handle(), cpus_[i]), "a thread pool's CPU cannot be used");
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  rouse();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::Pin::resume(const ThreadPool& threads) {
  sched_getaffinity(0, sizeof before_, &before_);
  require(pin(pthread_self(), threads.cpus_[0]), "a thread pool's CPU cannot be used");
}

void ThreadPool::Pin::leave() { sched_setaffinity(0, sizeof before_, &before_); }

void ThreadPool::rouse() {
  if (rest_at_.load() != Clock::time_point::max()) rest_at_ = Clock::time_point::max();
  if (asleep_.load() && asleep_.exchange(0)) wake_all(asleep_);
}

void ThreadPool::rest() { rest_at_ = Clock::now() + kLinger; }

std::optional<int> ThreadPool::Share::take_first() {
  for (Range left = tasks; left.first < left.end;) {
    if (tasks.compare_exchange_weak(left, {left.first + 1, left.end})) return left.first;
  }
  return {};
}

std::optional<ThreadPool::Range> ThreadPool::Share::take_half() {
  for (Range left = tasks; left.first < left.end;) {
    const int middle = left.first + (left.end - left.first) / 2;
    if (tasks.compare_exchange_weak(left, {left.first, middle})) return Range{middle, left.end};
  }
  return {};
}

void ThreadPool::run_job(int count, const void* task, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int index = 0; index < count; ++index) call(task, index);
    return;
  }
  const uint32_t ticket = next_ticket_++;
  for (uint32_t now; (now = serving_.load()) != ticket;) sleep_while(serving_, now);

  task_ = task, call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto start = [&](int64_t thread) -> int { return (thread * count - 1) / size() + 1; };
  // The caller has task 0 in hand.
  for (int i = 0; i < size(); ++i) {
    shares_[i].tasks.store({i ? start(i) : 1, start(i + 1)}, std::memory_order_release);
  }
  rouse();
  help(0, 0);
  for (int spins = 0; unfinished_.load(std::memory_order_acquire); ++spins) {
    spins < 4096 ? relax() : std::this_thread::yield();
  }

  if (++serving_ != next_ticket_.load()) wake_all(serving_);
}

std::optional<int> ThreadPool::take_over(int thread) {
  for (int i = 1; i < size(); ++i) {
    if (const auto half = shares_[(thread + i) % size()].take_half()) {
      shares_[thread].tasks.store({half->first + 1, half->end}, std::memory_order_release);
      return half->first;
    }
  }
  return {};
}

// A claimed task belongs to whichever job is open, and keeps it open until the count at the end.
void ThreadPool::help(int thread, int first) {
  int done = 0;
  for (std::optional task = first; task; ++done) {
    call_(task_, *task);
    if (!(task = shares_[thread].take_first())) task = take_over(thread);
  }
  unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  pthread_setname_np(pthread_self(), "moeray-threads");
  auto idle_since = Clock::now();
  while (!stopping_) {
    if (const auto task = shares_[thread].take_first()) {
      help(thread, *task);
      idle_since = Clock::now();
    }
    relax();
    const auto rest_at = rest_at_.load();
    if (Clock::now() < std::min(idle_since + kSpin, rest_at)) continue;
    asleep_ = 1;
    const Range left = shares_[thread].tasks;
    if (left.first == left.end && rest_at_.load() == rest_at && !stopping_) sleep_while(asleep_, 1);
    idle_since = Clock::now();
  }
  // This thread may have set the flag again just as another was falling asleep on it.
  asleep_ = 0;
  wake_all(asleep_);
}

}  // namespace moeray

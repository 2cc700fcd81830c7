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
constexpr int kChildren = 4;
constexpr int kNeighbours = 8;

bool pin(pthread_t thread, int cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  return pthread_setaffinity_np(thread, sizeof only, &only) == 0;
}

}  // namespace

ThreadPool::ThreadPool(std::vector<int> cpus)
    : cpus_(std::move(cpus)), size_(cpus_.size()), shares_(cpus_.size()) {
  require(!cpus_.empty(), "a thread pool needs at least one CPU");
  for (auto cpu = cpus_.begin(); cpu != cpus_.end(); ++cpu)
    places_.push_back(Sleepers::place(*cpu, std::count(cpus_.begin(), cpu, *cpu)));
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
  for (int place : places_) sleepers_.wake(place);
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::Pin::resume(const ThreadPool& threads) {
  sched_getaffinity(0, sizeof before_, &before_);
  require(pin(pthread_self(), threads.cpus_[0]), "a thread pool's CPU cannot be used");
}

void ThreadPool::Pin::leave() { sched_setaffinity(0, sizeof before_, &before_); }

void ThreadPool::rouse() {
  if (rest_at_.load() != Clock::time_point::max()) rest_at_ = Clock::time_point::max();
  if (asleep_.load() && asleep_.exchange(false)) ++alarms_, wake_children(0);
}

void ThreadPool::rest() {
  twins_ = nullptr;
  rest_at_ = Clock::now() + kLinger;
}

void ThreadPool::hand_over(const Twins& twins) {
  twins_ = &twins;
  rest_at_ = Clock::now();
}

void ThreadPool::wake_twin(const Twins& twins, int thread) {
  for (const Sleepers& other : twins) {
    if (other.wake(places_[thread])) ++shares_[thread].wake_ups;
  }
}

void ThreadPool::wake_children(int thread) {
  const int first = kChildren * thread + 1, end = std::min<int>(first + kChildren, cpus_.size());
  for (int child = first; child < end; ++child) {
    if (sleepers_.wake(places_[child])) ++shares_[thread].wake_ups;
  }
}

void ThreadPool::pass_on_alarm(int thread) {
  const uint32_t alarms = alarms_.load();
  if (!thread || shares_[thread].alarms == alarms) return;
  shares_[thread].alarms = alarms;
  if (rest_at_.load() == Clock::time_point::max()) wake_children(thread);
}

std::vector<uint64_t> ThreadPool::wake_ups() const {
  std::vector<uint64_t> counts;
  for (const Share& share : shares_) counts.push_back(share.wake_ups);
  return counts;
}

std::vector<ThreadPool::Job> ThreadPool::simulate(int threads, const std::function<void()>& work) {
  require(threads > 0 && workers_.empty(), "only a pool of one thread can simulate others");
  std::vector<Job> jobs;
  struct Restore {
    ThreadPool& pool;
    ~Restore() { pool.simulated_ = nullptr, pool.size_ = 1; }
  } restore{*this};
  simulated_ = &jobs, size_ = threads;
  work();
  return jobs;
}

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
    const auto began = simulated_ ? Clock::now() : Clock::time_point{};
    for (int index = 0; index < count; ++index) call(task, index);
    if (simulated_)
      simulated_->push_back({count, std::chrono::duration<double>(Clock::now() - began).count()});
    return;
  }
  const uint32_t ticket = next_ticket_++;
  for (uint32_t now; (now = serving_.load()) != ticket;) sleep_while(serving_, now);

  rouse();  // first, so that a thread wakes its children before it starts on a task
  task_ = task, call_ = call;
  given_ += count;
  const auto start = [&](int64_t thread) -> int { return (thread * count - 1) / size() + 1; };
  // The caller has task 0 in hand.
  for (int i = 0; i < size(); ++i) {
    const Range share{i ? start(i) : 1, start(i + 1)};
    if (share.first < share.end) shares_[i].tasks.store(share, std::memory_order_release);
  }
  rouse();  // those that fell asleep meanwhile
  help(0, 0);
  for (int spins = 0; done() != given_; ++spins) {
    spins < 4096 ? relax() : std::this_thread::yield();
  }

  if (++serving_ != next_ticket_.load()) wake_all(serving_);
}

uint64_t ThreadPool::done() const {
  uint64_t sum = 0;
  for (const Share& share : shares_) sum += share.done.load(std::memory_order_acquire);
  return sum;
}

// Only the caller looks at every share. Others look at their neighbours', and at a few beyond.
std::optional<int> ThreadPool::take_over(int thread) {
  for (int i = 1; i < size(); i += thread && i >= kNeighbours ? i : 1) {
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
    pass_on_alarm(thread);
    call_(task_, *task);
    if (!(task = shares_[thread].take_first())) task = take_over(thread);
  }
  shares_[thread].done.fetch_add(done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  pthread_setname_np(pthread_self(), "moeray-threads");
  std::atomic<uint32_t>& word = sleepers_[places_[thread]];
  auto idle_since = Clock::now();
  auto rested = Clock::time_point::max();  // a twin wakes it before its pool has been roused
  for (; !stopping_; relax()) {
    pass_on_alarm(thread);
    if (const auto task = shares_[thread].take_first()) {
      help(thread, *task);
      idle_since = Clock::now();
    }
    const auto rest_at = rest_at_.load(), now = Clock::now();
    const bool told = now >= rest_at && rest_at != rested;
    if (!told && now < idle_since + kSpin) continue;
    word = 1;  // first, since its twin may preempt it and hand the core back
    if (!asleep_.load()) asleep_ = true;
    if (const Twins* twins = twins_.load(); told && twins) wake_twin(*twins, thread);
    if (told) rested = rest_at;
    const Range left = shares_[thread].tasks;
    if (left.first == left.end && rest_at_.load() == rest_at && !stopping_) sleep_while(word, 1);
    word = 0;
    idle_since = Clock::now();
  }
}

}  // namespace moeray

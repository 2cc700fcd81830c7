#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <string>

#include "futex.h"
#include "views.h"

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

Pool::Pool(std::vector<int> cpus) : cpus_(std::move(cpus)) {
  require(!cpus_.empty(), "a pool needs at least one CPU");
  for (int cpu : cpus_) require(cpu >= 0 && cpu < CPU_SETSIZE, "a CPU number is out of range");
  try {
    const Seat seat(*this);
    for (size_t i = 1; i < cpus_.size(); ++i) {
      workers_.emplace_back(&Pool::work, this);
      require(pin(workers_.back().native_handle(), cpus_[i]), "a pool's CPU cannot be used");
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  rouse();
  for (auto& worker : workers_) worker.join();
}

void Pool::Seat::resume(const Pool& pool) {
  sched_getaffinity(0, sizeof before_, &before_);
  require(pin(pthread_self(), pool.cpus_[0]), "a pool's CPU cannot be used");
}

void Pool::Seat::leave() { sched_setaffinity(0, sizeof before_, &before_); }

void Pool::rouse() {
  if (rest_at_.load() != Clock::time_point::max()) rest_at_ = Clock::time_point::max();
  if (asleep_.load() && asleep_.exchange(0)) wake_all(asleep_);
}

void Pool::rest() { rest_at_ = Clock::now() + kLinger; }

void Pool::run_job(int count, const void* task, Range range) {
  if (count <= 1 || workers_.empty()) return range(task, 0, count);
  const uint32_t ticket = next_ticket_++;
  for (uint32_t now; (now = serving_.load()) != ticket;) sleep_while(serving_, now);

  task_ = task, range_ = range, count_ = count;
  unfinished_.store(count, std::memory_order_relaxed);
  unclaimed_ = count;
  rouse();
  while (help()) {
  }
  for (int spins = 0; unfinished_.load(std::memory_order_acquire); ++spins) {
    spins < 4096 ? relax() : std::this_thread::yield();
  }

  if (++serving_ != next_ticket_.load()) wake_all(serving_);
}

// Claims adjacent tasks, so that memory is read in order, and ever fewer, so that all end together.
// A claim is good for whichever job is open when it lands, and keeps that job open.
bool Pool::help() {
  const int seen = unclaimed_.load(std::memory_order_relaxed);
  if (seen <= 0) return false;
  const int wanted = std::max(1, seen / (3 * threads()));
  const int left = unclaimed_.fetch_sub(wanted, std::memory_order_acquire);
  if (left <= 0) return false;
  const int taken = std::min(wanted, left), first = count_ - left;
  range_(task_, first, first + taken);
  unfinished_.fetch_sub(taken, std::memory_order_release);
  return true;
}

void Pool::work() {
  pthread_setname_np(pthread_self(), "moeray-pool");
  auto idle_since = Clock::now();
  while (!stopping_) {
    if (help()) {
      while (help()) {
      }
      idle_since = Clock::now();
    }
    relax();
    const auto rest_at = rest_at_.load();
    if (Clock::now() < std::min(idle_since + kSpin, rest_at)) continue;
    asleep_ = 1;
    if (unclaimed_ <= 0 && rest_at_.load() == rest_at && !stopping_) sleep_while(asleep_, 1);
    idle_since = Clock::now();
  }
  // This thread may have set the flag again just as another was falling asleep on it.
  asleep_ = 0;
  wake_all(asleep_);
}

}  // namespace moeray

#include "paging/readers.h"

#include <pthread.h>

namespace moeray {

Readers::Readers(int count, const std::vector<int>& cpus, Rows<uint8_t> buffers)
    : buffers_(buffers), pieces_(buffers.count) {
  require(count > 0 && buffers.count > 0, "there must be a reader and a buffer");
  for (int i = buffers.count; i--;) free_.push_back(buffers[i]);
  cpu_set_t own;
  CPU_ZERO(&own);
  for (int cpu : cpus) CPU_SET(cpu, &own);
  while (count--) {
    threads_.emplace_back([this, own] {
      pthread_setname_np(pthread_self(), "moeray-disk");
      sched_setaffinity(0, sizeof own, &own);
      work();
    });
  }
}

Readers::~Readers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Readers::work() {
  std::unique_lock lock(mutex_);
  while (wanted_.wait(lock, [this] { return stopping_ || can_begin(); }), !stopping_) {
    const int index = begun_++;
    Piece& own = piece(index);
    own.buffer = free_.back(), free_.pop_back();
    lock.unlock();
    try {
      own.bytes = read_(index, {own.buffer, buffer_bytes()});
    } catch (...) {
      own.error = std::current_exception();
    }
    lock.lock();
    own.arrived = true;
    arrived_.notify_one();
  }
}

void Readers::release(Piece& piece) {
  free_.push_back(piece.buffer);
  piece.arrived = false, piece.error = nullptr;
}

Readers::Reading::Reading(Readers& readers, int count, Read read) : readers_(readers) {
  {
    const std::lock_guard lock(readers.mutex_);
    readers.read_ = std::move(read), readers.begun_ = 0, readers.count_ = count;
  }
  for (int i = 0; i < std::min<int>(count, readers.threads_.size()); ++i)
    readers.wanted_.notify_one();
}

Readers::Reading::~Reading() {
  std::unique_lock lock(readers_.mutex_);
  readers_.count_ = 0;
  for (int index = std::max(taken_ - 1, 0); index < readers_.begun_; ++index) {
    Piece& piece = readers_.piece(index);
    readers_.arrived_.wait(lock, [&] { return piece.arrived; });
    readers_.release(piece);
  }
}

const uint8_t* Readers::Reading::take() {
  std::unique_lock lock(readers_.mutex_);
  require(taken_ < readers_.count_, "every piece has been taken");
  if (taken_) readers_.release(readers_.piece(taken_ - 1));
  if (readers_.can_begin()) readers_.wanted_.notify_one();
  Piece& piece = readers_.piece(taken_++);
  readers_.arrived_.wait(lock, [&] { return piece.arrived; });
  if (piece.error) std::rethrow_exception(piece.error);
  return piece.bytes;
}

}  // namespace moeray

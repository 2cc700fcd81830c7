// Threads that wait for the disk, so that those which compute need not.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "core/views.h"

namespace moeray {

class Readers {
 public:
  // Fills the buffer with a piece, and returns where in it that begins.
  using Read = std::function<const uint8_t*(int piece, std::span<uint8_t> buffer)>;

  // They run ahead of their caller by as many pieces as there are buffers.
  Readers(int count, const std::vector<int>& cpus, Rows<uint8_t> buffers);
  ~Readers();

  size_t buffer_bytes() const { return buffers_.dims; }

  // Pieces 0 to count - 1, taken in that order. One reading at a time.
  class Reading {
   public:
    Reading(Readers& readers, int count, Read read);
    Reading(const Reading&) = delete;
    ~Reading();  // waits for the reads that have begun

    // It lasts until the next is taken. Throws what its read threw.
    const uint8_t* take();

   private:
    Readers& readers_;
    int taken_ = 0;
  };

 private:
  struct Piece {
    bool arrived = false;
    uint8_t* buffer = nullptr;
    const uint8_t* bytes = nullptr;
    std::exception_ptr error;
  };

  Piece& piece(int index) { return pieces_[index % pieces_.size()]; }
  bool can_begin() const { return begun_ < count_ && !free_.empty(); }
  void release(Piece& piece);
  void work();

  Rows<uint8_t> buffers_;
  std::vector<Piece> pieces_;
  std::vector<uint8_t*> free_;  // the last used is used next, since it may still be in a cache
  std::mutex mutex_;
  std::condition_variable wanted_, arrived_;
  Read read_;
  int begun_ = 0, count_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace moeray

// The shared-memory mailbox: one slot carries one request at a time to an expert worker.
//
// A slot is a SlotHeader, and then at the offsets that SlotShape gives:
//   ids      int32   [tokens][active]
//   weights  float32 [tokens][active]
//   hidden   float32 [tokens][width]
//   out      float32 [tokens][width]
//
// A client fills in the inputs and the request, and stores a new `sequence` last. The server fills
// in `out` and `status`, and copies that number to `answered` last. Any other number there is a
// stale reply. A client on the CPU then rings `bell`. A GPU cannot, so its host sets `polled` and
// rings before a step, and the server polls until the host clears it.
//
// The server keeps counting `pulse` up, which tells a long computation from a frozen process.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>
#include <vector>

#include "weights/experts.h"

namespace moeray {

enum class Status : uint32_t { kDone, kWrongPlacement, kBadRequest, kUnreadable };

struct SlotHeader {
  alignas(128) std::atomic<uint32_t> sequence;  // byte 0
  std::atomic<uint32_t> layer;                  // 4
  std::atomic<uint32_t> tokens;                 // 8
  std::atomic<uint32_t> placement;              // 12
  std::atomic<uint32_t> polled;                 // 16
  std::atomic<uint32_t> shares_cores;           // 20: after replying, the server hands them over
  std::atomic<uint32_t> bell;                   // 24: a futex; to ring, add one and wake it
  std::atomic<Sleepers::Id> client;             // 32: its thread pool
  alignas(128) std::atomic<uint32_t> answered;  // 128: a futex
  std::atomic<Status> status;                   // 132
  std::atomic<uint64_t> nanoseconds;            // 136: that the answer took
  std::atomic<uint32_t> pulse;                  // 144
  std::atomic<Sleepers::Id> server;             // 152
};

struct SlotShape {
  int tokens;
  int width;
  int active;

  size_t ids_at() const { return sizeof(SlotHeader); }
  size_t weights_at() const { return ids_at() + bytes_of(active); }
  size_t hidden_at() const { return weights_at() + bytes_of(active); }
  size_t out_at() const { return hidden_at() + bytes_of(width); }
  size_t bytes() const { return out_at() + bytes_of(width); }

 private:
  size_t bytes_of(size_t dims) const { return (4 * dims * tokens + 127) / 128 * 128; }
};

struct Slot {
  uint8_t* memory;
  SlotShape shape;

  SlotHeader& header() const { return *reinterpret_cast<SlotHeader*>(memory); }
  Routed inputs(int tokens) const;
  Rows<float> out(int tokens) const;
  void ring() const;
};

// A server holds a lock on its mailbox's file for as long as it lives.
bool server_lives(int file);

// Answers one slot on a thread of its own. The thread pool shares its turns fairly between slots.
class SlotServer {
 public:
  using Compute = std::function<void(int layer, const Routed& inputs, Rows<float> out)>;

  SlotServer(Slot slot, uint32_t placement, Cpu& cpu, Compute compute);
  ~SlotServer();

 private:
  void serve();
  void beat();
  Status answer();

  Slot slot_;
  uint32_t placement_;
  Cpu& cpu_;
  Compute compute_;
  ThreadPool::Twins& twins_;
  std::atomic<uint32_t> stopping_ = 0;  // a futex
  std::thread thread_, heart_;
};

// Sends each request to every expert worker, and adds up their replies in a fixed order.
class MailboxClient {
 public:
  struct Peer {
    Slot slot;
    int file;
    bool neighbour = true;  // it may compute on the caller's own CPU
  };

  MailboxClient(ThreadPool& threads, uint32_t placement, bool shares_cores, double timeout_seconds)
      : pool_(threads),
        placement_(placement),
        shares_cores_(shares_cores),
        timeout_(timeout_seconds) {}

  void attach(std::vector<Peer> peers);
  void submit(int layer, const Routed& inputs);
  void wait(Rows<float> out);  // throws Unavailable
  uint64_t calls() const { return calls_; }
  double wait_seconds() const { return wait_seconds_; }  // spent in `submit` and `wait`
  double transport_seconds() const {
    return transport_seconds_;
  }  // of those, with no one computing

 private:
  void post();
  void await(const Peer& peer, std::chrono::steady_clock::time_point began,
             std::chrono::steady_clock::time_point poll_until) const;

  ThreadPool& pool_;
  uint32_t placement_;
  bool shares_cores_;
  std::chrono::duration<double> timeout_;
  std::vector<Peer> peers_;
  ThreadPool::Twins* twins_ = nullptr;
  int open_tokens_ = -1;
  std::chrono::steady_clock::time_point posted_;
  std::atomic<uint64_t> calls_ = 0;
  std::atomic<double> wait_seconds_ = 0, transport_seconds_ = 0;
};

}  // namespace moeray

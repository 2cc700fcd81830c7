// An attention worker's end of the TCP connection to one expert host. wire.h has the protocol.
#pragma once

#include <condition_variable>
#include <deque>

#include "transport/wire.h"

namespace moeray {

// One request, and room for its reply.
struct Exchange {
  uint64_t sequence;
  std::span<uint8_t> message;  // the request's frame and payload
  Rows<float> rows;
  std::optional<Header> reply;  // or refusal; set once all of it has come
  Scratch memory;
};

// It never blocks, so the two ends cannot both be stuck sending. For one thread at a time.
class Connection {
 public:
  Connection(int socket, double silence_seconds, bool shares_cores)
      : shares_cores(shares_cores), socket_(socket), silence_(silence_seconds) {}

  const bool shares_cores;  // the host may need those on which its client waits

  // Queues a request, whose payload the caller then fills in. If the caller drops the exchange, it
  // still runs its course, and so its reply is never taken for another's.
  std::shared_ptr<Exchange> open(RequestShape shape, int layer, int tokens, bool apart, int rows);

  // These move what they can, and throw Broken.
  void send();
  void receive();

  bool busy() const { return !open_.empty(); }
  bool bulky() const;  // its sockets' buffers cannot hold what is under way
  pollfd awaited() const;
  void hang_up() const { socket_.hang_up(); }  // any thread may

 private:
  using Clock = std::chrono::steady_clock;

  bool fill(std::span<uint8_t> bytes);

  Socket socket_;
  std::chrono::duration<double> silence_;
  std::vector<std::shared_ptr<Exchange>> made_;  // kept for their memory
  std::deque<std::shared_ptr<Exchange>> open_, unsent_;
  uint64_t sequence_ = 0;
  size_t sent_ = 0, received_ = 0;  // of the message or part that is under way
  uint8_t frame_[kHeaderBytes];
  std::optional<Header> arriving_;  // whose payload is next
  Clock::time_point heard_, answered_;
};

// A host's connection of the moment, or why it has none. Any thread may call it.
class Link {
 public:
  Link(std::string name, double silence_seconds)
      : name_(std::move(name)), silence_seconds_(silence_seconds) {}

  void connect(int socket, bool shares_cores);
  void fail(const std::string& reason);

  bool failing() const { return failing_; }
  std::string failure() const;  // the latest
  std::shared_ptr<Connection> current() const;
  // Waits for the first attempt to connect. Throws Unavailable.
  std::shared_ptr<Connection> connection() const;

 private:
  std::string name_;
  double silence_seconds_;
  mutable std::mutex mutex_;
  mutable std::condition_variable tried_;
  std::shared_ptr<Connection> connection_;
  std::atomic<bool> failing_ = false;
  std::string reason_ = "it has not answered yet";
};

}  // namespace moeray

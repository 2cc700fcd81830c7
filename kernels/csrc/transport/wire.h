// What crosses the TCP connection to an expert host, once both ends have proved who they are.
//
// A message is a header of kHeaderBytes (a byte that gives the length of a msgpack array, the
// array, and padding), and then the little-endian arrays whose shapes the header implies:
//   request  ids int32 [rows][active], weights float32 [rows][active], hidden float32 [rows][width]
//   reply    float32 [rows][width]: a sum per token or, if asked for `apart`, a row per id that is
//            not negative
// A host answers in the order it was asked, and sends heartbeats while it owes an answer.
#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>

#include "weights/experts.h"

namespace moeray {

constexpr size_t kHeaderBytes = 256;
constexpr int kMaxRequestTokens = 16384;
// An end with cores of its own polls for this long: being woken costs more than a hop should.
constexpr auto kPollFor = std::chrono::milliseconds(25);

// The peer has gone, fallen silent or broken the protocol.
struct Broken : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The array holds these fields in this order.
struct Header {
  enum Kind : uint64_t { kRequest, kReply, kRefusal, kHeartbeat };

  uint64_t kind = kHeartbeat, sequence = 0, layer = 0, rows = 0, apart = 0;
  uint64_t nanoseconds = 0;  // from having read the request to having the reply
  std::string reason;        // for a refusal

  void write(uint8_t* frame) const;
  static Header read(const uint8_t* frame);  // throws Broken
};

struct RequestShape {
  int width;
  int active;

  size_t payload_bytes(size_t tokens) const { return 4 * tokens * (2 * active + width); }
  size_t reply_bytes(size_t rows) const { return 4 * rows * width; }
  Routed view(uint8_t* payload, int tokens) const;
};

// Without sleeping, but giving way to any other thread that wants the core.
void spin_until_ready(std::span<pollfd> sockets, std::chrono::steady_clock::time_point deadline);

// Owns a connected socket.
class Socket {
 public:
  explicit Socket(int file) : file_(file) {}
  Socket(const Socket&) = delete;
  ~Socket();

  int file() const { return file_; }

  // These return how many bytes moved, which is none if the socket timed out or, without `block`,
  // was not ready. They throw Broken.
  size_t send(std::span<const uint8_t> bytes, bool block) const;
  size_t receive(std::span<uint8_t> bytes, bool block) const;

  void hang_up() const;  // any thread may; those that wait on the socket fail at once

 private:
  int file_;
};

}  // namespace moeray

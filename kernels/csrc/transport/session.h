// An expert host's end of one TCP connection. wire.h has the protocol.
#pragma once

#include "transport/team.h"
#include "transport/wire.h"

namespace moeray {

// Answers one attention worker on one thread, and shows on another that it is at work.
class Session {
 public:
  // The socket must have timeouts. If `shares_cores`, its threads sleep after each reply.
  Session(int socket, Team& team, RequestShape shape, bool shares_cores, double heartbeat_seconds);
  ~Session() { close(); }

  void close();
  bool ended() const { return ended_; }

 private:
  void serve();
  void answer(const Header& request);
  void beat(timespec interval);
  void receive(std::span<uint8_t> bytes, bool idle) const;
  void send(const Header& header, uint8_t* frame, size_t payload_bytes);

  Socket socket_;
  Team& team_;
  RequestShape shape_;
  bool shares_cores_;
  Scratch request_, reply_;
  std::mutex sending_;
  std::atomic<bool> busy_ = false;
  std::atomic<uint32_t> ended_ = 0;  // a futex
  std::thread thread_, heart_;
};

}  // namespace moeray

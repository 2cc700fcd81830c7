// Experts that are spread over hosts, each reached by TCP.
#pragma once

#include <thread>

#include "transport/link.h"

namespace moeray {

// Sends each host the tokens that it needs, and adds up a token's rows in the order of its choices.
// If `apart`, a row is one expert's alone, and so the sum does not depend on who holds it.
//
// Small calls stay on the caller's thread. Large ones move on another while the caller works on.
// If there are `threads`, they share out the copying and adding.
class TcpClient {
 public:
  struct Counters {
    std::atomic<double> calls, sent_bytes, received_bytes;
    std::atomic<double> wait_seconds;       // spent in `submit` and `wait`
    std::atomic<double> transport_seconds;  // of those, with no host computing
  };

  TcpClient(RequestShape shape, bool apart);
  ~TcpClient();

  // By expert, the places in `links` of its holders.
  void follow(std::vector<std::shared_ptr<Link>> links, std::vector<std::vector<int>> holders);

  // Unless it is `behind` them, it drops the calls that are open. Both throw Unavailable.
  void submit(ThreadPool* threads, int layer, const Routed& inputs, bool behind);
  void wait(ThreadPool* threads, Rows<float> out);  // for the oldest open call

  void compute(Cpu& cpu, int layer, const Routed& inputs, Rows<float> out) {
    submit(&cpu.threads, layer, inputs, false);
    wait(&cpu.threads, out);
  }

  const Counters& counters() const { return counters_; }

 private:
  using Clock = std::chrono::steady_clock;

  // One host's part of a call.
  struct Share {
    std::shared_ptr<Link> link;
    std::shared_ptr<Connection> connection;
    std::shared_ptr<Exchange> exchange;
  };

  struct Call {
    std::vector<Share> shares;
    std::vector<const float*> sources;  // [tokens][active]: rows of the replies, or null
    Clock::time_point sent;
  };

  void assign(Rows<int32_t> ids, int* servers) const;
  void send_share(ThreadPool* threads, int host, int layer, const Routed& inputs, Call& call);
  bool answered(const Share& share) const;
  std::vector<pollfd> advance();
  bool bulky() const;
  void carry();

  RequestShape shape_;
  bool apart_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  std::vector<std::vector<int>> holders_;
  std::vector<int> servers_;  // [tokens][active]: the hosts of the latest call's choices, or -1
  std::deque<Call> open_;
  Clock::time_point last_answered_;
  Counters counters_;
  std::condition_variable wanted_;
  bool stopping_ = false;
  std::thread carrier_;
};

}  // namespace moeray

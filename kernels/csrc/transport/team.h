// The expert workers of one host, as the first of them drives them.
#pragma once

#include <array>

#include "transport/mailbox.h"

namespace moeray {

// Adds up the workers' slices in a fixed order. Any thread may call it.
//
// Decode and prefill each have a lane, with a slot at every sibling. Callers take turns within a
// lane, and a worker's thread pool alternates between the lanes after each job of a wave.
class Team {
 public:
  static constexpr int kLanes = 2;
  using Siblings = std::array<std::vector<MailboxClient::Peer>, kLanes>;

  Team(Cpu& cpu, const Shard& shard, int workers) : cpu_(cpu), shard_(shard), workers_(workers) {}

  // Returns once no call uses the earlier ones.
  void attach(Siblings siblings, bool share_cores, double timeout_seconds);

  // `out` has a row per token or, if `apart`, per id that is not negative. Throws Unavailable.
  void compute(int layer, const Routed& inputs, bool apart, Rows<float> out);

  ThreadPool& threads() const { return cpu_.threads; }

 private:
  // A lock that is handed on in the order it was asked for.
  class TicketLock {
   public:
    void lock();
    void unlock();

   private:
    std::atomic<uint32_t> next_ticket_ = 0, serving_ = 0;
  };

  struct Lane {
    TicketLock lock;
    std::optional<MailboxClient> siblings;
    int slot_tokens = 0;
    Scratch theirs;
  };

  void add_slices(Lane& lane, int layer, const Routed& inputs, Rows<float> out);
  void compute_apart(Lane& lane, int layer, const Routed& inputs, Rows<float> out);

  Cpu& cpu_;
  const Shard& shard_;
  size_t workers_;
  std::array<Lane, kLanes> lanes_;
};

}  // namespace moeray

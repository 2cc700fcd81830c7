#include "transport/mailbox.h"

#include <sys/file.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "core/futex.h"
#include "core/sums.h"

namespace moeray {
namespace {

using Clock = std::chrono::steady_clock;

constexpr timespec kCheckInterval = {0, 50'000'000};  // between looks at whether a peer lives
constexpr auto kSpin = std::chrono::milliseconds(2);  // a decode layer, on cores of one's own
// A client on cores of its own polls for this long: being woken costs more than a hop should.
constexpr auto kPoll = std::chrono::milliseconds(25);
constexpr timespec kPulseInterval = {0, 500'000'000};
// Five seconds. Counting looks, not time, spares the server when it is the client that was paused.
constexpr int kSilentLooks = 100;

double seconds(Clock::duration span) { return std::chrono::duration<double>(span).count(); }

template <class T>
void copy(ThreadPool& threads, Rows<T> from, Rows<T> to) {
  threads.run_light(from.count, from.dims, [&](int t) { std::copy_n(from[t], from.dims, to[t]); });
}

}  // namespace

bool server_lives(int file) {
  if (flock(file, LOCK_SH | LOCK_NB) != 0) return true;
  flock(file, LOCK_UN);
  return false;
}

Routed Slot::inputs(int tokens) const {
  return {
      {reinterpret_cast<float*>(memory + shape.hidden_at()), tokens, shape.width, shape.width},
      {reinterpret_cast<int32_t*>(memory + shape.ids_at()), tokens, shape.active, shape.active},
      {reinterpret_cast<float*>(memory + shape.weights_at()), tokens, shape.active, shape.active},
  };
}

Rows<float> Slot::out(int tokens) const {
  return {reinterpret_cast<float*>(memory + shape.out_at()), tokens, shape.width, shape.width};
}

void Slot::ring() const {
  ++header().bell;
  wake_all(header().bell);
}

SlotServer::SlotServer(Slot slot, uint32_t placement, Cpu& cpu, Compute compute)
    : slot_(slot),
      placement_(placement),
      cpu_(cpu),
      compute_(std::move(compute)),
      twins_(cpu.threads.add_twins(1)),
      thread_([this] { serve(); }),
      heart_([this] { beat(); }) {
  slot_.header().server = cpu.threads.id();
}

SlotServer::~SlotServer() {
  stopping_ = 1;
  wake_all(stopping_);
  slot_.ring();
  thread_.join();
  heart_.join();
}

void SlotServer::beat() {
  pthread_setname_np(pthread_self(), "moeray-pulse");
  for (; !stopping_; sleep_while(stopping_, 0, &kPulseInterval)) ++slot_.header().pulse;
}

void SlotServer::serve() {
  pthread_setname_np(pthread_self(), "moeray-mailbox");
  const ThreadPool::Pin pin(cpu_.threads);
  SlotHeader& header = slot_.header();
  Clock::time_point spin_until;
  Sleepers::Id client = 0;
  while (true) {
    const uint32_t bell = header.bell, sequence = header.sequence;
    if (stopping_) return;
    if (sequence != header.answered) {
      cpu_.threads.rouse();
      const auto began = Clock::now();
      header.status = answer();
      header.nanoseconds = (Clock::now() - began) / std::chrono::nanoseconds(1);
      const bool shares_cores = header.shares_cores;
      if (shares_cores) {
        if (client != header.client) twins_.front().mirror(client = header.client);
        cpu_.threads.hand_over(twins_);
      } else {
        spin_until = Clock::now() + kSpin;
      }
      header.answered = sequence;
      wake_all(header.answered);
      if (shares_cores) cpu_.threads.wake_twin(twins_);  // last, since it may take the core
    } else if (header.polled || Clock::now() < spin_until) {
      std::this_thread::yield();  // the other slots' threads have this core too
    } else {
      sleep_while(header.bell, bell);
    }
  }
}

Status SlotServer::answer() {
  const SlotHeader& header = slot_.header();
  const uint32_t tokens = header.tokens;
  if (header.placement != placement_) return Status::kWrongPlacement;
  if (tokens > uint32_t(slot_.shape.tokens)) return Status::kBadRequest;
  try {
    compute_(header.layer, slot_.inputs(tokens), slot_.out(tokens));
  } catch (const std::invalid_argument&) {
    return Status::kBadRequest;
  } catch (const Unavailable&) {
    return Status::kWrongPlacement;
  } catch (const Unreadable&) {
    return Status::kUnreadable;
  }
  return Status::kDone;
}

void MailboxClient::attach(std::vector<Peer> peers) {
  peers_ = std::move(peers);
  if (!twins_ || twins_->size() != peers_.size()) twins_ = &pool_.add_twins(peers_.size());
  auto twin = twins_->begin();
  for (const Peer& peer : peers_) twin++->mirror(peer.slot.header().server);
}

void MailboxClient::submit(int layer, const Routed& inputs) {
  const auto began = Clock::now();
  const auto& [hidden, ids, weights] = inputs;
  std::vector<Rows<float>> copies;
  for (const Peer& peer : peers_) {
    const auto& [tokens, width, active] = peer.slot.shape;
    require(hidden.count <= tokens && hidden.dims == width && ids.count == hidden.count &&
                ids.dims == active && weights.count == hidden.count && weights.dims == active,
            "the request does not fit the mailbox");
    const Routed slot = peer.slot.inputs(hidden.count);
    copies.push_back(slot.hidden);
    copy(pool_, ids, slot.ids);
    copy(pool_, weights, slot.weights);
    SlotHeader& header = peer.slot.header();
    header.layer = layer, header.tokens = hidden.count, header.placement = placement_;
    header.shares_cores = shares_cores_, header.client = pool_.id();
  }
  copy_to_each(pool_, hidden, copies);
  open_tokens_ = hidden.count;
  // On shared cores, two pools at work would only preempt each other.
  if (!shares_cores_) post();
  const double spent = seconds(Clock::now() - began);
  wait_seconds_ += spent, transport_seconds_ += spent;
}

void MailboxClient::post() {
  ++calls_;
  posted_ = Clock::now();
  for (bool neighbours : {false, true}) {  // which may take the core at once
    for (const Peer& peer : peers_) {
      if (peer.neighbour == neighbours) ++peer.slot.header().sequence, peer.slot.ring();
    }
  }
}

void MailboxClient::wait(Rows<float> out) {
  require(!peers_.empty() && out.count == open_tokens_ && out.dims == peers_[0].slot.shape.width,
          "out must have the shape of a submitted request");
  open_tokens_ = -1;
  const auto began = Clock::now();
  if (shares_cores_) pool_.hand_over(*twins_), post();
  // Once its own core is free again it polls, since the others are about to answer too.
  for (const Peer& peer : peers_) {
    if (shares_cores_ && peer.neighbour) await(peer, began, began);
  }
  const auto poll_until = Clock::now() + (shares_cores_ ? kSpin : kPoll);
  std::chrono::nanoseconds longest{};
  std::vector<Rows<float>> parts;
  for (const Peer& peer : peers_) {
    await(peer, began, poll_until);
    longest = std::max(longest, std::chrono::nanoseconds(peer.slot.header().nanoseconds.load()));
    parts.push_back(peer.slot.out(out.count));
  }
  pool_.rouse();
  add_up(pool_, parts, out);
  const auto ended = Clock::now();
  wait_seconds_ += seconds(ended - began);
  transport_seconds_ += seconds(ended - std::clamp(posted_ + longest, began, ended));
}

void MailboxClient::await(const Peer& peer, Clock::time_point began,
                          Clock::time_point poll_until) const {
  SlotHeader& header = peer.slot.header();
  uint32_t pulse = header.pulse;
  int silent = 0;
  for (uint32_t answered; (answered = header.answered) != header.sequence;) {
    const auto waited = Clock::now() - began;
    if (began + waited < poll_until) {
      waited < kSpin ? relax() : std::this_thread::yield();
      continue;
    }
    if (waited > timeout_) throw Unavailable("An expert worker missed its deadline.");
    if (waited > kSpin && !server_lives(peer.file))
      throw Unavailable("An expert worker has stopped.");
    const uint32_t before = std::exchange(pulse, header.pulse.load());
    silent = pulse == before ? silent + 1 : 0;
    if (silent > kSilentLooks) throw Unavailable("An expert worker is frozen.");
    sleep_while(header.answered, answered, &kCheckInterval);
  }
  if (header.status == Status::kWrongPlacement) {
    throw Unavailable("An expert worker holds another version of the placement.");
  }
  if (header.status == Status::kUnreadable)
    throw Unreadable("An expert could not be read from the disk. The server's log says why.");
  require(header.status == Status::kDone, "an expert worker refused the layer or an expert id");
}

}  // namespace moeray

#include "transport/tcp_client.h"

#include <algorithm>

namespace moeray {
namespace {

constexpr int kWaitMilliseconds = 100;  // between looks at how long a host has been silent
constexpr int kCarryMilliseconds = 2;   // between the carrier's looks for new requests

double seconds(std::chrono::steady_clock::duration span) {
  return std::chrono::duration<double>(span).count();
}

template <class Task>
void share_out(ThreadPool* threads, int count, size_t values, const Task& task) {
  if (threads) return threads->run_light(count, values, task);
  for (int index = 0; index < count; ++index) task(index);
}

}  // namespace

TcpClient::TcpClient(RequestShape shape, bool apart)
    : shape_(shape), apart_(apart), carrier_(&TcpClient::carry, this) {}

TcpClient::~TcpClient() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_one();
  carrier_.join();
}

void TcpClient::follow(std::vector<std::shared_ptr<Link>> links,
                       std::vector<std::vector<int>> holders) {
  for (const auto& hosts : holders) {
    for (size_t host : hosts) require(host < links.size(), "a holder has no link");
  }
  const std::lock_guard lock(mutex_);
  open_.clear();
  links_ = std::move(links), holders_ = std::move(holders);
}

void TcpClient::submit(ThreadPool* threads, int layer, const Routed& inputs, bool behind) {
  const auto began = Clock::now();
  const auto& [hidden, ids, weights] = inputs;
  require(layer >= 0 && hidden.count <= kMaxRequestTokens && hidden.dims == shape_.width &&
              ids.count == hidden.count && ids.dims == shape_.active &&
              weights.count == ids.count && weights.dims == ids.dims,
          "the request does not fit the model, or has too many tokens");
  const std::lock_guard lock(mutex_);
  if (!behind) open_.clear();
  // A token's sum depends on who serves it, so with drafts each is assigned as it would be alone.
  const int together = apart_ || ids.count > kRewindTokens ? ids.count : 1;
  servers_.resize(size_t(ids.count) * ids.dims);
  for (int t = 0; t < ids.count; t += together)
    assign({ids[t], together, ids.dims, ids.stride}, &servers_[t * ids.dims]);
  Call call;
  call.sources.resize(size_t(ids.count) * ids.dims);
  for (size_t host = 0; host < links_.size(); ++host)
    send_share(threads, host, layer, inputs, call);
  const auto sent = call.sent = Clock::now();
  open_.push_back(std::move(call));
  counters_.calls += 1;
  counters_.wait_seconds += seconds(sent - began);
  counters_.transport_seconds += seconds(sent - began);
}

// Of these tokens, all that chose an expert go to one replica, so that its weights are read once:
// to the one with the least work so far. Those with no choice come first, and ties go by the id.
void TcpClient::assign(Rows<int32_t> ids, int* servers) const {
  std::vector<int> pairs(holders_.size()), chosen, work(links_.size());
  for (int t = 0; t < ids.count; ++t) {
    for (int id : std::span(ids[t], ids.dims)) {
      require(id < int(pairs.size()), "an expert id is out of range");
      if (id >= 0 && !pairs[id]++) chosen.push_back(id);
    }
  }
  std::ranges::sort(chosen, {}, [&](int id) { return std::pair(holders_[id].size(), -pairs[id]); });
  std::vector<int> server(holders_.size(), -1);
  for (int id : chosen) {
    const auto& hosts = holders_[id];
    int& best = server[id];
    for (size_t i = 0; i < hosts.size(); ++i) {
      const int host = hosts[(id + i) % hosts.size()];
      if (!links_[host]->failing() && (best < 0 || work[host] < work[best])) best = host;
    }
    if (best < 0) {
      std::string message = "No host answers for expert " + std::to_string(id) + ".";
      for (int host : hosts) message.append(" ").append(links_[host]->failure());
      throw Unavailable(message);
    }
    work[best] += pairs[id];
  }
  for (int t = 0; t < ids.count; ++t) {
    for (int id : std::span(ids[t], ids.dims)) *servers++ = id < 0 ? -1 : server[id];
  }
}

void TcpClient::send_share(ThreadPool* threads, int host, int layer, const Routed& inputs,
                           Call& call) {
  const auto is_theirs = [&](int t, int slot) {
    return servers_[t * shape_.active + slot] == host;
  };
  std::vector<int> tokens, places;  // of the request's rows; of the reply's, within `sources`
  for (int t = 0; t < inputs.ids.count; ++t) {
    for (int slot = 0; slot < shape_.active; ++slot) {
      if (!is_theirs(t, slot)) continue;
      const bool first = tokens.empty() || tokens.back() != t;
      if (first) tokens.push_back(t);
      if (first || apart_) places.push_back(t * shape_.active + slot);
    }
  }
  if (tokens.empty()) return;

  const auto& link = links_[host];
  const auto connection = link->connection();
  const auto exchange = connection->open(shape_, layer, tokens.size(), apart_, places.size());
  const Routed theirs = shape_.view(&exchange->message[kHeaderBytes], tokens.size());
  share_out(threads, tokens.size(), shape_.width, [&](int row) {
    const int t = tokens[row];
    std::copy_n(inputs.hidden[t], shape_.width, theirs.hidden[row]);
    std::copy_n(inputs.weights[t], shape_.active, theirs.weights[row]);
    for (int slot = 0; slot < shape_.active; ++slot)
      theirs.ids[row][slot] = is_theirs(t, slot) ? inputs.ids[t][slot] : -1;
  });
  try {
    connection->send();
  } catch (const Broken& error) {
    link->fail(error.what());
    throw Unavailable(link->failure());
  }
  if (connection->bulky()) wanted_.notify_one();
  for (size_t row = 0; row < places.size(); ++row) call.sources[places[row]] = exchange->rows[row];
  call.shares.push_back({link, connection, exchange});
  counters_.sent_bytes += exchange->message.size();
}

void TcpClient::wait(ThreadPool* threads, Rows<float> out) {
  const auto began = Clock::now();
  const std::lock_guard lock(mutex_);
  require(!open_.empty() && out.dims == shape_.width &&
              size_t(out.count) * shape_.active == open_.front().sources.size(),
          "out must have the shape of a submitted request");
  const Call call = std::move(open_.front());
  open_.pop_front();
  const bool shared =
      std::ranges::any_of(call.shares, [](const Share& s) { return s.connection->shares_cores; });
  if (threads && shared) threads->rest();
  const auto done = [&](const Share& share) { return answered(share); };
  for (auto awaited = advance(); std::ranges::count_if(call.shares, done) < ssize(call.shares);) {
    if (!shared) spin_until_ready(awaited, began + kPollFor);
    poll(awaited.data(), awaited.size(), kWaitMilliseconds);
    awaited = advance();
  }
  if (threads) threads->rouse();
  share_out(threads, out.count, out.dims, [&](int t) {
    std::fill_n(out[t], out.dims, 0.f);
    for (const float* row : std::span(&call.sources[t * shape_.active], shape_.active)) {
      if (row) std::transform(row, row + out.dims, out[t], out[t], std::plus{});
    }
  });

  uint64_t longest = 0;
  for (const Share& share : call.shares) {
    longest = std::max(longest, share.exchange->reply->nanoseconds);
    counters_.received_bytes += kHeaderBytes + shape_.reply_bytes(share.exchange->rows.count);
  }
  // The hosts began once they had this call and were done with the one before it.
  const auto ended = Clock::now(), started = std::max(call.sent, last_answered_);
  const double waited = seconds(ended - began);
  counters_.wait_seconds += waited;
  counters_.transport_seconds += std::clamp(seconds(ended - started) - 1e-9 * longest, 0., waited);
  last_answered_ = ended;
}

bool TcpClient::answered(const Share& share) const {
  const auto& reply = share.exchange->reply;
  if (reply && reply->kind == Header::kReply) return true;
  if (share.link->current() == share.connection) {
    if (!reply) return false;
    share.link->fail("it refused the call. " + reply->reason);
  }
  throw Unavailable(share.link->failure());
}

// Moves what it can on every connection, and returns what they wait for.
std::vector<pollfd> TcpClient::advance() {
  std::vector<pollfd> awaited;
  for (const auto& link : links_) {
    const auto connection = link->current();
    if (!connection) continue;
    try {
      connection->send();
      connection->receive();
      if (connection->busy()) awaited.push_back(connection->awaited());
    } catch (const Broken& error) {
      link->fail(error.what());
    }
  }
  return awaited;
}

bool TcpClient::bulky() const {
  return std::ranges::any_of(links_, [](const auto& link) {
    const auto connection = link->current();
    return connection && connection->bulky();
  });
}

void TcpClient::carry() {
  pthread_setname_np(pthread_self(), "moeray-carry");
  for (std::unique_lock lock(mutex_);; lock.lock()) {
    wanted_.wait(lock, [&] { return stopping_ || bulky(); });
    if (stopping_) return;
    auto awaited = advance();
    lock.unlock();
    poll(awaited.data(), awaited.size(), kCarryMilliseconds);
  }
}

}  // namespace moeray

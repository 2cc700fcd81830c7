#include "transport/link.h"

#include <algorithm>

namespace moeray {
namespace {

constexpr auto kDeadline = std::chrono::minutes(10);  // for a host whose heart beats but is stuck
constexpr size_t kBufferedBytes = 1 << 20;

std::span<uint8_t> bytes_of(Rows<float> rows) {
  return {reinterpret_cast<uint8_t*>(rows.data), sizeof(float) * rows.count * rows.dims};
}

}  // namespace

std::shared_ptr<Exchange> Connection::open(RequestShape shape, int layer, int tokens, bool apart,
                                           int rows) {
  const auto spare = std::ranges::find(made_, 1, &std::shared_ptr<Exchange>::use_count);
  const auto exchange = spare != made_.end() ? *spare : made_.emplace_back(new Exchange);
  const size_t request_bytes = kHeaderBytes + shape.payload_bytes(tokens);
  uint8_t* const memory = exchange->memory.take<uint8_t>(shape.reply_bytes(rows) + request_bytes);
  exchange->rows = {reinterpret_cast<float*>(memory), rows, shape.width, shape.width};
  exchange->message = {memory + shape.reply_bytes(rows), request_bytes};
  exchange->sequence = ++sequence_;
  exchange->reply.reset();
  Header{Header::kRequest, sequence_, uint64_t(layer), uint64_t(tokens), apart}.write(
      exchange->message.data());
  answered_ = Clock::now();  // an exchange that was dropped long ago may still be open
  if (open_.empty()) heard_ = answered_;
  open_.push_back(exchange);
  unsent_.push_back(exchange);
  return exchange;
}

// It has no deadline of its own, since a host reads nothing while it computes.
void Connection::send() {
  while (!unsent_.empty()) {
    const auto message = unsent_.front()->message;
    sent_ += socket_.send(message.subspan(sent_), false);
    if (sent_ < message.size()) return;
    sent_ = 0;
    unsent_.pop_front();
  }
}

void Connection::receive() {
  while (!open_.empty()) {
    Exchange& next = *open_.front();
    if (!arriving_) {
      if (!fill(frame_)) return;
      const Header header = Header::read(frame_);
      if (header.kind == Header::kHeartbeat) {
        if (heard_ - answered_ > kDeadline) throw Broken("it missed its deadline");
        continue;
      }
      const bool fits = header.kind == Header::kReply && header.rows == size_t(next.rows.count);
      if (header.sequence != next.sequence || !(fits || header.kind == Header::kRefusal)) {
        throw Broken("its reply does not fit the request");
      }
      arriving_ = header;
    }
    if (arriving_->kind == Header::kReply && !fill(bytes_of(next.rows))) return;
    next.reply.swap(arriving_);
    answered_ = heard_;
    open_.pop_front();
  }
}

bool Connection::fill(std::span<uint8_t> bytes) {
  while (received_ < bytes.size()) {
    const size_t count = socket_.receive(bytes.subspan(received_), false);
    const auto now = Clock::now();
    if (!count && now - heard_ > silence_) throw Broken("it has fallen silent");
    if (!count) return false;
    received_ += count, heard_ = now;
  }
  received_ = 0;
  return true;
}

bool Connection::bulky() const {
  const auto large = [](const auto& open) { return bytes_of(open->rows).size() > kBufferedBytes; };
  return !unsent_.empty() || std::ranges::any_of(open_, large);
}

pollfd Connection::awaited() const {
  return {socket_.file(), short(unsent_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

void Link::connect(int socket, bool shares_cores) {
  const std::lock_guard lock(mutex_);
  connection_ = std::make_shared<Connection>(socket, silence_seconds_, shares_cores);
  failing_ = false;
  tried_.notify_all();
}

void Link::fail(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (connection_) connection_->hang_up();
  connection_.reset();
  reason_ = reason, failing_ = true;
  tried_.notify_all();
}

std::string Link::failure() const {
  const std::lock_guard lock(mutex_);
  return "Expert host " + name_ + " is failing: " + reason_ + (reason_.ends_with('.') ? "" : ".");
}

std::shared_ptr<Connection> Link::current() const {
  const std::lock_guard lock(mutex_);
  return connection_;
}

std::shared_ptr<Connection> Link::connection() const {
  std::unique_lock lock(mutex_);
  const std::chrono::duration<double> patience(2 * silence_seconds_);
  tried_.wait_for(lock, patience, [&] { return connection_ || failing_; });
  if (connection_) return connection_;
  lock.unlock();
  throw Unavailable(failure());
}

}  // namespace moeray

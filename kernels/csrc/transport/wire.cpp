#include "transport/wire.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <thread>

namespace moeray {
namespace {

// As much of msgpack as a header needs.
constexpr uint8_t kArrayOfSeven = 0x97, kShortText = 0xa0, kText = 0xd9;
constexpr uint8_t kUint8 = 0xcc, kUint64 = 0xcf;
constexpr size_t kReasonBytes = 160;

constexpr uint64_t Header::* kNumbers[] = {&Header::kind, &Header::sequence, &Header::layer,
                                           &Header::rows, &Header::apart,    &Header::nanoseconds};

class Reader {
 public:
  explicit Reader(std::span<const uint8_t> bytes) : rest_(bytes) {}

  static void expect(bool holds) {
    if (!holds) throw Broken("it sent an unreadable header");
  }

  uint8_t byte() { return take(1)[0]; }

  uint64_t number() {
    const uint8_t tag = byte();
    if (tag < 0x80) return tag;
    expect(tag >= kUint8 && tag <= kUint64);
    uint64_t value = 0;
    for (uint8_t digit : take(1 << (tag - kUint8))) value = value << 8 | digit;
    return value;
  }

  std::string text() {
    const uint8_t tag = byte();
    expect(tag == kText || (tag & 0xe0) == kShortText);
    const auto bytes = take(tag == kText ? byte() : tag - kShortText);
    expect(std::ranges::all_of(bytes, [](uint8_t c) { return c >= ' ' && c <= '~'; }));
    return {bytes.begin(), bytes.end()};
  }

 private:
  std::span<const uint8_t> take(size_t count) {
    expect(count <= rest_.size());
    const auto taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  std::span<const uint8_t> rest_;
};

template <class Transfer>
size_t moved(const Transfer& transfer) {
  ssize_t count;
  while ((count = transfer()) < 0 && errno == EINTR) continue;
  if (count == 0) throw Broken("the connection has closed");
  if (count < 0 && errno != EAGAIN) throw Broken(std::generic_category().message(errno));
  return std::max<ssize_t>(count, 0);
}

}  // namespace

void Header::write(uint8_t* frame) const {
  std::fill_n(frame, kHeaderBytes, 0);
  uint8_t* next = frame + 1;
  *next++ = kArrayOfSeven;
  for (const auto number : kNumbers) {
    *next++ = kUint64;
    for (int shift = 56; shift >= 0; shift -= 8) *next++ = this->*number >> shift;
  }
  const size_t length = std::min(reason.size(), kReasonBytes);
  *next++ = kText, *next++ = length;
  frame[0] = std::copy_n(reason.data(), length, next) - frame - 1;
}

Header Header::read(const uint8_t* frame) {
  Reader reader({frame + 1, frame[0]});
  Reader::expect(reader.byte() == kArrayOfSeven);
  Header header;
  for (const auto number : kNumbers) header.*number = reader.number();
  header.reason = reader.text();
  return header;
}

Routed RequestShape::view(uint8_t* payload, int tokens) const {
  float* const floats = reinterpret_cast<float*>(payload);
  const size_t pairs = size_t(tokens) * active;
  return {{floats + 2 * pairs, tokens, width, width},
          {reinterpret_cast<int32_t*>(payload), tokens, active, active},
          {floats + pairs, tokens, active, active}};
}

void spin_until_ready(std::span<pollfd> sockets, std::chrono::steady_clock::time_point deadline) {
  while (!poll(sockets.data(), sockets.size(), 0) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::yield();
  }
}

Socket::~Socket() { close(file_); }

size_t Socket::send(std::span<const uint8_t> bytes, bool block) const {
  const int flags = MSG_NOSIGNAL | (block ? 0 : MSG_DONTWAIT);
  return moved([&] { return ::send(file_, bytes.data(), bytes.size(), flags); });
}

size_t Socket::receive(std::span<uint8_t> bytes, bool block) const {
  return moved([&] { return recv(file_, bytes.data(), bytes.size(), block ? 0 : MSG_DONTWAIT); });
}

void Socket::hang_up() const { shutdown(file_, SHUT_RDWR); }

}  // namespace moeray

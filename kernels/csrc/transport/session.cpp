#include "transport/session.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "core/futex.h"

namespace moeray {

Session::Session(int socket, Team& team, RequestShape shape, bool shares_cores,
                 double heartbeat_seconds)
    : socket_(socket),
      team_(team),
      shape_(shape),
      shares_cores_(shares_cores),
      thread_(&Session::serve, this),
      heart_(&Session::beat, this,
             timespec{time_t(heartbeat_seconds), long(std::fmod(heartbeat_seconds, 1) * 1e9)}) {}

void Session::close() {
  if (!thread_.joinable()) return;
  socket_.hang_up();
  thread_.join();
  heart_.join();
}

void Session::serve() {
  pthread_setname_np(pthread_self(), "moeray-tcp");
  try {
    const ThreadPool::Pin pin(team_.threads());
    for (uint8_t frame[kHeaderBytes];; busy_ = false) {
      pollfd next{socket_.file(), POLLIN, 0};
      if (!shares_cores_) spin_until_ready({&next, 1}, std::chrono::steady_clock::now() + kPollFor);
      receive(frame, true);
      busy_ = true;
      answer(Header::read(frame));
    }
  } catch (const std::exception&) {
    // Whatever it was, the client sees the connection close and makes another.
  }
  socket_.hang_up();
  request_ = {}, reply_ = {};
  ended_ = 1;
  wake_all(ended_);
}

void Session::answer(const Header& request) {
  if (request.kind != Header::kRequest || request.rows < 1 || request.rows > kMaxRequestTokens ||
      request.layer > INT_MAX) {
    throw Broken("it sent a bad request");
  }
  team_.threads().rouse();
  const size_t payload_bytes = shape_.payload_bytes(request.rows);
  uint8_t* const payload = request_.take<uint8_t>(payload_bytes);
  receive({payload, payload_bytes}, false);

  const auto began = std::chrono::steady_clock::now();
  const Routed inputs = shape_.view(payload, request.rows);
  const auto chosen = [](int32_t id) { return id >= 0; };
  const int rows =
      request.apart ? std::count_if(inputs.ids[0], inputs.ids[request.rows], chosen) : request.rows;
  uint8_t* const frame = reply_.take<uint8_t>(kHeaderBytes + shape_.reply_bytes(rows));
  Header reply{.kind = Header::kRefusal, .sequence = request.sequence};
  try {
    team_.compute(
        request.layer, inputs, request.apart,
        {reinterpret_cast<float*>(frame + kHeaderBytes), rows, shape_.width, shape_.width});
    reply.kind = Header::kReply, reply.rows = rows;
  } catch (const Unavailable& error) {
    reply.reason = error.what();
  } catch (const std::invalid_argument& error) {
    reply.reason = error.what();
  }
  reply.nanoseconds = (std::chrono::steady_clock::now() - began) / std::chrono::nanoseconds(1);
  if (shares_cores_) team_.threads().rest();
  send(reply, frame, shape_.reply_bytes(reply.rows));
}

void Session::beat(timespec interval) {
  pthread_setname_np(pthread_self(), "moeray-pulse");
  try {
    for (uint8_t frame[kHeaderBytes]; !ended_; sleep_while(ended_, 0, &interval)) {
      if (busy_) send({.kind = Header::kHeartbeat}, frame, 0);
    }
  } catch (const Broken&) {
    socket_.hang_up();
  }
}

// If `idle`, the client may take as long as it likes to begin.
void Session::receive(std::span<uint8_t> bytes, bool idle) const {
  for (size_t done = 0, count; done < bytes.size(); done += count) {
    count = socket_.receive(bytes.subspan(done), true);
    if (!count && (done || !idle)) throw Broken("it has fallen silent");
  }
}

void Session::send(const Header& header, uint8_t* frame, size_t payload_bytes) {
  header.write(frame);
  const std::lock_guard lock(sending_);
  for (std::span rest(frame, kHeaderBytes + payload_bytes); !rest.empty();) {
    const size_t count = socket_.send(rest, true);
    if (!count) throw Broken("it reads nothing");
    rest = rest.subspan(count);
  }
}

}  // namespace moeray

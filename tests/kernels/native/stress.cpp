// Products, the thread pool and the transports without Python, for ThreadSanitizer and other
// processors.
#include <sys/mman.h>
#include <sys/socket.h>

#include <cmath>
#include <cstdio>
#include <deque>
#include <random>

#include "attention/indexer.h"
#include "attention/paged.h"
#include "transport/session.h"
#include "transport/tcp_client.h"
#include "weights/pack.h"
#include "weights/projections.h"
#include "weights/types.h"
#include "weights/unpack.h"

using namespace moeray;

namespace {

constexpr int kWidth = 256;
std::mt19937 random_bits(1);

Rows<float> rows_of(std::vector<float>& values) {
  return {values.data(), int(values.size() / kWidth), kWidth, kWidth};
}

std::vector<float> random_tokens(int count) {
  std::vector<float> values(count * kWidth);
  for (float& value : values) value = std::normal_distribution<float>(0, 0.01f)(random_bits);
  return values;
}

// Square, from bytes that make moderate numbers wherever a float's exponent falls.
Matrix random_matrix(int format) {
  static std::deque<Scratch> memory;
  const Format& f = kFormats[format];
  const int type = type_named(f.name);
  const int row_bytes =
      kTypes[type].row_scale_bytes + kWidth / f.layout.block * kTypes[type].block_bytes;
  const size_t panel_bytes = f.layout.panel_bytes(kWidth);
  auto* panels = memory.emplace_back().take<uint8_t>(kWidth / kPanelRows * panel_bytes);
  std::vector<uint8_t> raw(kPanelRows * row_bytes);
  for (int panel = 0; panel < kWidth / kPanelRows; ++panel) {
    for (uint8_t& byte : raw) byte = (random_bits() & 0b1011'1111) | 0b0011'1000;
    packer(type, format)({raw.data(), kPanelRows, row_bytes, row_bytes}, 0, kWidth,
                         panels + panel * panel_bytes);
  }
  return {panels, format, kWidth, kWidth};
}

void check_products(Cpu& cpu) {
  for (int format = 0; format < kFormatCount; ++format) {
    for (uint32_t& entry : codebooks[format]) entry = random_bits() & 0x01010101;
    const Matrix matrix = random_matrix(format);
    for (int tokens : {1, 3, 11}) {
      std::vector<float> x = random_tokens(tokens), out(x.size()), weights(kWidth);
      const Projection projection{matrix, rows_of(out)};
      project(cpu, rows_of(x), {&projection, 1});
      double error = 0, size = 0;
      for (int row = 0; row < kWidth; ++row) {
        unpack_row(matrix, row, weights.data());
        for (int t = 0; t < tokens; ++t) {
          double sum = 0;
          for (int i = 0; i < kWidth; ++i) {
            sum += double{weights[i]} * x[t * kWidth + i];
            size += std::pow(double{weights[i]} * x[t * kWidth + i], 2);
          }
          error += std::pow(out[t * kWidth + row] - sum, 2);
        }
      }
      require(size > 0 && std::sqrt(error / size) < 0.03, kFormats[format].name);
    }
  }
}

// With equal keys, attention gives the mean of the values so far.
void check_attention(Cpu& cpu) {
  constexpr int tokens = 150;
  std::vector<uint16_t> pages(3 * kPageTokens * kWidth);
  std::vector<int32_t> positions(tokens), owners(tokens), table{2, 0, 1};
  std::vector<float> cached(tokens * kWidth), queries = random_tokens(tokens), out(queries.size());
  for (int t = 0; t < tokens; ++t) {
    positions[t] = t;
    std::fill_n(&cached[t * kWidth + kWidth / 2], kWidth / 2, float(t));
  }
  const Cache cache{pages.data(), 3, kWidth};
  const Batch batch{positions, owners, {table.data(), 1, 3, 3}};
  store(cpu, rows_of(cached), batch, cache);
  attend_grouped(cpu, Heads::dense(queries.data(), tokens, 4, 64), cache, batch, 1,
                 Heads::dense(out.data(), tokens, 4, 64), {});
  for (size_t i = 0; i < out.size(); ++i)
    require(std::fabs(out[i] - i / kWidth / 2.f) < 1e-3, "attention");
}

// Keys grow up to the middle and then shrink, so the best ones lie around it.
void check_indexer(Cpu& cpu) {
  constexpr int tokens = 150, middle = 70, top = 41;
  std::vector<uint16_t> pages(3 * kPageTokens * kWidth);
  std::vector<int32_t> positions(tokens), owners(tokens), table{2, 0, 1}, chosen(tokens * top);
  std::vector<float> cached(tokens * kWidth), ones(tokens * kWidth, 1);
  for (int t = 0; t < tokens; ++t) {
    positions[t] = t;
    std::fill_n(&cached[t * kWidth + kWidth / 2], kWidth / 2, float(100 - std::abs(t - middle)));
  }
  const Cache cache{pages.data(), 3, kWidth};
  const Batch batch{positions, owners, {table.data(), 1, 3, 3}};
  store(cpu, rows_of(cached), batch, cache);
  choose(cpu, Heads::dense(ones.data(), tokens, 4, 64), {ones.data(), tokens, 4, 4}, cache, batch,
         {chosen.data(), tokens, top, top});
  for (int t = top; t < tokens; ++t) {
    for (int i = 0; i < top; ++i)
      require(chosen[t * top + i] == std::min(t, middle + top / 2) - top + 1 + i, "the indexer");
  }
}

// Several clients and a direct caller share one thread pool, which rests and wakes all the while.
void check_mailbox(Cpu& cpu, const std::vector<int>& cpus) {
  Shard::Layers layers;
  for (int e = 0; e < 4; ++e)
    layers[0].push_back(Expert{random_matrix(4), random_matrix(5), random_matrix(4)});
  Shard shard(kWidth, layers);
  std::vector<float> x = random_tokens(4), expected(x.size()), shares(8, 0.5f);
  std::vector<int32_t> ids{0, 1, 1, 2, 2, 3, 3, 0};
  const auto inputs = [&](int first, int count) {
    return Routed{{&x[first * kWidth], count, kWidth, kWidth},
                  {&ids[2 * first], count, 2, 2},
                  {&shares[2 * first], count, 2, 2}};
  };
  shard.compute(cpu, 0, inputs(0, 4), rows_of(expected));

  std::vector<std::jthread> clients;
  for (int client = 0; client < 3; ++client) {
    clients.emplace_back([&, client] {
      const SlotShape shape{4, kWidth, 2};
      void* memory =
          mmap(nullptr, shape.bytes(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
      const Slot slot{static_cast<uint8_t*>(memory), shape};
      const SlotServer server(slot, 1, cpu, [&](int layer, const Routed& in, Rows<float> out) {
        shard.compute(cpu, layer, in, out);
      });
      ThreadPool own(cpus);
      MailboxClient mailbox(own, 1, client == 0, 60);
      mailbox.attach({{slot, -1}});
      for (int round = 0; round < 40; ++round) {
        const int first = round % 4;
        std::vector<float> out((4 - first) * kWidth);
        if (client == 2) {
          shard.compute(cpu, 0, inputs(first, 4 - first), rows_of(out));
        } else {
          mailbox.submit(0, inputs(first, 4 - first));
          mailbox.wait(rows_of(out));
        }
        require(std::equal(out.begin(), out.end(), &expected[first * kWidth]), "mailbox");
      }
    });
  }
  // Meanwhile an expert moves to and fro, and the place that it has left is overwritten.
  Matrix& gate = layers[0][0]->gate;
  Matrix spare = random_matrix(gate.format);
  const size_t bytes = gate.panel(gate.panels()) - gate.data;
  for (int move = 0; move < 20; ++move) {
    std::copy_n(gate.data, bytes, const_cast<uint8_t*>(spare.data));
    std::swap(gate, spare);
    shard.hold(layers);
    std::fill_n(const_cast<uint8_t*>(spare.data), bytes, 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

// Two clients keep two calls open at one host, and drop some. The large outgrow the sockets.
void check_hosts(Cpu& cpu) {
  constexpr int tokens = 400;
  const Shard shard(kWidth, {{0, {Expert{random_matrix(4), random_matrix(5), random_matrix(4)}}}});
  std::vector<float> x = random_tokens(tokens), expected(x.size()), shares(tokens, 0.5f);
  std::vector<int32_t> ids(tokens);
  const auto inputs = [&](int count) {
    return Routed{
        {x.data(), count, kWidth, kWidth}, {ids.data(), count, 1, 1}, {shares.data(), count, 1, 1}};
  };
  shard.compute(cpu, 0, inputs(tokens), rows_of(expected));

  Team team(cpu, shard, 1);
  std::vector<std::jthread> clients;
  for (bool apart : {false, true}) {
    clients.emplace_back([&, apart] {
      int ends[2];
      require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "socketpair");
      const Session session(ends[0], team, {kWidth, 1}, apart, 0.001);
      const auto link = std::make_shared<Link>("host", 60);
      link->connect(ends[1], apart);  // so that both ways of waiting are tried
      TcpClient client({kWidth, 1}, apart);
      client.follow({link}, {{0}});
      for (int round = 0; round < 3; ++round) {
        client.submit(nullptr, 0, inputs(round ? 2 : tokens), false);
        client.submit(nullptr, 0, inputs(tokens), true);
        if (round == 0) continue;
        for (int count : {2, tokens}) {
          std::vector<float> out(count * kWidth);
          client.wait(nullptr, rows_of(out));
          require(std::equal(out.begin(), out.end(), expected.begin()), "hosts");
        }
      }
    });
  }
}

void check_pool(ThreadPool& threads) {
  std::vector<int> visits(50);
  for (int job = 0; job < 2000; ++job) {
    threads.run(visits.size(), [&](int task) { ++visits[task]; });
    if (job % 7 == 0) threads.rest();
    if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  for (int count : visits) require(count == 2000, "each task runs once");
}

}  // namespace

int main() {
  const std::vector<int> cpus = [] {
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof allowed, &allowed);
    std::vector<int> three;
    for (int cpu = 0; three.size() < 3; cpu = (cpu + 1) % CPU_SETSIZE) {
      if (CPU_ISSET(cpu, &allowed)) three.push_back(cpu);
    }
    return three;
  }();
  Cpu cpu(cpus, "portable");
  check_products(cpu);
  check_attention(cpu);
  check_indexer(cpu);
  check_pool(cpu.threads);
  check_mailbox(cpu, cpus);
  check_hosts(cpu);
  std::puts("passed");
}

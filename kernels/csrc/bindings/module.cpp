#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/device.h"

namespace moeray {
namespace {

struct Recorded {
  Program operations;
};

Recorded record(Device& device, nb::callable work) {
  require(!Device::recording.first, "a program is being recorded already");
  Recorded program;
  Device::recording = {&device, &program.operations};
  struct Stop {
    ~Stop() { Device::recording = {}; }
  } stop;
  work();
  return program;
}

void call(Device& device, nb::callable function) {
  device.perform([function](Cpu& cpu) {
    cpu.threads.rest();
    ThreadPool::Pin::leave();
    const nb::gil_scoped_acquire acquired;
    function();
    ThreadPool::Pin::resume(cpu.threads);
  });
}

// The seconds in all, and each job's tasks and seconds.
nb::tuple simulate(Device& device, const Recorded& program, int threads) {
  std::vector<ThreadPool::Job> jobs;
  std::chrono::duration<double> spent;
  const std::function<void()> work = [&] {
    const auto began = std::chrono::steady_clock::now();
    jobs = device.threads.simulate(threads, [&] {
      for (const auto& operation : program.operations) operation();
    });
    spent = std::chrono::steady_clock::now() - began;
  };
  device.run({&work, 1});
  nb::list listed;
  for (const auto& [tasks, seconds] : jobs) listed.append(nb::make_tuple(tasks, seconds));
  return nb::make_tuple(spent.count(), listed);
}

void read_memory(Device& device, nb::object array) {
  constexpr int piece = 1 << 20;
  device.perform(
      [](Cpu& cpu, std::span<const uint8_t> bytes) {
        cpu.threads.run(bytes.size() / piece,
                        [&](size_t i) { cpu.kernels.read_memory(&bytes[i * piece], piece); });
      },
      list_of<uint8_t>(array));
}

double multiply_registers(Device& device, int tasks) {
  std::atomic<double> operations = 0;
  const std::function<void()> work = [&] {
    device.threads.run(tasks,
                       [&](int) { operations += device.kernels.multiply_registers(100'000); });
  };
  device.run({&work, 1});
  return operations;
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // workers hold their threads until the process ends
  m.def("usable_isas", usable_isas);
  nb::class_<Recorded>(m, "Program");
  nb::class_<Device>(m, "Device")
      .def(nb::init<std::vector<int>, const std::string&>())
      .def_rw("invariant", &Device::invariant)
      .def("record", record)
      .def("run", [](Device& device, const Recorded& program) { device.run(program.operations); })
      .def("call", call)
      .def("simulate", simulate)
      .def("wake_ups", [](const Device& device) { return device.threads.wake_ups(); })
      .def("read_memory", read_memory)
      .def("multiply_registers", multiply_registers);
  bind_matrices(m);
  bind_operations(m);
  bind_sparse(m);
  bind_recurrent(m);
  bind_experts(m);
}

}  // namespace moeray

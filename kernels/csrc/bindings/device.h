// The thread pool as Python sees it. Operations run at once, or are recorded into a program that
// then runs a whole step without Python or its lock.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "bindings/arrays.h"
#include "core/cpu.h"

namespace moeray {

using Program = std::vector<std::function<void()>>;

struct Device : Cpu {
  using Cpu::Cpu;

  // Of the thread that is recording, if this one is.
  static inline thread_local std::pair<Device*, Program*> recording;

  // Calls operation(cpu, arguments...), with each held array as its view.
  template <class Operation, class... Arguments>
  void perform(Operation operation, Arguments... arguments) {
    std::function<void()> bound = [=, this] { operation(*this, plain(arguments)...); };
    if (recording.first == this) return recording.second->push_back(std::move(bound));
    run({&bound, 1});
  }

  void run(std::span<const std::function<void()>> operations) {
    const nb::gil_scoped_release released;
    const ThreadPool::Pin pin(threads);
    threads.rouse();
    for (const auto& operation : operations) operation();
    threads.rest();
  }

 private:
  template <class View>
  static const View& plain(const Held<View>& held) {
    return held.view;
  }
  template <class T>
  static const T& plain(const T& value) {
    return value;
  }
};

void bind_matrices(nb::module_& m);
void bind_operations(nb::module_& m);
void bind_sparse(nb::module_& m);
void bind_recurrent(nb::module_& m);
void bind_experts(nb::module_& m);

}  // namespace moeray

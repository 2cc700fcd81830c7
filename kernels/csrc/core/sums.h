// Copying rows to several places, and adding up partial sums, on all threads.
#pragma once

#include <span>

#include "core/thread_pool.h"
#include "core/views.h"

namespace moeray {

void copy_to_each(ThreadPool& threads, Rows<float> x, std::span<const Rows<float>> copies);

// In the order of the parts.
void add_up(ThreadPool& threads, std::span<const Rows<float>> parts, Rows<float> out);

}  // namespace moeray

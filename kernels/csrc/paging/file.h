// A checkpoint's file, read while it serves. It is not mapped, or a failed read would be a signal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace moeray {

struct File {
  static constexpr size_t kPage = 4096;

  std::string name;
  int cached, direct;      // descriptors; the second bypasses the page cache
  int64_t size, modified;  // as they were when its header was read

  // Reads whole pages into `buffer`, which starts at one. Returns where the wanted bytes begin.
  // Throws Unreadable.
  const uint8_t* read(int64_t offset, size_t bytes, bool directly, std::span<uint8_t> buffer) const;
};

}  // namespace moeray

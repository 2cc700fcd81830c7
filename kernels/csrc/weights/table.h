// Rows of a table that stays on disk.
#pragma once

#include <span>

#include "core/cpu.h"

namespace moeray {

// Row i lies at offsets[i] in the open file files[i].
struct FileRows {
  std::span<const int32_t> files;
  std::span<const int64_t> offsets;
  int bytes;
};

// Asks the disk for all of them at once, and does not wait.
void request_rows(Cpu& cpu, const FileRows& rows);

// Throws std::system_error, and never leaves a row unread.
void read_rows(Cpu& cpu, const FileRows& rows, Rows<uint8_t> out);

}  // namespace moeray

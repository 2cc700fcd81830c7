#include "weights/table.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>

namespace moeray {

void request_rows(Cpu& cpu, const FileRows& rows) {
  require(rows.files.size() == rows.offsets.size() && rows.bytes > 0,
          "each row needs a file and an offset");
  cpu.threads.run(rows.files.size(), [&](int i) {
    posix_fadvise(rows.files[i], rows.offsets[i], rows.bytes, POSIX_FADV_WILLNEED);
  });
}

void read_rows(Cpu& cpu, const FileRows& rows, Rows<uint8_t> out) {
  require(size_t(out.count) == rows.files.size() && out.dims == rows.bytes,
          "out must be [rows, bytes]");
  request_rows(cpu, rows);
  std::atomic<int> failure = 0;
  cpu.threads.run(out.count, [&](int i) {
    const ssize_t got = TEMP_FAILURE_RETRY(pread(rows.files[i], out[i], out.dims, rows.offsets[i]));
    if (got != out.dims) failure = got < 0 ? errno : ENODATA;
  });
  if (failure) throw std::system_error(failure, std::generic_category());
}

}  // namespace moeray

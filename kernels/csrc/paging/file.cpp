#include "paging/file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "weights/experts.h"

namespace moeray {

const uint8_t* File::read(int64_t offset, size_t bytes, bool directly,
                          std::span<uint8_t> buffer) const {
  const size_t before = offset % kPage, length = (before + bytes + kPage - 1) / kPage * kPage;
  require(length <= buffer.size(), "a buffer must hold the whole pages of a read");
  const int file = directly ? direct : cached;
  const ssize_t count = TEMP_FAILURE_RETRY(pread(file, buffer.data(), length, offset - before));
  struct stat now;
  if (count < 0 || fstat(file, &now)) {
    const std::string why = std::generic_category().message(errno);
    throw Unreadable(name + " cannot be read: " + why + ". Check its disk.");
  }
  if (now.st_size != size || now.st_mtim.tv_sec * 1'000'000'000 + now.st_mtim.tv_nsec != modified)
    throw Unreadable(name + " has changed since the server started. Restart the server.");
  if (size_t(count) < before + bytes)
    throw Unreadable(name + " gave only a part of what was read. Check its disk.");
  return buffer.data() + before;
}

}  // namespace moeray

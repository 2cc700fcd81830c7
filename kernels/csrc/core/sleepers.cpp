#include "core/sleepers.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>

#include <filesystem>
#include <string>

#include "core/futex.h"
#include "core/views.h"

namespace moeray {
namespace {

constexpr int kCpuWords = 1024;
constexpr size_t kBytes = CPU_SETSIZE * kCpuWords * sizeof(uint32_t);
constexpr char kName[] = "moeray-sleepers";

void* map(int file, void* at) {
  void* memory =
      mmap(at, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), file, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), kName);
  return memory;
}

}  // namespace

Sleepers::Sleepers() : file_(memfd_create(kName, MFD_CLOEXEC)) {
  if (file_ < 0 || ftruncate(file_, kBytes) != 0)
    throw std::system_error(errno, std::generic_category(), kName);
  words_ = static_cast<std::atomic<uint32_t>*>(map(file_, nullptr));
}

Sleepers::~Sleepers() {
  munmap(words_, kBytes);
  close(file_);
}

int Sleepers::place(int cpu, int earlier) {
  require(cpu >= 0 && cpu < CPU_SETSIZE, "a CPU number is out of range");
  require(earlier < kCpuWords, "a CPU has too many threads");
  return cpu * kCpuWords + earlier;
}

Sleepers::Id Sleepers::id() const { return Id(getpid()) << 32 | file_; }

void Sleepers::mirror(Id other) {
  const auto path = "/proc/" + std::to_string(other >> 32) + "/fd/" + std::to_string(int(other));
  std::error_code gone;
  if (std::filesystem::read_symlink(path, gone).native().find(kName) == std::string::npos) return;
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return;
  map(file, words_);
  close(file);
}

bool Sleepers::wake(int place) const {
  if (!words_[place].load() || !words_[place].exchange(0)) return false;
  wake_all(words_[place]);
  return true;
}

}  // namespace moeray

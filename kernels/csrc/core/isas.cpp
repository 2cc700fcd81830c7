// Which instruction sets this CPU has. The build lists those it holds in MOERAY_BUILT.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "built_isas.h"
#include "core/cpu.h"

namespace moeray {

#define MOERAY_DECLARE(isa, needs) \
  namespace isa {                  \
  extern const Kernels kernels;    \
  }
MOERAY_BUILT(MOERAY_DECLARE)

namespace {

bool has_portable() { return true; }

#ifdef __x86_64__
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Features(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

[[maybe_unused]] bool has_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         Features(1, 0).ecx & bit_F16C;
}

[[maybe_unused]] bool has_avx_vnni() { return has_avx2() && Features(7, 1).eax & 1 << 4; }

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
}

[[maybe_unused]] bool has_avx512_bf16() { return has_avx512() && Features(7, 1).eax & 1 << 5; }

[[maybe_unused]] bool has_amx() {
  constexpr unsigned bf16_tile_int8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int request_permission = 0x1023, tile_data = 18;
  if (!has_avx512_bf16() || (Features(7, 0).edx & bf16_tile_int8) != bf16_tile_int8) return false;
  static const bool permitted = [] {
    if (syscall(SYS_arch_prctl, request_permission, tile_data) == 0) return true;
    std::perror("Prefill will be slower: Linux (5.16 or later is needed) refuses this CPU's AMX");
    return false;
  }();
  return permitted;
}
#endif

struct Isa {
  const char* name;
  bool (*usable)();
  const Kernels& kernels;
};

#define MOERAY_ROW(isa, needs) {#isa, has_##needs, isa::kernels},
const Isa kIsas[] = {MOERAY_BUILT(MOERAY_ROW)};

}  // namespace

std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : kIsas) {
    if (isa.usable()) names.insert(names.begin(), isa.name);
  }
  return names;
}

const Kernels& kernels_of(const std::string& name) {
  for (const Isa& isa : kIsas) {
    if (name == isa.name && isa.usable()) return isa.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace moeray

#include "runtime/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace firstword {

// clang-format off
namespace scalar { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx512bw { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace {

#if defined(__x86_64__)

constexpr uint64_t kDefaultMode = 0x1f80;
uint64_t get_mode() { return _mm_getcsr(); }
void set_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }

std::vector<const Kernels*> simd_kernels() {
  // __builtin_cpu_supports also asks whether the system saves the registers, but older
  // compilers do not know it for F16C and AVX-VNNI.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  std::vector<const Kernels*> found;
#ifdef FW_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512::kKernels);
    found.push_back(&avx512bw::kKernels);
  }
#endif
#ifdef FW_HAS_AVXVNNI
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1)) found.push_back(&avxvnni::kKernels);
#endif
  found.push_back(&avx2::kKernels);
  return found;
}

#elif defined(__aarch64__)

constexpr uint64_t kDefaultMode = 0;
uint64_t get_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }

std::vector<const Kernels*> simd_kernels() {
#ifdef __APPLE__
  int dot_product = 0;
  size_t size = sizeof dot_product;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &dot_product, &size, nullptr, 0);
#else
  const bool dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  if (!dot_product) return {};
  return {&neon::kKernels};
}

#else
#error "firstword builds for x86-64 and 64-bit Arm."
#endif

}  // namespace

std::vector<const Kernels*> runnable_kernels() {
  auto found = simd_kernels();
  found.push_back(&scalar::kKernels);
  return found;
}

IeeeMode::IeeeMode() : previous_(get_mode()) { set_mode(kDefaultMode); }
IeeeMode::~IeeeMode() { set_mode(previous_); }

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#else
  asm volatile("isb");
#endif
}

}  // namespace firstword

// Stands in for kernels/intrinsics.cuh, and for the parts of CUDA C++ that a host compiler lacks.
// It includes no system header, as NVRTC has none.
#pragma once

#include "runtime.h"

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

#define FW_INLINE inline __attribute__((always_inline))
#define FW_UNROLL
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __noinline__ __attribute__((noinline))
#define CALLER_LINE int line = __builtin_LINE()

// The runtime changes these as it switches fibers, so each thread sees constants.
extern "C" const emulator::Dim threadIdx, blockIdx, blockDim, gridDim;
extern "C" uint8_t* const shared_start;

FW_INLINE void __syncthreads(CALLER_LINE) { block_barrier(emulator::kNoVote, false, line); }
FW_INLINE int __syncthreads_count(int predicate, CALLER_LINE) {
  return block_barrier(emulator::kCount, predicate, line);
}
FW_INLINE int __syncthreads_or(int predicate, CALLER_LINE) {
  return block_barrier(emulator::kAny, predicate, line);
}
FW_INLINE void __syncwarp(unsigned mask = ~0u, CALLER_LINE) { emulator::warp_barrier(mask, line); }

template <class T>
FW_INLINE T shuffle_from_lane(unsigned mask, T value, int source, int line) {
  if constexpr (sizeof(T) == 8) {
    const auto bits = __builtin_bit_cast(uint64_t, value);
    return __builtin_bit_cast(T, emulator::warp_shuffle(mask, bits, source, line));
  } else {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    return __builtin_bit_cast(T, uint32_t(emulator::warp_shuffle(mask, bits, source, line)));
  }
}
template <class T>
FW_INLINE T __shfl_sync(unsigned mask, T value, int source, int width = 32, CALLER_LINE) {
  const int first = threadIdx.x % 32 & -width;
  return shuffle_from_lane(mask, value, first + (source & (width - 1)), line);
}
// A lane may read from an earlier group of `width` lanes, but not from a later one.
template <class T>
FW_INLINE T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, CALLER_LINE) {
  const int lane = threadIdx.x % 32, source = lane ^ (flip & 31);
  return shuffle_from_lane(mask, value, source > (lane | (width - 1)) ? lane : source, line);
}

// Fibers switch only where they wait, so plain code is atomic.
#define ATOMIC(name, T, result)                                      \
  __attribute__((no_sanitize("thread"))) inline T name(T* at, T x) { \
    emulator::check_atomic(at, sizeof(T));                           \
    const T old = *at;                                               \
    *at = result;                                                    \
    return old;                                                      \
  }
#define INTEGER_FUNCTIONS(T)                          \
  FW_INLINE T min(T a, T b) { return a < b ? a : b; } \
  FW_INLINE T max(T a, T b) { return a > b ? a : b; } \
  ATOMIC(atomicAdd, T, old + x)                       \
  ATOMIC(atomicMin, T, min(old, x))                   \
  ATOMIC(atomicMax, T, max(old, x))
INTEGER_FUNCTIONS(int32_t)
INTEGER_FUNCTIONS(uint32_t)
INTEGER_FUNCTIONS(int64_t)
INTEGER_FUNCTIONS(uint64_t)
#undef INTEGER_FUNCTIONS
#undef ATOMIC

FW_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) out |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return out;
}
FW_INLINE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FW_INLINE float sqrtf(float x) { return __builtin_sqrtf(x); }
// A GPU ignores a NaN here, and counts +0 as greater than -0.
FW_INLINE float fmaxf(float a, float b) {
  return a > b || b != b || (a == b && __builtin_signbit(b)) ? a : b;
}

FW_INLINE uint8_t* shared_memory() { return shared_start; }

FW_INLINE void copy_async(void* to, const void* from, bool wanted = true) {
  if (wanted) emulator::start_copy(to, from);
}
FW_INLINE void commit_copies() { emulator::commit_copy_group(); }
template <int kPending>
FW_INLINE void wait_for_copies() {
  emulator::finish_copy_groups(kPending);
}

FW_INLINE void prefetch_to_l2(const void*) {}

FW_INLINE void mma(int32_t (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], int32_t start,
                   CALLER_LINE) {
  emulator::warp_mma(d, a, b, start, line);
}

#ifdef __aarch64__
using HostHalf = __fp16;
#else
using HostHalf = _Float16;
#endif
FW_INLINE float half_to_float(uint16_t bits) { return __builtin_bit_cast(HostHalf, bits); }
FW_INLINE void halves_to_floats(uint32_t bits, float& low, float& high) {
  low = half_to_float(bits), high = half_to_float(bits >> 16);
}
FW_INLINE uint16_t float_to_half(float x) { return __builtin_bit_cast(uint16_t, HostHalf(x)); }

FW_INLINE void let_next_kernel_start() {}
FW_INLINE void wait_for_previous_kernel() { emulator::wait_for_grid(); }

FW_INLINE uint64_t nanoseconds() { return emulator::clock_nanoseconds(); }

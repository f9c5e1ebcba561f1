// Every instruction that the kernels need beyond plain CUDA C++. The tests' emulator replaces this
// one file, so it holds no logic.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

#define FW_INLINE __forceinline__
#define FW_UNROLL _Pragma("unroll")
#define __builtin_huge_valf() __builtin_bit_cast(float, 0x7f800000)  // NVRTC lacks it.

// The block's shared memory, which has SHARED_BYTES bytes.
FW_INLINE uint8_t* shared_memory() {
  extern __shared__ __align__(128) uint8_t memory[];
  return memory;
}

// Starts copying 16 aligned bytes from global to shared memory. A thread's copies form groups, each
// closed by commit_copies. wait_for_copies returns once all but its latest kPending groups are
// done, and other threads may read their bytes after the next barrier.
// `wanted` is tested here, since the compiler would repeat the addresses' arithmetic in a branch.
FW_INLINE void copy_async(void* to, const void* from, bool wanted = true) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
          address),
      "l"(from), "r"(int{wanted}));
}
FW_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
FW_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FW_INLINE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A whole warp computes d = start + a b on signed bytes, where a is 16 by 32 and b is 32 by 8.
// With g = lane / 4 and t = lane % 4, a lane holds:
//   a[0], a[1]  columns 4t to 4t + 3 of rows g and g + 8;  a[2], a[3]  those columns plus 16
//   b[0], b[1]  rows 4t to 4t + 3 of column g, and those rows plus 16
//   d[0], d[1]  columns 2t and 2t + 1 of row g;            d[2], d[3]  the same of row g + 8
FW_INLINE void mma(int32_t (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], int32_t start) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(start));
}

FW_INLINE float half_to_float(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// Converts both halves of a word. The low one comes first.
FW_INLINE void halves_to_floats(uint32_t bits, float& low, float& high) {
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(low), "=f"(high)
      : "r"(bits));
}

// Rounds to the nearest f16, ties to even.
FW_INLINE uint16_t float_to_half(float x) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// From compute capability 9.0 on, a kernel may start once every block of the one before it has
// allowed that or ended. Until it waits, it may read only what no kernel writes, and write nothing.
// Some block of each kernel must wait, so that kernels still end in their order.
FW_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
FW_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FW_INLINE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

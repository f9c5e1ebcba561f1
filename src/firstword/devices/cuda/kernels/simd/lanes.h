// Lets the kernels use the CPU's math.h. Here a vector's lane is a thread, so its types are plain
// numbers, and a half-warp stands for the sixteen lanes wherever the order of a sum matters.
#pragma once

#include "../arguments.cuh"

#define FW_ISA cuda

namespace firstword::cuda {

using F32 = float;
using I32 = int32_t;
using U32 = uint32_t;

template <class To, class From>
FW_INLINE To as(From x) {
  return __builtin_bit_cast(To, x);
}
FW_INLINE float splat(float x) { return x; }
FW_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
FW_INLINE float where_greater(float a, float b, float yes, float no) { return a > b ? yes : no; }

// As on the CPU, a NaN on either side gives b.
template <class T>
FW_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
FW_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

// Gives each of kCount neighbouring threads the combination of their numbers, in the CPU's order:
// lane i with lane i + 8, then i + 4, i + 2 and i + 1. All of those threads must call it.
template <int kCount, class T, class Combine>
FW_INLINE T fold(T x, Combine combine) {
  const uint32_t members = ~0u >> (32 - kCount) << (threadIdx.x % 32 / kCount * kCount);
  FW_UNROLL for (int distance = kCount / 2; distance > 0; distance /= 2) {
    x = combine(x, __shfl_xor_sync(members, x, distance));
  }
  return x;
}
template <int kCount = kLanes, class T>
FW_INLINE T sum_of(T x) {
  return fold<kCount>(x, [](T a, T b) { return a + b; });
}
template <int kCount = kLanes, class T>
FW_INLINE T max_of(T x) {
  return fold<kCount>(x, [](T a, T b) { return max(a, b); });
}
template <int kCount>
FW_INLINE uint32_t union_of(uint32_t bits) {
  return fold<kCount>(bits, [](uint32_t a, uint32_t b) { return a | b; });
}

}  // namespace firstword::cuda

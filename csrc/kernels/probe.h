// Loops that do nothing but read or multiply. They measure the machine's peak memory bandwidth and
// arithmetic rate, which the real kernels are compared with.
#pragma once

#include "kernels/matmul.h"

namespace firstword::FW_ISA {

inline float stream(const uint8_t* data, size_t bytes, ReadPattern pattern) {
  const size_t length = bytes / pattern.streams / 64 * 64;
  const size_t distance = pattern.prefetch_bytes / pattern.streams;
  I32 total{};
  with_constant<4>(pattern.streams, [&]<int kStreams>() FW_LAMBDA {
    for (size_t at = 0; at < length; at += 64) {
      FW_UNROLL for (int s = 0; s < kStreams; ++s) {
        prefetch(data, s * length + at + distance);
        total = total ^ load_bits<I32>(data + s * length + at);
      }
    }
  });
  return static_cast<float>(max_of(total));
}

// Makes the compiler assume that memory has changed, so that it can neither merge the chains below
// nor skip iterations.
FW_INLINE void forget(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Repeats `step` on several independent accumulators, which hides its latency, until `count`
// multiply-adds are done. One call of `step` does `products` of them.
template <class Vector, class Operation>
FW_INLINE float run_chains(int64_t count, int products, Operation step) {
  constexpr int kChains = lesser(12, kFloatAccumulators);
  alignas(64) float zeros[kChains * kLanes] = {};
  forget(zeros);
  Vector sums[kChains];
  FW_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = as<Vector>(splat(zeros[i]));
  for (; count > 0; count -= kChains * products) {
    FW_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = step(sums[i], zeros, i);
    forget(zeros);
  }
  FW_UNROLL for (int i = 0; i < kChains; ++i) store(zeros + i * kLanes, as<F32>(sums[i]));
  forget(zeros);
  return zeros[0];
}

template <int kBits>
FW_INLINE float run_dots(int64_t count) {
#ifdef FW_WORD_PRODUCTS
  if constexpr (kBits == 8) {
    return run_chains<I32>(count, 4 * kLanes, [](I32 sum, const float* x, int lane) FW_LAMBDA {
      const auto* words = reinterpret_cast<const RegWords*>(x);
      FW_EACH_REG sum.reg[i] = reg_add_products(sum.reg[i], reg_cross(words[i], words[2], lane));
      return sum;
    });
  }
#endif
  return run_chains<I32>(count, 4 * kLanes, [](const I32& sum, const float* x, int i) FW_LAMBDA {
    return Dot<kBits>::add(sum, Dot<kBits>::prepare(load_bits<U32>(x)),
                           reinterpret_cast<const int8_t*>(x + i));
  });
}

// Does `count` multiply-adds with the instructions of the 4-bit or 8-bit kernels, or for any other
// `bits` with those of the float kernels.
inline float multiply_add(int bits, int64_t count) {
  if (bits == 4) return run_dots<4>(count);
  if (bits == 8) return run_dots<8>(count);
  return run_chains<F32>(count, kLanes, [](const F32& sum, const float* x, int) FW_LAMBDA {
    return fma(load(x), load(x), sum);
  });
}

}  // namespace firstword::FW_ISA

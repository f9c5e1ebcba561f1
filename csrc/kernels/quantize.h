// Activations to int8, in groups of 32.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

// Compared as integers, so that a NaN wins and spoils the scale instead of vanishing.
FW_INLINE float largest_magnitude(const F32& a, const F32& b) {
  return __builtin_bit_cast(float, max_of(max(as<I32>(abs(a)), as<I32>(abs(b)))));
}

// Fills in the sums of a group's codes. All instruction sets have vectors of this size.
FW_INLINE void fill_sums(Group& group) {
  using Words = int16_t __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  Words products{};  // Two products of codes fit a word.
  int32_t fronts[2], backs[2];
  FW_UNROLL for (int half = 0; half < 2; ++half) {
    Words both;
    std::memcpy(&both, group.codes + half * kLanes, sizeof both);
    const Words even = ((both & 255) ^ 128) - 128, odd = both >> 8;
    products += even * odd;
    // Raised above zero, the front and the back pairs can share one reduction.
    const int32_t pairs = fold_register<int32_t, 4>((Ints)(even + odd + 256), kAdd);
    fronts[half] = (pairs & 0xffff) - 4 * 256, backs[half] = (pairs >> 16) - 4 * 256;
  }
  const auto set_word_biases = [&](int part, int32_t front, int32_t back) FW_LAMBDA {
    group.word_biases[part][0] = static_cast<int16_t>(-front);
    group.word_biases[part][1] = static_cast<int16_t>(-back);
    return front + back;
  };
  const int32_t first_sum = set_word_biases(0, fronts[0], backs[0]);
  set_word_biases(1, fronts[1], backs[1]);
  const int32_t sum = set_word_biases(2, fronts[0] + fronts[1], backs[0] + backs[1]);
  group.sum = group.scale * static_cast<float>(sum);
  group.bias = -128 * sum;
  group.first_bias = -128 * first_sum;
  const Ints twos = (Ints)products, lows = ((twos & 0xffff) ^ 0x8000) - 0x8000;
  group.neighbour_products = fold_register<int32_t, 4>(lows + (twos >> 16), kAdd);
}

// Each step is a pass of its own over the row. In one loop, a group's steps would wait for each
// other longer than the CPU can look ahead.
inline void quantize(const Quantize& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  Group* out = row_of(op.out, row);
  const int whole = op.x.width / kGroup, left = op.x.width % kGroup;
  const auto for_groups = [&](auto body) FW_LAMBDA {
    const float* own = x;
    for (int i = 0; i < whole; ++i, own += kGroup) body(load(own), load(own + kLanes), out[i]);
    if (left) body(load(own, left), load(own + lesser(left, kLanes), left - kLanes), out[whole]);
  };
  for_groups([](const F32& low, const F32& high, Group& group)
                 FW_LAMBDA { group.scale = largest_magnitude(low, high); });
  for_groups([](const F32& low, const F32& high, Group& group) FW_LAMBDA {
    const float largest = group.scale;
    group.scale = largest * (1.0f / 127);
    if (largest > 1e-30f && largest < kInfinity) {
      const float inverse = 127 / largest;
      store_i8(group.codes, round_to_int(low * inverse));
      store_i8(group.codes + kLanes, round_to_int(high * inverse));
    } else {
      std::memset(group.codes, 0, kGroup);
    }
  });
  for (int i = 0; i < whole + (left > 0); ++i) fill_sums(out[i]);
}

}  // namespace firstword::FW_ISA

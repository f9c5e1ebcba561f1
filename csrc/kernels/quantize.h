// Activations to int8, in groups of 32.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

// Compared as integers, so that a NaN wins and spoils the scale instead of vanishing.
FW_INLINE float largest_magnitude(const F32& a, const F32& b) {
  return __builtin_bit_cast(float, max_of(max(as<I32>(abs(a)), as<I32>(abs(b)))));
}

FW_INLINE void fill_sums(const I32& low_codes, const I32& high_codes, Group& out) {
  // A half's two sums fit sixteen bits each, so one reduction gives both.
  constexpr int32_t k = 65536;
  static constexpr int32_t kPlaces[kLanes] = {1, 1, k, k, 1, 1, k, k, 1, 1, k, k, 1, 1, k, k};
  const I32 places = load_bits<I32>(kPlaces);
  const int32_t low = sum_of(low_codes * places), high = sum_of(high_codes * places);
  const int32_t packed[] = {low, high, low + high};
  int32_t sums[3];
  FW_UNROLL for (int part = 0; part < 3; ++part) {
    const int32_t front = static_cast<int16_t>(packed[part]), back = (packed[part] - front) >> 16;
    out.word_biases[part][0] = static_cast<int16_t>(-front);
    out.word_biases[part][1] = static_cast<int16_t>(-back);
    sums[part] = front + back;
  }
  out.sum = out.scale * static_cast<float>(sums[2]);
  out.bias = -128 * sums[2];
  out.first_bias = -128 * sums[0];
}

inline void quantize(const Quantize& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  Group* out = row_of(op.out, row);
  for (int left = op.x.width; left > 0; left -= kGroup, x += kGroup, ++out) {
    const F32 low = load(x, left), high = load(x + lesser(left, kLanes), left - kLanes);
    const float largest = largest_magnitude(low, high);
    out->scale = largest * (1.0f / 127);
    I32 low_codes{}, high_codes{};
    if (largest > 1e-30f && largest < kInfinity) {
      const float inverse = 127 / largest;
      low_codes = round_to_int(low * inverse);
      high_codes = round_to_int(high * inverse);
    }
    store_i8(out->codes, low_codes);
    store_i8(out->codes + kLanes, high_codes);
    fill_sums(low_codes, high_codes, *out);
  }
  // A pass of its own reads the codes only when their stores have long finished.
  for (Group* group = row_of(op.out, row); group < out; ++group) {
    int32_t products = 0;
    for (int i = 0; i < kGroup; i += 2) products += group->codes[i] * group->codes[i + 1];
    group->neighbour_products = products;
  }
}

}  // namespace firstword::FW_ISA

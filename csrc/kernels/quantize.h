// Activations to int8, in groups of 32.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

// Compared as integers, so that a NaN wins and spoils the scale instead of vanishing.
FW_INLINE float largest_magnitude(const F32& a, const F32& b) {
  return __builtin_bit_cast(float, max_of(max(as<I32>(abs(a)), as<I32>(abs(b)))));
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
    // Both sums in one reduction: they fit sixteen bits each.
    const int32_t both = sum_of(low_codes * 65536 + (low_codes + high_codes));
    const int32_t sum = static_cast<int16_t>(both);
    out->sum = out->scale * static_cast<float>(sum);
    out->bias = -128 * sum;
    out->first_bias = -128 * ((both - sum) / 65536);
  }
}

}  // namespace firstword::FW_ISA

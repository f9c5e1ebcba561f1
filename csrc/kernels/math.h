// Elementary functions built from IEEE operations alone, because libm's results differ between
// machines.
#pragma once

#include "simd/lanes.h"

namespace firstword::FW_ISA {

constexpr float kInfinity = __builtin_huge_valf();

// Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits.
constexpr float kRounder = 12582912.0f;
constexpr uint32_t kRounderBits = 0x4b400000u;

FW_INLINE I32 round_to_int(const F32& x) { return as<I32>(as<U32>(x + kRounder) - kRounderBits); }
FW_INLINE F32 abs(const F32& x) { return as<F32>(as<U32>(x) & 0x7fffffffu); }

// A NaN passes through unchanged.
FW_INLINE F32 clamp(const F32& x, float low, float high) {
  return where_greater(x, splat(high), splat(high), max(splat(low), x));
}

// Computes e^x to about one ulp. It is 0 below -64 and stops growing at 64, which keeps the
// products of softmax and sigmoid clear of subnormal numbers, on which some CPUs are very slow.
FW_INLINE F32 exp(const F32& power) {
  const F32 x = where_greater(power, splat(64.0f), splat(64.0f), power);
  // Split x into n * ln(2) + r, so that e^x = 2^n * e^r. ln(2) comes in two parts for precision.
  const F32 rounded = fma(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  const F32 r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  F32 series = fma(splat(1.0f / 5040), r, splat(1.0f / 720));
  series = fma(series, r, splat(1.0f / 120));
  series = fma(series, r, splat(1.0f / 24));
  series = fma(series, r, splat(1.0f / 6));
  series = fma(series, r, splat(0.5f));
  series = fma(series, r, splat(1.0f));
  series = fma(series, r, splat(1.0f));
  const F32 two_to_n = as<F32>((as<U32>(rounded) + 127u) << 23);
  return where_greater(splat(-64.0f), x, splat(0.0f), series * two_to_n);
}

// Computes 2^x for x <= 0, to within 2e-7, in half the operations of exp. It is 0 below -92.
FW_INLINE F32 exp2_of_negative(const F32& x) {
  const F32 biased = x + (kRounder + 127), r = x - (biased - (kRounder + 127));
  F32 fit = fma(splat(0.00132647272f), r, splat(0.00967151281f));
  fit = fma(fit, r, splat(0.0555073374f));
  fit = fma(fit, r, splat(0.240222421f));
  fit = fma(fit, r, splat(0.693146978f));
  fit = fma(fit, r, splat(1.0f));
  return where_greater(splat(-92.0f), x, splat(0.0f), fit * as<F32>(as<U32>(biased) << 23));
}

// Computes x * sigmoid(gate), which is SiLU when both are the same.
FW_INLINE F32 times_sigmoid(const F32& x, const F32& gate) {
  return x / (exp(gate * -1.0f) + 1.0f);
}

// Computes limit * tanh(x / limit).
FW_INLINE F32 soft_capped(const F32& x, float limit) {
  const F32 power = exp(x * (2 / limit));
  return (power - 1.0f) / (power + 1.0f) * limit;
}

// Computes gpt-oss's gated activation.
FW_INLINE F32 clamped_gated(const F32& gate, const F32& up, float alpha, float limit) {
  const F32 bounded = where_greater(gate, splat(limit), splat(limit), gate);
  return (clamp(up, -limit, limit) + 1.0f) * times_sigmoid(bounded, bounded * alpha);
}

// Computes the standard normal CDF, by Abramowitz and Stegun 7.1.26 (error below 1e-7).
FW_INLINE F32 normal_cdf(const F32& x) {
  const F32 z = abs(x) * 0.70710678f, t = splat(1.0f) / fma(z, splat(0.3275911f), splat(1.0f));
  F32 series = fma(splat(1.061405429f), t, splat(-1.453152027f));
  series = fma(series, t, splat(1.421413741f));
  series = fma(series, t, splat(-0.284496736f));
  series = fma(series, t, splat(0.254829592f));
  const F32 tail = series * t * exp(z * z * -1.0f) * 0.5f;
  return where_greater(x, splat(0.0f), splat(1.0f) - tail, tail);
}

// Computes the natural logarithm. x must be positive and finite, and not subnormal.
inline double log(double x) {
  const uint64_t bits = __builtin_bit_cast(uint64_t, x);
  int exponent = static_cast<int>(bits >> 52) - 1023;
  double mantissa = __builtin_bit_cast(double, (bits & 0xfffffffffffffull) | 0x3ffull << 52);
  if (mantissa > 1.4142135623730951) mantissa *= 0.5, ++exponent;
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  FW_UNROLL for (int k = 19; k > 0; k -= 2) series = series * (s * s) + 1.0 / k;
  return 2 * s * series + exponent * 0.6931471805599453;
}

struct Turn {
  double cos, sin;
};

// Computes an angle's cosine and sine, to within 1e-9 for RoPE's angles at ten million positions.
// It removes whole quarter turns, and uses Taylor series for the rest.
inline Turn turn(double angle) {
  const double rounded = angle * 0.6366197723675814 + 0x1.8p52, quarters = rounded - 0x1.8p52;
  const double r = angle - quarters * 1.5707963267341256 - quarters * 6.077100506506192e-11;
  double cos = 1, sin = 1;
  FW_UNROLL for (int k = 12; k > 0; k -= 2) {
    cos = 1 - cos * (r * r * (1.0 / (k * (k - 1))));
    sin = 1 - sin * (r * r * (1.0 / (k * (k + 1))));
  }
  sin *= r;
  switch (__builtin_bit_cast(uint64_t, rounded) & 3) {
    case 0: return {cos, sin};
    case 1: return {-sin, cos};
    case 2: return {-cos, -sin};
    default: return {sin, -cos};
  }
}

}  // namespace firstword::FW_ISA

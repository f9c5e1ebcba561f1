// The portable register operations, in which a register is one number. Every other instruction set
// must give bit-identical results. lanes.h describes the interface.
#pragma once

#include <cstdint>
#include <cstring>

namespace firstword::FW_ISA {

using RegF = float;
using RegI = int32_t;
using RegU = uint32_t;
constexpr int kRegLanes = 1;

constexpr int kFloatAccumulators = 2;
constexpr int kFloatRows = 2;
constexpr int kDotAccumulators = 2;
constexpr int kDotRows = 2;

FW_INLINE RegF reg_splat(float x) { return x; }
FW_INLINE RegF reg_fma(RegF a, RegF b, RegF c) { return __builtin_fmaf(a, b, c); }
FW_INLINE RegF reg_max(RegF a, RegF b) { return a > b ? a : b; }
FW_INLINE RegF reg_to_float(RegI x) { return static_cast<float>(x); }
FW_INLINE uint32_t reg_greater(RegF a, RegF b) { return a > b; }
FW_INLINE RegI reg_load_i8(const int8_t* from) { return *from; }
FW_INLINE RegI reg_load_u8(const uint8_t* from) { return *from; }
FW_INLINE RegU reg_load_u16(const uint16_t* from) { return *from; }
FW_INLINE void reg_store_i8(int8_t* to, RegI x) { *to = static_cast<int8_t>(x); }

// The exponent biases of f32 and f16 differ by 112. The two special cases are infinity or NaN, and
// subnormal numbers.
FW_INLINE RegF reg_load_f16(const uint16_t* from) {
  const uint32_t sign = (*from & 0x8000u) << 16, rest = *from & 0x7fffu;
  uint32_t bits = (rest << 13) + (112u << 23);
  if (rest >= 0x7c00u) bits |= 0x7f800000u;
  if (rest < 0x0400u) bits = __builtin_bit_cast(uint32_t, static_cast<float>(rest) * 0x1p-24f);
  return __builtin_bit_cast(float, bits | sign);
}

// Rounds to the nearest f16, ties to even. The branches are NaN, overflow, subnormal and normal.
FW_INLINE void reg_store_f16(uint16_t* to, RegF x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), rest = bits & 0x7fffffffu;
  uint32_t half;
  if (rest > 0x7f800000u) {
    half = 0x7e00u;
  } else if (rest >= 0x47800000u) {
    half = 0x7c00u;
  } else if (rest < 0x38800000u) {
    // Floats near 0.5 are spaced as f16 subnormals are, so the addition does the rounding.
    half = __builtin_bit_cast(uint32_t, __builtin_bit_cast(float, rest) + 0.5f) - 0x3f000000u;
  } else {
    half = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13;
  }
  *to = static_cast<uint16_t>(half | (bits >> 16 & 0x8000u));
}

FW_INLINE RegF reg_lookup8(const float* table, RegU index) { return table[index & 7]; }
FW_INLINE RegF reg_lookup16(const float* table, RegU index) { return table[index & 15]; }
FW_INLINE RegU reg_lookup_bytes(const uint8_t* table, RegU bytes) {
  RegU out = 0;
  for (int i = 0; i < 4; ++i) out |= RegU{table[bytes >> 8 * i & 15]} << 8 * i;
  return out;
}

template <int kBits>
struct RegDot {
  static constexpr bool kSumsInWords = false;
  using Weights = RegU;
  FW_INLINE static Weights prepare(RegU codes) { return codes; }
  FW_INLINE static RegI start(RegI bias) { return bias; }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    for (int i = 0; i < 4; ++i) sum += static_cast<int32_t>(weights >> 8 * i & 0xffu) * x[i];
    return sum;
  }
  FW_INLINE static RegI finish(RegI sum) { return sum; }
};

}  // namespace firstword::FW_ISA

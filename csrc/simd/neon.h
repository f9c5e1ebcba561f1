// The register operations for Arm NEON with the dot product extension. lanes.h describes the
// interface.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

namespace firstword::FW_ISA {

using RegF = float __attribute__((vector_size(16)));
using RegI = int32_t __attribute__((vector_size(16)));
using RegU = uint32_t __attribute__((vector_size(16)));
constexpr int kRegLanes = 4;

// NEON has thirty-two registers, and a sixteen-lane accumulator takes four of them.
constexpr int kFloatAccumulators = 6;
constexpr int kFloatRows = 6;
constexpr int kDotAccumulators = 4;
constexpr int kDotRows = 4;

FW_INLINE RegF reg_splat(float x) { return (RegF)vdupq_n_f32(x); }
FW_INLINE RegF reg_fma(RegF a, RegF b, RegF c) {
  return (RegF)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
// This avoids vmaxq_f32, which treats NaN and signed zeros differently from the scalar path.
FW_INLINE RegF reg_max(RegF a, RegF b) { return a > b ? a : b; }
FW_INLINE RegF reg_to_float(RegI x) { return __builtin_convertvector(x, RegF); }
FW_INLINE uint32_t reg_greater(RegF a, RegF b) {
  return vaddvq_u32((uint32x4_t)((a > b) & RegI{1, 2, 4, 8}));
}
FW_INLINE RegI reg_load_i8(const int8_t* from) {
  uint32_t four;
  std::memcpy(&four, from, sizeof four);
  return (RegI)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}
FW_INLINE RegI reg_load_u8(const uint8_t* from) { return reg_load_i8((const int8_t*)from) & 255; }
FW_INLINE RegU reg_load_u16(const uint16_t* from) { return (RegU)vmovl_u16(vld1_u16(from)); }
FW_INLINE void reg_store_i8(int8_t* to, RegI x) {
  const int16x4_t words = vqmovn_s32((int32x4_t)x);
  const int8x8_t bytes = vqmovn_s16(vcombine_s16(words, words));
  std::memcpy(to, &bytes, 4);
}
FW_INLINE RegF reg_load_f16(const uint16_t* from) {
  return (RegF)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
FW_INLINE void reg_store_f16(uint16_t* to, RegF x) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x)));
}

FW_INLINE RegF reg_lookup16(const float* table, RegU index) {
  const RegU bytes = (index & 15u) * 0x04040404u + 0x03020100u;
  return (RegF)vqtbl4q_u8(vld1q_u8_x4((const uint8_t*)table), (uint8x16_t)bytes);
}
FW_INLINE RegF reg_lookup8(const float* table, RegU index) { return reg_lookup16(table, index); }
FW_INLINE RegU reg_lookup_bytes(const uint8_t* table, RegU bytes) {
  return (RegU)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

// sdot takes both operands as signed bytes. Codes of fewer than 8 bits fit as they are, and 8-bit
// codes have their zero point removed first.
template <int kBits>
struct RegDot {
  static constexpr bool kSumsInWords = false;
  using Weights = RegU;
  FW_INLINE static Weights prepare(RegU codes) { return kBits == 8 ? codes ^ 0x80808080u : codes; }
  FW_INLINE static RegI start(RegI bias) { return kBits == 8 ? RegI{} : bias; }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    int32_t four;
    std::memcpy(&four, x, sizeof four);
    return (RegI)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(four));
  }
  FW_INLINE static RegI finish(RegI sum) { return sum; }
};

}  // namespace firstword::FW_ISA

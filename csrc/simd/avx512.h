// The register operations for AVX-512 (F, BW, DQ and VL). With FW_VNNI, integer dot products use
// AVX-512 VNNI. lanes.h describes the interface.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>

namespace firstword::FW_ISA {

using RegF = float __attribute__((vector_size(64)));
using RegI = int32_t __attribute__((vector_size(64)));
using RegU = uint32_t __attribute__((vector_size(64)));
constexpr int kRegLanes = 16;

// AVX-512 has thirty-two registers. A quantized product needs both an integer and a float
// accumulator, so half as many of those fit.
constexpr int kFloatAccumulators = 24;
constexpr int kFloatRows = 6;
constexpr int kDotAccumulators = 12;
constexpr int kDotRows = 6;

FW_INLINE RegF reg_splat(float x) { return _mm512_set1_ps(x); }
FW_INLINE RegF reg_fma(RegF a, RegF b, RegF c) { return _mm512_fmadd_ps(a, b, c); }
FW_INLINE RegF reg_max(RegF a, RegF b) { return _mm512_max_ps(a, b); }
FW_INLINE RegF reg_to_float(RegI x) { return __builtin_convertvector(x, RegF); }
FW_INLINE uint32_t reg_greater(RegF a, RegF b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
FW_INLINE RegI reg_load_i8(const int8_t* from) {
  return (RegI)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)from));
}
FW_INLINE RegI reg_load_u8(const uint8_t* from) {
  return (RegI)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from));
}
FW_INLINE RegU reg_load_u16(const uint16_t* from) {
  return (RegU)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
}
FW_INLINE void reg_store_i8(int8_t* to, RegI x) {
  _mm_storeu_si128((__m128i*)to, _mm512_cvtsepi32_epi8((__m512i)x));
}
FW_INLINE RegF reg_load_f16(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
}
FW_INLINE void reg_store_f16(uint16_t* to, RegF x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FW_INLINE RegF reg_lookup16(const float* table, RegU index) {
  return _mm512_permutexvar_ps((__m512i)index, _mm512_loadu_ps(table));
}
FW_INLINE RegF reg_lookup8(const float* table, RegU index) { return reg_lookup16(table, index); }
FW_INLINE RegU reg_lookup_bytes(const uint8_t* table, RegU bytes) {
  const __m512i four_times = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return (RegU)_mm512_shuffle_epi8(four_times, (__m512i)bytes);
}

FW_INLINE __m512i splat_four(const int8_t* x) {
  int32_t four;
  std::memcpy(&four, x, sizeof four);
  return _mm512_set1_epi32(four);
}

#ifdef FW_VNNI

template <int kBits>
struct RegDot {
  static constexpr bool kSumsInWords = false;
  using Weights = RegU;
  FW_INLINE static Weights prepare(RegU codes) { return codes; }
  FW_INLINE static RegI start(RegI bias) { return bias; }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    return (RegI)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, splat_four(x));
  }
  FW_INLINE static RegI finish(RegI sum) { return sum; }
};

#else

// Without VNNI, dot products work as in avx2.h, which explains `pinned` and both forms of RegDot.
FW_INLINE RegI pinned(RegI sum) {
#ifdef __AVX512F__  // An emulated build has no 512-bit register to name.
  asm("" : "+v"(sum));
#endif
  return sum;
}

FW_INLINE RegI add_pairs(__m512i words) {
  return (RegI)_mm512_madd_epi16(words, _mm512_set1_epi16(1));
}

template <int kBits>
struct RegDot {
  static constexpr bool kSumsInWords = true;
  using Weights = RegU;
  FW_INLINE static Weights prepare(RegU codes) { return codes; }
  FW_INLINE static RegI start(RegI bias) {
    return (RegI)_mm512_slli_epi16((__m512i)bias, kBits - 1);
  }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    const __m512i words = _mm512_maddubs_epi16((__m512i)weights, splat_four(x));
    return pinned((RegI)_mm512_add_epi16((__m512i)sum, words));
  }
  FW_INLINE static RegI finish(RegI sum) { return add_pairs((__m512i)sum); }
};

template <>
struct RegDot<8> {
  static constexpr bool kSumsInWords = false;
  struct Weights {
    __m512i magnitudes;
    uint64_t negative;
  };
  FW_INLINE static Weights prepare(RegU codes) {
    const __m512i centred = (__m512i)(codes ^ 0x80808080u);
    return {_mm512_abs_epi8(centred), _mm512_movepi8_mask(centred)};
  }
  FW_INLINE static RegI start(RegI) { return RegI{}; }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    const __m512i four = splat_four(x);
    const __m512i flipped = _mm512_mask_sub_epi8(four, weights.negative, __m512i{}, four);
    return pinned(sum + add_pairs(_mm512_maddubs_epi16(weights.magnitudes, flipped)));
  }
  FW_INLINE static RegI finish(RegI sum) { return sum; }
};

#endif

}  // namespace firstword::FW_ISA

// The register operations for AVX2 with FMA and F16C. With FW_VNNI, integer dot products use
// AVX-VNNI. lanes.h describes the interface.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace firstword::FW_ISA {

using RegF = float __attribute__((vector_size(32)));
using RegI = int32_t __attribute__((vector_size(32)));
using RegU = uint32_t __attribute__((vector_size(32)));
constexpr int kRegLanes = 8;

// AVX2 has sixteen registers, and a sixteen-lane accumulator takes two of them.
constexpr int kFloatAccumulators = 6;
constexpr int kFloatRows = 6;
constexpr int kDotAccumulators = 5;
constexpr int kDotRows = 5;

FW_INLINE RegF reg_splat(float x) { return _mm256_set1_ps(x); }
FW_INLINE RegF reg_fma(RegF a, RegF b, RegF c) { return _mm256_fmadd_ps(a, b, c); }
FW_INLINE RegF reg_max(RegF a, RegF b) { return _mm256_max_ps(a, b); }
FW_INLINE RegF reg_to_float(RegI x) { return __builtin_convertvector(x, RegF); }
FW_INLINE uint32_t reg_greater(RegF a, RegF b) {
  return static_cast<uint32_t>(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)));
}
FW_INLINE RegI reg_load_i8(const int8_t* from) {
  return (RegI)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
FW_INLINE RegI reg_load_u8(const uint8_t* from) {
  return (RegI)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
}
FW_INLINE RegU reg_load_u16(const uint16_t* from) {
  return (RegU)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
}
FW_INLINE void reg_store_i8(int8_t* to, RegI x) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(words, words));
}
FW_INLINE RegF reg_load_f16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}
FW_INLINE void reg_store_f16(uint16_t* to, RegF x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FW_INLINE RegF reg_lookup8(const float* table, RegU index) {
  return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
}
// A permute reaches only eight entries. The other eight are their negatives, so bit 3 of the index
// becomes the sign.
FW_INLINE RegF reg_lookup16(const float* table, RegU index) {
  return (RegF)((RegU)reg_lookup8(table, index) ^ (index << 28 & 0x80000000u));
}
FW_INLINE RegU reg_lookup_bytes(const uint8_t* table, RegU bytes) {
  const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (RegU)_mm256_shuffle_epi8(twice, (__m256i)bytes);
}

FW_INLINE __m256i splat_four(const int8_t* x) {
  int32_t four;
  std::memcpy(&four, x, sizeof four);
  return _mm256_set1_epi32(four);
}

#ifdef FW_VNNI

template <int kBits>
struct RegDot {
  static constexpr bool kSumsInWords = false;
  using Weights = RegU;
  FW_INLINE static Weights prepare(RegU codes) { return codes; }
  FW_INLINE static RegI start(RegI bias) { return bias; }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    return (RegI)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, splat_four(x));
  }
  FW_INLINE static RegI finish(RegI sum) { return sum; }
};

#else

// Integer addition is associative, so a compiler may compute all of a group's products first and
// add them later, which spills every register. The empty asm forces the sum to be computed here.
FW_INLINE RegI pinned(RegI sum) {
  asm("" : "+x"(sum));
  return sum;
}

FW_INLINE RegI add_pairs(__m256i words) {
  return (RegI)_mm256_madd_epi16(words, _mm256_set1_epi16(1));
}

// Products are summed in int16 words. A word may wrap around on the way, since only its final value
// has to fit, and that includes the zero point's term. group_product.h keeps runs short enough.
template <int kBits>
struct RegDot {
  static constexpr bool kSumsInWords = true;
  using Weights = RegU;
  FW_INLINE static Weights prepare(RegU codes) { return codes; }
  FW_INLINE static RegI start(RegI bias) {
    return (RegI)_mm256_slli_epi16((__m256i)bias, kBits - 1);
  }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    const __m256i words = _mm256_maddubs_epi16((__m256i)weights, splat_four(x));
    return pinned((RegI)_mm256_add_epi16((__m256i)sum, words));
  }
  FW_INLINE static RegI finish(RegI sum) { return add_pairs((__m256i)sum); }
};

// Unsigned 8-bit codes would saturate the int16 sums of vpmaddubsw. So the zero point is removed
// first, and the weight's sign moves onto the activation: 2 x 128 x 127 fits in int16.
template <>
struct RegDot<8> {
  static constexpr bool kSumsInWords = false;
  struct Weights {
    __m256i magnitudes, signs;
  };
  FW_INLINE static Weights prepare(RegU codes) {
    const __m256i centred = (__m256i)(codes ^ 0x80808080u);
    return {_mm256_abs_epi8(centred), centred};
  }
  FW_INLINE static RegI start(RegI) { return RegI{}; }
  FW_INLINE static RegI add(RegI sum, Weights weights, const int8_t* x) {
    const __m256i flipped = _mm256_sign_epi8(splat_four(x), weights.signs);
    return pinned(sum + add_pairs(_mm256_maddubs_epi16(weights.magnitudes, flipped)));
  }
  FW_INLINE static RegI finish(RegI sum) { return sum; }
};

// The rest serves kernels/winograd.h.
#define FW_WORD_PRODUCTS

// A register's signed bytes as int16 words: those in even places, and those in odd places.
struct RegWords {
  __m256i even, odd;
};

// It writes in place, because GCC would copy a returned pair in pieces of 16 bytes.
FW_INLINE void reg_widen(RegU bytes, RegWords& words) {
  words.even = _mm256_srai_epi16(_mm256_slli_epi16((__m256i)bytes, 8), 8);
  words.odd = _mm256_srai_epi16((__m256i)bytes, 8);
}

// Adds one lane of x to every lane of the weights, its odd words to the even ones and the reverse.
FW_INLINE RegWords reg_cross(const RegWords& weights, const RegWords& x, int lane) {
  const auto spread = [&](const __m256i& words) FW_LAMBDA {
    return splat_four(reinterpret_cast<const int8_t*>(&words) + 4 * lane);
  };
  return {_mm256_add_epi16(weights.even, spread(x.odd)),
          _mm256_add_epi16(weights.odd, spread(x.even))};
}

// Adds the product of each even word and its odd neighbour to their lane.
FW_INLINE RegI reg_add_products(RegI sum, const RegWords& words) {
  return pinned(sum + (RegI)_mm256_madd_epi16(words.even, words.odd));
}

#endif

}  // namespace firstword::FW_ISA

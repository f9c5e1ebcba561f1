// The AVX-512 and AVX-VNNI headers on SIMDe, for machines without those instructions.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstring>

// What SIMDe lacks, from two halves.
inline simde__m512 emulated_cvtph_ps(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return __builtin_bit_cast(simde__m512, parts);
}

inline __m256i emulated_cvtps_ph(simde__m512 floats) {
  __m256 parts[2];
  std::memcpy(parts, &floats, sizeof parts);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT));
}

inline simde__m512i emulated_cvtepi8_epi32(__m128i bytes) {
  const __m256i parts[] = {_mm256_cvtepi8_epi32(bytes),
                           _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
  return __builtin_bit_cast(simde__m512i, parts);
}

inline simde__m512i emulated_cvtepu16_epi32(__m256i words) {
  const __m256i parts[] = {_mm256_cvtepu16_epi32(_mm256_castsi256_si128(words)),
                           _mm256_cvtepu16_epi32(_mm256_extracti128_si256(words, 1))};
  return __builtin_bit_cast(simde__m512i, parts);
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 gives its alias the wrong number of arguments
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(floats, rounding) emulated_cvtps_ph(floats)
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_cvtepu8_epi32(bytes) \
  simde_mm512_and_si512(emulated_cvtepi8_epi32(bytes), simde_mm512_set1_epi32(255))
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#ifdef FW_512
#include "simd/avx512.h"
#else
#include "simd/avx2.h"
#endif

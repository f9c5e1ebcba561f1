// The arithmetic of a quantized product on one group of 32 columns, wherever its weights come from.
#pragma once

#include "kernels/layouts.h"

namespace firstword::FW_ISA {

// What that arithmetic depends on. Layouts that agree in it share their code once they are
// unpacked.
template <int kCodeBits, int kScalesPerGroup, bool kOffsets>
struct Format {
  static constexpr int kBits = kCodeBits, kParts = kScalesPerGroup;
  static constexpr bool kHasOffsets = kOffsets;
};
template <class L>
using FormatOf = Format<L::kBits, L::kScalesPerGroup, L::kHasOffsets>;

// A group's scales and offsets in a few panels.
template <class F, int kPanels>
struct Factors {
  F32 of[F::kParts][1 + F::kHasOffsets][kPanels];
};

// Reads those of a whole bundle, whose groups share much of the work.
template <class L, int kPanels>
FW_INLINE void read_factors(const uint8_t* __restrict header, size_t panel_bytes,
                            Factors<FormatOf<L>, kPanels>* __restrict out) {
  FW_UNROLL for (int p = 0; p < kPanels; ++p, header += panel_bytes) {
    FW_UNROLL for (size_t group = 0; group < L::kBundleGroups; ++group) {
      FW_UNROLL for (int part = 0; part < L::kScalesPerGroup; ++part) {
        out[group].of[part][0][p] = L::scales(header, group, part);
        if constexpr (L::kHasOffsets) out[group].of[part][1][p] = L::offsets(header, group, part);
      }
    }
  }
}

// Puts a number from memory in every lane. As an integer, GCC would do the arithmetic that follows
// first, and a broadcast is free from memory but not from an integer register.
FW_INLINE RegI spread(int32_t number) {
  return __builtin_bit_cast(RegI, reg_splat(__builtin_bit_cast(float, number)));
}

// Returns what RegDot's `start` takes for that part. See lanes.h.
template <class F>
FW_INLINE RegI bias_of(const Group& x, int part) {
  if constexpr (F::kHasOffsets) return RegI{};
  if constexpr (Dot<F::kBits>::kSumsInWords) {
    return spread(__builtin_bit_cast(int32_t, x.word_biases[F::kParts == 1 ? 2 : part]));
  }
  const RegI whole = spread(x.bias), first = spread(x.first_bias);
  return (F::kParts == 1 ? whole : part == 0 ? first : whole - first) >> (8 - F::kBits);
}

// Returns the sum of that part's activations, by which its offset is multiplied.
template <class F>
FW_INLINE float activation_sum(const Group& x, int part) {
  if constexpr (F::kParts == 1) return x.sum;
  return x.scale * static_cast<float>(-(part == 0 ? x.first_bias : x.bias - x.first_bias) >> 7);
}

// Takes the exact integer dot products of weight and activation codes over one part of a group.
// quad(panel, index) gives four columns of weights, and the rows of x lie `stride` groups apart.
template <class F, int kPanels, int kRows>
FW_INLINE void multiply_codes(const auto& quad, const Group* x, size_t stride, int part,
                              I32 (&dots)[kPanels][kRows]) {
  using GroupDot = Dot<F::kBits>;
  constexpr int kQuads = kGroup / 4 / F::kParts;
  // An int16 word has room for 8 quads x 2 columns x 16 x 127: a whole group of 4-bit codes. Each
  // further bit halves the run. A zero point halves the largest weight, which doubles it.
  constexpr int kMostQuads = (F::kHasOffsets ? 128 : 256) >> F::kBits;
  constexpr int kRunQuads = GroupDot::kSumsInWords ? lesser(kQuads, kMostQuads) : kQuads;
  static_assert(F::kHasOffsets || kRunQuads == kQuads, "A bias is for a whole part.");
  FW_UNROLL for (int first = 0; first < kQuads; first += kRunQuads) {
    I32 runs[kPanels][kRows];
    FW_UNROLL for (int r = 0; r < kRows; ++r) {
      const RegI bias = bias_of<F>(x[r * stride], part);
      FW_UNROLL for (int p = 0; p < kPanels; ++p) runs[p][r] = GroupDot::start(bias);
    }
    FW_UNROLL for (int i = 0; i < kRunQuads; ++i) {
      const int index = part * kQuads + first + i;
      typename GroupDot::Weights weights[kPanels];
      FW_UNROLL for (int p = 0; p < kPanels; ++p) weights[p] = quad(p, index);
      FW_UNROLL for (int r = 0; r < kRows; ++r) {
        FW_UNROLL for (int p = 0; p < kPanels; ++p) {
          runs[p][r] = GroupDot::add(runs[p][r], weights[p], x[r * stride].codes + 4 * index);
        }
      }
    }
    FW_UNROLL for (int p = 0; p < kPanels; ++p) {
      FW_UNROLL for (int r = 0; r < kRows; ++r) {
        const I32 run = GroupDot::finish(runs[p][r]);
        dots[p][r] = first ? dots[p][r] + run : run;
      }
    }
  }
}

// Adds one part's dot products of codes, times both scales, to the fp32 sums, and then the offset
// times the sum of the activations.
template <class F, int kPanels, int kRows>
FW_INLINE void add_dots(const I32 (&dots)[kPanels][kRows], const Factors<F, kPanels>& factors,
                        int part, const Group* x, size_t stride, F32 (&sums)[kPanels][kRows]) {
  FW_UNROLL for (int r = 0; r < kRows; ++r) {
    const Group& own = x[r * stride];
    FW_UNROLL for (int p = 0; p < kPanels; ++p) {
      const F32 scales = factors.of[part][0][p] * splat(own.scale);
      sums[p][r] = fma(to_float(dots[p][r]), scales, sums[p][r]);
      if constexpr (F::kHasOffsets) {
        sums[p][r] = fma(factors.of[part][1][p], splat(activation_sum<F>(own, part)), sums[p][r]);
      }
    }
  }
}

template <class F, int kPanels, int kRows>
FW_INLINE void add_group(const auto& quad, const Factors<F, kPanels>& factors, const Group* x,
                         size_t stride, F32 (&sums)[kPanels][kRows]) {
  FW_UNROLL for (int part = 0; part < F::kParts; ++part) {
    I32 dots[kPanels][kRows];
    multiply_codes<F>(quad, x, stride, part, dots);
    add_dots(dots, factors, part, x, stride, sums);
  }
}

}  // namespace firstword::FW_ISA

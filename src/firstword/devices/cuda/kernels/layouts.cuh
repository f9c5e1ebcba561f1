// Reads the CPU's panels of weights, whose bytes csrc/kernels/layouts.h describes.
//
// A thread reads two neighbouring rows of a panel, and eight neighbouring columns of a group. The
// tensor cores take those as rows g and g + 8 and as two distant runs of four columns. That only
// renames the rows, and reorders a sum of integers.
#pragma once

#include "common.cuh"

namespace firstword::cuda {

constexpr int kLineBytes = 64;  // four columns of codes, or a header's scales

struct Bundle {
  int bits, groups, header_bytes;
};

FW_INLINE constexpr Bundle bundle_of(Layout layout) {
  switch (layout) {
    case Layout::f32: return {32, 1, 0};
    case Layout::f16:
    case Layout::bf16: return {16, 1, 0};
    case Layout::q8: return {8, 2, 64};
    case Layout::q6k: return {6, 8, 320};
    case Layout::q5: return {5, 2, 64};
    case Layout::q4: return {4, 2, 64};
    case Layout::q4_offset: return {4, 1, 64};
    default: return {4, 8, 256};
  }
}

// One thread's part of a group. Codes without offsets are centred and fill their bytes from the
// top, so that they are 2^(8 - bits) times too large. The last index is the row.
struct Fragment {
  uint32_t codes[4];
  float scales[2][2];  // for each half of the group, if the halves have scales of their own
  float offsets[2];
};

// A panel in which a line starts every kLineStride bytes. Shared memory leaves gaps between lines,
// so that a warp's loads fall into different banks.
template <Layout kLayout, int kLineStride = kLineBytes>
struct Panel {
  static constexpr int kBits = bundle_of(kLayout).bits, kBundleGroups = bundle_of(kLayout).groups;
  static constexpr int kHeaderLines = bundle_of(kLayout).header_bytes / kLineBytes;
  static constexpr int kBundleLines = kHeaderLines + kBundleGroups * kBits;
  static constexpr bool kQuantized = kBits <= 8;
  static constexpr bool kHasOffsets = kLayout == Layout::q4_offset || kLayout == Layout::q4k;
  static constexpr int kScalesPerGroup = kLayout == Layout::q6k ? 2 : 1;
  static constexpr int kShift = kQuantized && !kHasOffsets ? 8 - kBits : 0;
  using Words = Run<uint32_t, 2>;

  // Reads one column of the rows 2 * pair and 2 * pair + 1 of a float layout.
  FW_INLINE static void floats(const uint8_t* panel, int column, int pair, float (&out)[2]) {
    const uint8_t* from = panel + column * 2 * kBits + pair * kBits / 4;
    if constexpr (kLayout == Layout::f32) {
      const auto both = load<Run<float, 2>>(from);
      out[0] = both.at[0], out[1] = both.at[1];
    } else if constexpr (kLayout == Layout::f16) {
      halves_to_floats(load<uint32_t>(from), out[0], out[1]);
    } else {
      const auto both = load<uint32_t>(from);
      out[0] = as<float>(both << 16), out[1] = as<float>(both & 0xffff0000u);
    }
  }

  // Reads the columns from 8 * eighth on of those two rows.
  FW_INLINE static Fragment fragment(const uint8_t* panel, unsigned group, int pair, int eighth) {
    const uint8_t* header = panel + group / kBundleGroups * kBundleLines * kLineStride;
    const int member = group % kBundleGroups;
    Fragment out{};
    read_codes(header + (kHeaderLines + member * kBits) * kLineStride + 8 * pair, eighth, out);
    read_scales(header, member, pair, out);
    return out;
  }

 private:
  FW_INLINE static void read_codes(const uint8_t* lines, int eighth, Fragment& out) {
    FW_UNROLL for (int i = 0; i < 2; ++i) {
      const int quad = 2 * eighth + i, bit = quad * (kBits - 4);
      const Words low = load<Words>(lines + (kBits == 8 ? quad : eighth) * kLineStride);
      FW_UNROLL for (int row = 0; row < 2; ++row) {
        uint32_t codes = kBits == 8 ? low.at[row] : low.at[row] >> 4 * i & 0x0f0f0f0fu;
        if constexpr (kBits == 5 || kBits == 6) {
          const Words high = load<Words>(lines + (4 + eighth * (kBits - 4) / 4) * kLineStride);
          codes |= (high.at[row] >> bit % 8 & (kBits == 5 ? 0x01010101u : 0x03030303u)) << 4;
        }
        out.codes[2 * i + row] = kHasOffsets ? codes : codes << kShift ^ 0x80808080u;
      }
    }
  }

  FW_INLINE static void read_scales(const uint8_t* header, int member, int pair, Fragment& out) {
    const int scales_at = kBundleGroups == 2 ? 32 * member : 0;
    float(&scales)[2] = out.scales[0];
    halves_to_floats(load<uint32_t>(header + scales_at + 4 * pair), scales[0], scales[1]);
    if constexpr (kHasOffsets) {
      halves_to_floats(load<uint32_t>(header + 32 + 4 * pair), out.offsets[0], out.offsets[1]);
    }
    FW_UNROLL for (int row = 0; row < 2; ++row) {
      if constexpr (kLayout == Layout::q4k) {
        const auto nibble = [&](int line) {
          return load<Words>(header + line * kLineStride + 8 * pair).at[row] >> 4 * member & 15u;
        };
        scales[row] *= static_cast<float>(as<int>(nibble(1) | (nibble(3) & 3u) << 4));
        out.offsets[row] *= static_cast<float>(as<int>(nibble(2) | nibble(3) >> 2 << 4));
      } else if constexpr (kLayout == Layout::q6k) {
        const uint8_t* multiples = header + (1 + member / 2) * kLineStride + member % 2 * 32;
        const float scale = scales[row];
        FW_UNROLL for (int half = 0; half < 2; ++half) {
          const auto both = load<Run<int8_t, 2>>(multiples + kLanes * half + 2 * pair);
          out.scales[half][row] = static_cast<float>(int{both.at[row]}) * scale;
        }
      }
    }
  }
};

// Decodes one weight of a matrix in global memory.
template <Layout kLayout>
FW_INLINE float weight_at(const uint8_t* panel, int row, int column) {
  using L = Panel<kLayout>;
  const auto own = [&](auto even, auto odd) { return row % 2 ? odd : even; };
  if constexpr (L::kQuantized) {
    const Fragment all = L::fragment(panel, column / kGroup, row / 2, column % kGroup / 8);
    const uint32_t quad =
        column % 8 < 4 ? own(all.codes[0], all.codes[1]) : own(all.codes[2], all.codes[3]);
    const auto code = static_cast<float>(static_cast<int8_t>(quad >> column % 4 * 8) >> L::kShift);
    float scale = own(all.scales[0][0], all.scales[0][1]);
    if (L::kScalesPerGroup == 2 && column % kGroup >= kLanes) {
      scale = own(all.scales[1][0], all.scales[1][1]);
    }
    return L::kHasOffsets ? code * scale + own(all.offsets[0], all.offsets[1]) : code * scale;
  } else {
    float both[2];
    L::floats(panel, column, row / 2, both);
    return own(both[0], both[1]);
  }
}

FW_INLINE float weight_at(const Matrix& matrix, int row, int column) {
  const uint8_t* panel = matrix.data + static_cast<int64_t>(row / kLanes) * matrix.panel_bytes;
  row %= kLanes;
  switch (matrix.layout) {
    case Layout::f32: return weight_at<Layout::f32>(panel, row, column);
    case Layout::f16: return weight_at<Layout::f16>(panel, row, column);
    case Layout::bf16: return weight_at<Layout::bf16>(panel, row, column);
    case Layout::q8: return weight_at<Layout::q8>(panel, row, column);
    case Layout::q6k: return weight_at<Layout::q6k>(panel, row, column);
    case Layout::q5: return weight_at<Layout::q5>(panel, row, column);
    case Layout::q4: return weight_at<Layout::q4>(panel, row, column);
    case Layout::q4_offset: return weight_at<Layout::q4_offset>(panel, row, column);
    default: return weight_at<Layout::q4k>(panel, row, column);
  }
}

}  // namespace firstword::cuda

// Reads the CPU's panels of weights, whose bytes csrc/kernels/layouts.h describes.
//
// A thread reads two neighbouring rows of a panel, and eight neighbouring columns of a group. The
// tensor cores take those as rows g and g + 8 and as two distant runs of four columns. That only
// renames the rows, and reorders a sum of integers.
#pragma once

#include "common.cuh"

namespace firstword::cuda {

constexpr int kLineBytes = 64;  // four columns of codes, or a header's scales

// What a layout's codes stand for. Evenly spaced codes are centred, or come with an offset. The
// others choose one of sixteen levels, which are fixed or lie at the start of the header.
enum class Codes { centred, with_offsets, iq4, float4, table };

struct Bundle {
  int bits, groups, header_bytes;
  Codes codes = Codes::centred;
  int scales_per_group = 1;
};

FW_INLINE constexpr Bundle bundle_of(Layout layout) {
  switch (layout) {
    case Layout::f32: return {32, 1, 0};
    case Layout::f16:
    case Layout::bf16: return {16, 1, 0};
    case Layout::q8: return {8, 2, 64};
    case Layout::q6k: return {6, 8, 320, Codes::centred, 2};
    case Layout::q5: return {5, 2, 64};
    case Layout::q4: return {4, 2, 64};
    case Layout::q4_offset: return {4, 1, 64, Codes::with_offsets};
    case Layout::q4k: return {4, 8, 256, Codes::with_offsets};
    case Layout::q5_offset: return {5, 1, 64, Codes::with_offsets};
    case Layout::q5k: return {5, 8, 256, Codes::with_offsets};
    case Layout::q3k: return {3, 8, 320, Codes::centred, 2};
    case Layout::q2k: return {2, 8, 320, Codes::with_offsets, 2};
    case Layout::iq4_nl: return {4, 2, 64, Codes::iq4};
    case Layout::iq4_xs: return {4, 8, 192, Codes::iq4};
    case Layout::mxfp4: return {4, 4, 64, Codes::float4};
    default: return {4, 8, 384, Codes::table, 2};
  }
}

using WeightLevels = Run<uint32_t, 4>;  // sixteen signed bytes

// Looks up the eight nibbles of a word. Those in the low halves of its bytes give `first`.
FW_INLINE void look_up(const WeightLevels& levels, uint32_t word, uint32_t& first,
                       uint32_t& second) {
  // A permutation reaches only eight bytes. So it takes one from each half of the levels, and each
  // nibble's top bit then chooses between those two.
  const uint32_t within = word & 0x77777777u, which = (word >> 1 & 0x44444444u) | 0x32103210u;
  const auto four = [&](int shift) {
    return __byte_perm(__byte_perm(levels.at[0], levels.at[1], within >> shift),
                       __byte_perm(levels.at[2], levels.at[3], within >> shift), which >> shift);
  };
  const uint32_t low = four(0), high = four(16);
  first = __byte_perm(low, high, 0x6420), second = __byte_perm(low, high, 0x7531);
}

// One thread's part of a group. Centred codes fill their bytes from the top, so that they are
// 2^(8 - bits) times too large. The last index is the row.
struct Fragment {
  uint32_t codes[4];
  float scales[2][2], offsets[2][2];  // for each half of the group, if the halves have their own
};

// A panel in which a line starts every kLineStride bytes. Shared memory leaves gaps between lines,
// so that a warp's loads fall into different banks.
template <Layout kLayout, int kLineStride = kLineBytes>
struct Panel {
  static constexpr int kBits = bundle_of(kLayout).bits, kBundleGroups = bundle_of(kLayout).groups;
  static constexpr int kHeaderLines = bundle_of(kLayout).header_bytes / kLineBytes;
  static constexpr int kBundleLines = kHeaderLines + kBundleGroups * kBits;
  static constexpr bool kQuantized = kBits <= 8;
  static constexpr Codes kCodes = bundle_of(kLayout).codes;
  static constexpr bool kHasOffsets = kCodes == Codes::with_offsets;
  static constexpr int kScalesPerGroup = bundle_of(kLayout).scales_per_group;
  static constexpr int kShift = kQuantized && kCodes == Codes::centred ? 8 - kBits : 0;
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
    const uint8_t* lines = header + (kHeaderLines + member * kBits) * kLineStride + 8 * pair;
    if constexpr (kCodes == Codes::centred || kHasOffsets) {
      read_codes(lines, eighth, out);
    } else {
      read_levels(header, lines, eighth, out);
    }
    read_scales(header, member, pair, out);
    return out;
  }

 private:
  FW_INLINE static WeightLevels levels_of(const uint8_t* header) {
    if constexpr (kCodes == Codes::iq4) return {0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u};
    if constexpr (kCodes == Codes::table) return load<WeightLevels>(header);
    return {0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu};
  }

  FW_INLINE static void read_levels(const uint8_t* header, const uint8_t* lines, int eighth,
                                    Fragment& out) {
    const WeightLevels levels = levels_of(header);
    const Words words = load<Words>(lines + eighth * kLineStride);
    FW_UNROLL for (int row = 0; row < 2; ++row) {
      look_up(levels, words.at[row], out.codes[row], out.codes[2 + row]);
    }
  }

  // Reads the codes of quad 2 * eighth + i.
  FW_INLINE static uint32_t read_quad(const uint8_t* lines, int eighth, int i, int row) {
    const auto line = [&](int number) { return load<Words>(lines + number * kLineStride).at[row]; };
    const int quad = 2 * eighth + i;
    if constexpr (kBits == 8) {
      return line(quad);
    } else if constexpr (kBits == 2) {
      return line(eighth / 2) >> quad % 4 * 2 & 0x03030303u;
    } else if constexpr (kBits == 3) {
      const uint32_t own = line(eighth < 3 ? eighth : i), top = line(2) >> (4 + i) & 0x04040404u;
      return eighth < 3 ? own >> 3 * i & 0x07070707u : (own >> 6 & 0x03030303u) | top;
    } else {
      const uint32_t low = line(eighth) >> 4 * i & 0x0f0f0f0fu;
      if constexpr (kBits == 4) return low;
      const uint32_t high = line(4 + eighth * (kBits - 4) / 4) >> quad * (kBits - 4) % 8;
      return low | (high & (kBits == 5 ? 0x01010101u : 0x03030303u)) << 4;
    }
  }

  FW_INLINE static void read_codes(const uint8_t* lines, int eighth, Fragment& out) {
    FW_UNROLL for (int i = 0; i < 4; ++i) {
      const uint32_t codes = read_quad(lines, eighth, i / 2, i % 2);
      out.codes[i] = kHasOffsets ? codes : codes << kShift ^ 0x80808080u;
    }
  }

  // Reads a byte of one row from the header, in which line `first_line` starts a list of them.
  template <class Byte>
  FW_INLINE static int byte_at(const uint8_t* header, int first_line, int index, int pair,
                               int row) {
    const uint8_t* both = header + (first_line + index / 4) * kLineStride + index % 4 * kLanes;
    return load<Run<Byte, 2>>(both + 2 * pair).at[row];
  }

  FW_INLINE static void read_scales(const uint8_t* header, int member, int pair, Fragment& out) {
    float scales[2] = {}, offsets[2] = {};
    if constexpr (kLayout != Layout::mxfp4 && kLayout != Layout::table) {
      const int scales_at = kBundleGroups == 2 ? 32 * member : 0;
      halves_to_floats(load<uint32_t>(header + scales_at + 4 * pair), scales[0], scales[1]);
    }
    if constexpr (kHasOffsets) {
      halves_to_floats(load<uint32_t>(header + 32 + 4 * pair), offsets[0], offsets[1]);
    }
    FW_UNROLL for (int i = 0; i < 2 * kScalesPerGroup; ++i) {
      const int half = i / 2, row = i % 2, part = member * kScalesPerGroup + half;
      float &scale = out.scales[half][row], &offset = out.offsets[half][row];
      scale = scales[row], offset = offsets[row];
      if constexpr (kLayout == Layout::q4k || kLayout == Layout::q5k) {
        const auto nibble = [&](int line) {
          return load<Words>(header + line * kLineStride + 8 * pair).at[row] >> 4 * member & 15u;
        };
        scale *= static_cast<float>(as<int>(nibble(1) | (nibble(3) & 3u) << 4));
        offset *= static_cast<float>(as<int>(nibble(2) | nibble(3) >> 2 << 4));
      } else if constexpr (kLayout == Layout::q2k) {
        const int nibbles = byte_at<uint8_t>(header, 1, part, pair, row);
        scale *= static_cast<float>(nibbles & 15), offset *= static_cast<float>(nibbles >> 4);
      } else if constexpr (kLayout == Layout::mxfp4) {
        scale = as<float>(max(byte_at<uint8_t>(header, 0, part, pair, row) << 23, 1 << 22)) * 0.5f;
      } else if constexpr (kLayout == Layout::table) {
        const int byte = byte_at<uint8_t>(header, 2, part, pair, row);
        scale = byte > 16 ? as<float>((byte << 19) + (130 << 23)) : static_cast<float>(byte);
        scale *= load<Run<float, 2>>(header + kLineStride + 8 * pair).at[row];
      } else if constexpr (kBundleGroups == 8) {
        scale *= static_cast<float>(byte_at<int8_t>(header, 1, part, pair, row));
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
    float offset = own(all.offsets[0][0], all.offsets[0][1]);
    if (L::kScalesPerGroup == 2 && column % kGroup >= kLanes) {
      scale = own(all.scales[1][0], all.scales[1][1]);
      offset = own(all.offsets[1][0], all.offsets[1][1]);
    }
    return L::kHasOffsets ? code * scale + offset : code * scale;
  } else {
    float both[2];
    L::floats(panel, column, row / 2, both);
    return own(both[0], both[1]);
  }
}

// Tries each layout from kLayout to the last.
template <Layout kLayout = Layout::f32>
FW_INLINE float weight_at(const Matrix& matrix, int row, int column) {
  if constexpr (kLayout != Layout::table) {
    constexpr auto kNext = static_cast<Layout>(static_cast<int>(kLayout) + 1);
    if (matrix.layout != kLayout) return weight_at<kNext>(matrix, row, column);
  }
  const uint8_t* panel = matrix.data + static_cast<int64_t>(row / kLanes) * matrix.panel_bytes;
  return weight_at<kLayout>(panel, row % kLanes, column);
}

}  // namespace firstword::cuda

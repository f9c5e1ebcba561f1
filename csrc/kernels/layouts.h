// How a panel of sixteen weight rows lies in memory. One lane is one row, so a product needs no
// horizontal sum, and a panel is read once from front to back.
#pragma once

#include "simd/lanes.h"

namespace firstword::FW_ISA {

// [column][row]
template <Layout kType>
struct FloatLayout {
  static constexpr bool kQuantized = false;
  static constexpr size_t kItemBytes = kType == Layout::f32 ? 4 : 2;
  static constexpr size_t kColumnBytes = kLanes * kItemBytes;

  static size_t panel_bytes(int columns) { return columns * kColumnBytes; }

  FW_INLINE static F32 read(const uint8_t* from) {
    if constexpr (kType == Layout::f32) return load_bits<F32>(from);
    if constexpr (kType == Layout::f16) return load_f16(from);
    return load_bf16(from);
  }
};

// Quantized panels are a run of bundles: a header with the scales of some groups, then each
// group's codes. Both fill whole cache lines. A vector of codes is a quad: four columns of each
// row, a byte each.
//
// A weight is scale * code + offset in a layout with offsets, and otherwise
// scale * (code - 2^(bits-1)).

// Codes that are stored as they are. Below eight bits, each byte is shared among quads:
//   - two bits go four quads to a vector;
//   - three bits go two quads to a vector, and the last two quads fill the bits that are left;
//   - wider codes keep their low nibbles two quads to a vector, and their other bits after those.
template <int kCodeBits>
struct PlainCodes {
  static constexpr int kStoredBits = kCodeBits, kBits = kCodeBits;

  FW_INLINE static U32 quad(const uint8_t*, const uint8_t* codes, int index) {
    const auto line = [&](int number) FW_LAMBDA { return load_bits<U32>(codes + number * 64); };
    if constexpr (kBits == 8) {
      return line(index);
    } else if constexpr (kBits == 2) {
      return line(index / 4) >> index % 4 * 2 & 0x03030303u;
    } else if constexpr (kBits == 3) {
      if (index < 6) return line(index / 2) >> index % 2 * 3 & 0x07070707u;
      return (line(index % 2) >> 6 & 0x03030303u) | (line(2) >> (4 + index % 2) & 0x04040404u);
    } else {
      const U32 low = line(index / 2) >> index % 2 * 4 & 0x0f0f0f0fu;
      if constexpr (kBits == 4) return low;
      const int bit = index * (kBits - 4);
      const U32 high = line(4 + bit / 8);
      const U32 placed = bit % 8 < 4 ? high << (4 - bit % 8) : high >> (bit % 8 - 4);
      return low | (placed & (kBits == 5 ? 0x10101010u : 0x30303030u));
    }
  }
};

// The next three store four bits, which choose one of sixteen levels.

// MXFP4's levels are twice the 4-bit floats. With a zero point of 16 they are codes of five bits.
struct Float4Codes {
  static constexpr int kStoredBits = 4, kBits = 5;
  static constexpr uint8_t kCodes[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};
  FW_INLINE static U32 quad(const uint8_t* header, const uint8_t* codes, int index) {
    return lookup_bytes(kCodes, PlainCodes<4>::quad(header, codes, index));
  }
};

// The levels are the int8 numbers at the start of the bundle's header. Flipping their top bits adds
// the zero point. Where RegDot<8> flips them back, the compiler drops both steps.
struct TableCodes {
  static constexpr int kStoredBits = 4, kBits = 8;
  FW_INLINE static U32 quad(const void* levels, const uint8_t* codes, int index) {
    return lookup_bytes(levels, PlainCodes<4>::quad(nullptr, codes, index)) ^ 0x80808080u;
  }
};

// The levels of IQ4_NL and IQ4_XS are fixed, and lie closer together near zero.
struct IQ4Codes : TableCodes {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
  FW_INLINE static U32 quad(const uint8_t*, const uint8_t* codes, int index) {
    return TableCodes::quad(kLevels, codes, index);
  }
};

// A layout adds `scales(panel, group, part)` to this, and `offsets` alike if it has them. A group
// has kScalesPerGroup parts.
template <class Codes, size_t kGroups, size_t kHeader>
struct Bundles : Codes {
  static constexpr bool kQuantized = true, kHasOffsets = false;
  static constexpr int kScalesPerGroup = 1;
  static constexpr size_t kBundleGroups = kGroups, kHeaderBytes = kHeader;
  static constexpr size_t kCodeBytes = 64 * Codes::kStoredBits;
  static constexpr size_t kBundleBytes = kHeaderBytes + kBundleGroups * kCodeBytes;
  static constexpr size_t kGroupBytes = kBundleBytes / kBundleGroups;

  static size_t panel_bytes(int columns) {
    return (columns + kBundleGroups * kGroup - 1) / (kBundleGroups * kGroup) * kBundleBytes;
  }
  FW_INLINE static size_t header_at(size_t group) { return group / kBundleGroups * kBundleBytes; }
  FW_INLINE static size_t codes_at(size_t group) {
    return header_at(group) + kHeaderBytes + group % kBundleGroups * kCodeBytes;
  }
};

// GGUF's Q8_0, Q5_0, Q4_0 and IQ4_NL. Header: [2 groups][row] f16 scales.
template <class Codes>
struct ScaledLayout : Bundles<Codes, 2, 64> {
  FW_INLINE static size_t scales_at(size_t group) {
    return ScaledLayout::header_at(group) + group % 2 * 32;
  }
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    return load_f16(panel + scales_at(group));
  }
};
using Q8Layout = ScaledLayout<PlainCodes<8>>;

// Our own q4, and GGUF's Q4_1 and Q5_1. Header: [row] f16 scales, then [row] f16 offsets.
template <int kBits>
struct OffsetLayout : Bundles<PlainCodes<kBits>, 1, 64> {
  static constexpr bool kHasOffsets = true;
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    return load_f16(panel + OffsetLayout::header_at(group));
  }
  FW_INLINE static F32 offsets(const uint8_t* panel, size_t group, int) {
    return load_f16(panel + OffsetLayout::header_at(group) + 32);
  }
};

// Q4_K and Q5_K: each group has 6-bit multiples of the bundle's scale and offset. Header: those two
// as [row] f16, then three [row] u32 with a nibble for each group: the scale's low bits, the
// offset's low bits, and the two high bits of each.
template <int kBits>
struct OffsetMultiplesLayout : Bundles<PlainCodes<kBits>, 8, 256> {
  static constexpr bool kHasOffsets = true;
  FW_INLINE static F32 multiple(const uint8_t* panel, size_t group, int which) {
    const uint8_t* header = panel + OffsetMultiplesLayout::header_at(group);
    // Four groups' multiples are put together at once, a byte each. The compiler shares that.
    const int shift = group % 2 * 4, place = 4 - 2 * which - shift;
    const U32 low = load_bits<U32>(header + 64 + which * 64) >> shift & 0x0f0f0f0fu;
    const U32 high = load_bits<U32>(header + 192);
    const U32 bytes = low | ((place < 0 ? high >> -place : high << place) & 0x30303030u);
    return to_float(as<I32>(bytes >> group % 8 / 2 * 8 & 255u)) * load_f16(header + which * 32);
  }
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    return multiple(panel, group, 0);
  }
  FW_INLINE static F32 offsets(const uint8_t* panel, size_t group, int) {
    return multiple(panel, group, 1);
  }
};

// Q6_K, Q3_K and IQ4_XS: each of a group's kParts parts has a multiple of the bundle's scale.
// Header: [row] f16 scales, padding, then [8 groups][part][row] int8.
template <class Codes, int kParts>
struct MultiplesLayout : Bundles<Codes, 8, 64 + 128 * kParts> {
  static constexpr int kScalesPerGroup = kParts;
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int part) {
    const uint8_t* header = panel + MultiplesLayout::header_at(group);
    return to_float(load_i8(header + 64 + (group % 8 * kParts + part) * kLanes)) * load_f16(header);
  }
};

// Q2_K: each half of a group has 4-bit multiples of the bundle's scale and offset. Header: those
// two as [row] f16, then [16 halves][row] bytes, whose low nibble is the scale's multiple.
struct Q2KLayout : Bundles<PlainCodes<2>, 8, 320> {
  static constexpr bool kHasOffsets = true;
  static constexpr int kScalesPerGroup = 2;
  FW_INLINE static I32 multiples(const uint8_t* panel, size_t group, int half) {
    return load_u8(panel + header_at(group) + 64 + (group % 8 * 2 + half) * kLanes);
  }
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int half) {
    return to_float(multiples(panel, group, half) & 15) * load_f16(panel + header_at(group));
  }
  FW_INLINE static F32 offsets(const uint8_t* panel, size_t group, int half) {
    return to_float(multiples(panel, group, half) >> 4) * load_f16(panel + header_at(group) + 32);
  }
};

// MXFP4. Header: [4 groups][row] bytes e, each of which stands for the scale 2^(e - 128).
struct MXFP4Layout : Bundles<Float4Codes, 4, 64> {
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    const I32 exponents = load_u8(panel + header_at(group) + group % 4 * kLanes);
    // A float's exponent field of 0 would mean zero, so 2^-127 needs the bits of a subnormal.
    return as<F32>(max(exponents << 23, as<I32>(splat(0x1p-127f)))) * 0.5f;
  }
};

// This holds any type whose weights are a scale, times a multiple for each half of a group, times
// one of sixteen levels: NVFP4, and IQ1, IQ2 and IQ3. Header: the levels, padding, [row] f32
// scales, then [16 halves][row] multiples. A multiple is a float with four bits of exponent and
// four of mantissa, in which the bytes up to 32 stand for themselves.
struct TableLayout : Bundles<TableCodes, 8, 384> {
  static constexpr int kScalesPerGroup = 2;
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int half) {
    const uint8_t* header = panel + header_at(group);
    const I32 bytes = load_u8(header + 128 + (group % 8 * 2 + half) * kLanes);
    const F32 normal = as<F32>((bytes << 19) + (130 << 23));
    return where_greater(normal, splat(16.0f), normal, to_float(bytes)) *
           load_bits<F32>(header + 64);
  }
};

// Calls body.operator()<the layout's struct>().
template <class Body>
FW_INLINE auto with_layout(Layout layout, Body body) {
  switch (layout) {
    case Layout::f32: return body.template operator()<FloatLayout<Layout::f32>>();
    case Layout::f16: return body.template operator()<FloatLayout<Layout::f16>>();
    case Layout::bf16: return body.template operator()<FloatLayout<Layout::bf16>>();
    case Layout::q8: return body.template operator()<Q8Layout>();
    case Layout::q6k: return body.template operator()<MultiplesLayout<PlainCodes<6>, 2>>();
    case Layout::q5: return body.template operator()<ScaledLayout<PlainCodes<5>>>();
    case Layout::q4: return body.template operator()<ScaledLayout<PlainCodes<4>>>();
    case Layout::q4_offset: return body.template operator()<OffsetLayout<4>>();
    case Layout::q4k: return body.template operator()<OffsetMultiplesLayout<4>>();
    case Layout::q5_offset: return body.template operator()<OffsetLayout<5>>();
    case Layout::q5k: return body.template operator()<OffsetMultiplesLayout<5>>();
    case Layout::q3k: return body.template operator()<MultiplesLayout<PlainCodes<3>, 2>>();
    case Layout::q2k: return body.template operator()<Q2KLayout>();
    case Layout::iq4_nl: return body.template operator()<ScaledLayout<IQ4Codes>>();
    case Layout::iq4_xs: return body.template operator()<MultiplesLayout<IQ4Codes, 1>>();
    case Layout::mxfp4: return body.template operator()<MXFP4Layout>();
    case Layout::table: return body.template operator()<TableLayout>();
  }
  __builtin_unreachable();
}

inline size_t panel_bytes(Layout layout, int columns) {
  return with_layout(layout, [&]<class L>() { return L::panel_bytes(columns); });
}

FW_INLINE float* row_of(const Rows& rows, int row) { return rows.data + row * rows.stride; }
FW_INLINE Group* row_of(const GroupRows& rows, int row) { return rows.data + row * rows.stride; }

}  // namespace firstword::FW_ISA

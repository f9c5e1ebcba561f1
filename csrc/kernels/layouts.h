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
// row, a byte each. Codes narrower than a byte keep their low nibbles two quads to a vector, and
// their remaining bits in one or two vectors after those.
//
// A weight is scale * code + offset in a layout with offsets, and otherwise
// scale * (code - 2^(bits-1)).
template <int kCodeBits, size_t kBundleGroups, size_t kHeaderBytes>
struct Bundles {
  static constexpr bool kQuantized = true, kHasOffsets = false;
  static constexpr int kBits = kCodeBits;
  static constexpr int kScalesPerGroup = 1;
  static constexpr size_t kCodeBytes = 64 * kBits;
  static constexpr size_t kBundleBytes = kHeaderBytes + kBundleGroups * kCodeBytes;
  static constexpr size_t kGroupBytes = kBundleBytes / kBundleGroups;

  static size_t panel_bytes(int columns) {
    return (columns + kBundleGroups * kGroup - 1) / (kBundleGroups * kGroup) * kBundleBytes;
  }
  FW_INLINE static size_t header_at(size_t group) { return group / kBundleGroups * kBundleBytes; }
  FW_INLINE static size_t codes_at(size_t group) {
    return header_at(group) + kHeaderBytes + group % kBundleGroups * kCodeBytes;
  }

  FW_INLINE static U32 quad(const uint8_t* codes, int index) {
    if constexpr (kBits == 8) return load_bits<U32>(codes + index * 64);
    const U32 low = load_bits<U32>(codes + index / 2 * 64) >> index % 2 * 4 & 0x0f0f0f0fu;
    if constexpr (kBits == 4) return low;
    const int bit = index * (kBits - 4);
    const U32 high = load_bits<U32>(codes + (4 + bit / 8) * 64);
    const U32 placed = bit % 8 < 4 ? high << (4 - bit % 8) : high >> (bit % 8 - 4);
    return low | (placed & (kBits == 5 ? 0x10101010u : 0x30303030u));
  }
};

// GGUF's Q8_0, Q5_0 and Q4_0. Header: [2 groups][row] f16 scales.
template <int kBits>
struct ScaledLayout : Bundles<kBits, 2, 64> {
  FW_INLINE static size_t scales_at(size_t group) {
    return ScaledLayout::header_at(group) + group % 2 * 32;
  }
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    return load_f16(panel + scales_at(group));
  }
};

// Our own q4, and GGUF's Q4_1. Header: [row] f16 scales, then [row] f16 offsets.
struct OffsetLayout : Bundles<4, 1, 64> {
  static constexpr bool kHasOffsets = true;
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    return load_f16(panel + header_at(group));
  }
  FW_INLINE static F32 offsets(const uint8_t* panel, size_t group) {
    return load_f16(panel + header_at(group) + 32);
  }
};

// Q4_K: each group has 6-bit multiples of the bundle's scale and offset. Header: those two as
// [row] f16, then three [row] u32 with a nibble for each group: the scale's low bits, the
// offset's low bits, and the two high bits of each.
struct Q4KLayout : Bundles<4, 8, 256> {
  static constexpr bool kHasOffsets = true;
  FW_INLINE static F32 multiple(const uint8_t* panel, size_t group, int which) {
    const uint8_t* header = panel + header_at(group);
    const int shift = group % 8 * 4;
    const U32 low = load_bits<U32>(header + 64 + which * 64) >> shift & 15u;
    const U32 high = load_bits<U32>(header + 192) >> shift << (4 - 2 * which) & 0x30u;
    return to_float(as<I32>(low | high)) * load_f16(header + which * 32);
  }
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int) {
    return multiple(panel, group, 0);
  }
  FW_INLINE static F32 offsets(const uint8_t* panel, size_t group) {
    return multiple(panel, group, 1);
  }
};

// Q6_K: each half of a group has a multiple of the bundle's scale. Header: [row] f16 scales,
// padding, then [16 halves][row] int8.
struct Q6KLayout : Bundles<6, 8, 320> {
  static constexpr int kScalesPerGroup = 2;
  FW_INLINE static F32 scales(const uint8_t* panel, size_t group, int half) {
    const uint8_t* header = panel + header_at(group);
    return to_float(load_i8(header + 64 + (group % 8 * 2 + half) * kLanes)) * load_f16(header);
  }
};

// Calls body.operator()<the layout's struct>().
template <class Body>
FW_INLINE auto with_layout(Layout layout, Body body) {
  switch (layout) {
    case Layout::f32: return body.template operator()<FloatLayout<Layout::f32>>();
    case Layout::f16: return body.template operator()<FloatLayout<Layout::f16>>();
    case Layout::bf16: return body.template operator()<FloatLayout<Layout::bf16>>();
    case Layout::q8: return body.template operator()<ScaledLayout<8>>();
    case Layout::q6k: return body.template operator()<Q6KLayout>();
    case Layout::q5: return body.template operator()<ScaledLayout<5>>();
    case Layout::q4: return body.template operator()<ScaledLayout<4>>();
    case Layout::q4_offset: return body.template operator()<OffsetLayout>();
    case Layout::q4k: return body.template operator()<Q4KLayout>();
  }
  __builtin_unreachable();
}

inline size_t panel_bytes(Layout layout, int columns) {
  return with_layout(layout, [&]<class L>() { return L::panel_bytes(columns); });
}

FW_INLINE float* row_of(const Rows& rows, int row) { return rows.data + row * rows.stride; }
FW_INLINE Group* row_of(const GroupRows& rows, int row) {
  return rows.data + static_cast<size_t>(row) * rows.width;
}

}  // namespace firstword::FW_ISA

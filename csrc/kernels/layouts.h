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

// A weight is scale * (code - 128). Groups come in pairs, so that every vector of codes fills
// one cache line: [2 groups][row] f16 scales, then [2 groups][8 quads][row][4 columns] codes.
struct Q8Layout {
  static constexpr bool kQuantized = true;
  static constexpr int kBits = 8;
  static constexpr size_t kCodeBytes = kLanes * kGroup, kPairBytes = 64 + 2 * kCodeBytes;
  static constexpr size_t kGroupBytes = kPairBytes / 2;

  static size_t panel_bytes(int columns) {
    return (columns + 2 * kGroup - 1) / (2 * kGroup) * kPairBytes;
  }
  FW_INLINE static size_t scales_at(size_t group) {
    return group / 2 * kPairBytes + group % 2 * 32;
  }
  FW_INLINE static size_t codes_at(size_t group) {
    return group / 2 * kPairBytes + 64 + group % 2 * kCodeBytes;
  }

  FW_INLINE static F32 scales(const uint8_t* panel, size_t group) {
    return load_f16(panel + scales_at(group));
  }
  // Four columns of each row, a byte each.
  FW_INLINE static U32 quad(const uint8_t* codes, int index) {
    return load_bits<U32>(codes + index * 64);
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

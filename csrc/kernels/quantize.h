// Floats to int8: activations at every step, weights at load.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

// Compared as integers, so that a NaN wins and spoils the scale instead of vanishing.
FW_INLINE float largest_magnitude(const F32& a, const F32& b) {
  return __builtin_bit_cast(float, max_of(max(as<I32>(abs(a)), as<I32>(abs(b)))));
}

inline void quantize(const Quantize& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  Group* out = row_of(op.out, row);
  for (int left = op.x.width; left > 0; left -= kGroup, x += kGroup, ++out) {
    const F32 low = load(x, left), high = load(x + lesser(left, kLanes), left - kLanes);
    const float largest = largest_magnitude(low, high);
    out->scale = largest * (1.0f / 127);
    I32 low_codes{}, high_codes{};
    if (largest > 1e-30f && largest < kInfinity) {
      const float inverse = 127 / largest;
      low_codes = round_to_int(low * inverse);
      high_codes = round_to_int(high * inverse);
    }
    store_i8(out->codes, low_codes);
    store_i8(out->codes + kLanes, high_codes);
    out->bias = -128 * sum_of(low_codes + high_codes);
  }
}

// Up to sixteen consecutive numbers of a checkpoint's row; zeros beyond `count`.
template <class Type>
FW_INLINE F32 read_floats(const uint8_t* from, int count) {
  if (count >= kLanes) return Type::read(from);
  alignas(4) uint8_t padded[Type::kColumnBytes] = {};
  if (count > 0) std::memcpy(padded, from, count * Type::kItemBytes);
  return Type::read(padded);
}

template <class Type>
bool pack_q8_row(const uint8_t* row, int columns, int lane, uint8_t* panel) {
  for (int group = 0; group * kGroup < columns; ++group) {
    const int first = group * kGroup, second = lesser(first + kLanes, columns);
    const F32 low = read_floats<Type>(row + first * Type::kItemBytes, columns - first);
    const F32 high = read_floats<Type>(row + second * Type::kItemBytes, columns - second);

    // Round against the scale as it will be stored.
    uint16_t stored[kLanes];
    store_f16(stored, splat(largest_magnitude(low, high) * (1.0f / 127)));
    if (stored[0] >= 0x7c00) return false;
    std::memcpy(panel + Q8Layout::scales_at(group) + lane * 2, stored, 2);
    const F32 scale = load_f16(stored);
    const F32 inverse = where_greater(scale, splat(0.0f), splat(1.0f) / scale, splat(0.0f));

    int8_t codes[kGroup];
    store_i8(codes, round_to_int(clamp(low * inverse, -127, 127)));
    store_i8(codes + kLanes, round_to_int(clamp(high * inverse, -127, 127)));
    for (int quad = 0; quad < kGroup / 4; ++quad) {
      uint32_t four;
      std::memcpy(&four, codes + 4 * quad, 4);
      four ^= 0x80808080u;
      std::memcpy(panel + Q8Layout::codes_at(group) + quad * 64 + lane * 4, &four, 4);
    }
  }
  return true;
}

template <class Type>
bool pack_float_row(const uint8_t* row, int columns, int lane, uint8_t* panel) {
  constexpr size_t kSize = Type::kItemBytes;
  for (int column = 0; column < columns; ++column) {
    std::memcpy(panel + column * Type::kColumnBytes + lane * kSize, row + column * kSize, kSize);
  }
  F32 nan_unless_finite = splat(0.0f);
  for_lanes(columns, [&](int first, int count) FW_LAMBDA {
    nan_unless_finite = nan_unless_finite + read_floats<Type>(row + first * kSize, count) * 0.0f;
  });
  return sum_of(nan_unless_finite) == 0;
}

// `layout` is q8, or the rows' own `type`.
inline bool pack_panel(const void* rows, Layout type, int count, int columns, Layout layout,
                       uint8_t* out) {
  std::memset(out, 0, panel_bytes(layout, columns));
  return with_layout(type, [&]<class Type>() {
    if constexpr (!Type::kQuantized) {
      const auto pack = layout == Layout::q8 ? pack_q8_row<Type> : pack_float_row<Type>;
      for (int lane = 0; lane < count; ++lane) {
        const auto* row = static_cast<const uint8_t*>(rows) + lane * Type::kItemBytes * columns;
        if (!pack(row, columns, lane, out)) return false;
      }
    }
    return !Type::kQuantized;
  });
}

}  // namespace firstword::FW_ISA

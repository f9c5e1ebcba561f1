// Packs a checkpoint's floats into the panels of layouts.h when a model loads, quantizing them if
// asked. The pack functions return false if a weight is not finite or is too large for the layout.
#pragma once

#include "kernels/quantize.h"

namespace firstword::FW_ISA {

// Reads up to sixteen consecutive numbers of a checkpoint's row. Lanes from `count` on are zero.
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
    const float largest = largest_magnitude(low, high);
    store_f16(stored, splat(largest * (1.0f / 127)));
    // A subnormal f16 is so coarse that the rounded scale may not reach the largest weight. Then
    // take the next f16 up.
    if (max_of(load_f16(stored)) * 127.5f < largest) {
      for (uint16_t& half : stored) ++half;
    }
    if (stored[0] >= 0x7c00) return false;  // The scale is infinite or NaN.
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

// Fits scale * code + offset, with 4-bit codes, to one group of columns in sixteen rows at once.
// Each lane is a row. It minimizes the squared error, weighted by each column's importance.
class GroupFit {
 public:
  GroupFit(const float (&values)[kGroup][kLanes], const float* importance, int count)
      : count_(count) {
    float total = 1e-30f;
    for (int i = 0; i < count; ++i) total += importance[i];
    F32 mean = splat(0.0f);
    for (int i = 0; i < count; ++i) {
      // Every column keeps a small weight: one that the calibration text never activated may matter
      // on other text.
      shares_[i] = importance[i] / total + 1e-4f;
      total_share_ += shares_[i];
      mean = fma(load(values[i]), splat(shares_[i]), mean);
    }
    mean_ = mean / total_share_;
    for (int i = 0; i < count; ++i) centred_[i] = load(values[i]) - mean_;
  }

  // Tries grids of 16 levels that clip or overshoot either end of the range, then refines the best.
  void search() {
    constexpr float kStep = 1.0f / 72;
    F32 low = centred_[0], high = low;
    for (int i = 1; i < count_; ++i) {
      low = where_greater(low, centred_[i], centred_[i], low);
      high = max(high, centred_[i]);
    }
    const F32 range = high - low;
    scale = range / 15.0f;
    offset = low;
    for (int from = -5; from <= 6; ++from) {
      for (int to = -5; to <= 6; ++to) {
        consider(range * ((1 - kStep * static_cast<float>(from + to)) / 15),
                 low + range * (kStep * static_cast<float>(from)));
      }
    }
    for (int round = 0; round < 3; ++round) consider(scale, offset);
    offset = offset + mean_;
  }

  FW_INLINE static F32 inverse_of(const F32& step) {
    return where_greater(step, splat(1e-30f), splat(1.0f) / step, splat(0.0f));
  }
  FW_INLINE static F32 code_of(const F32& x, const F32& start, const F32& inverse) {
    return clamp((x - start) * inverse, 0, 15) + kRounder - kRounder;
  }

  F32 scale, offset;

 private:
  // Rounds the weights onto a grid, and fits a least-squares line through the resulting codes. A
  // row keeps that line if it explains more variance than its best so far.
  void consider(F32 step, F32 start) {
    const F32 inverse = inverse_of(step);
    F32 codes = splat(0.0f), squares = codes, products = codes;
    for (int i = 0; i < count_; ++i) {
      const F32 code = code_of(centred_[i], start, inverse) - 8.0f, weighted = code * shares_[i];
      codes = codes + weighted;
      squares = fma(weighted, code, squares);
      products = fma(weighted, centred_[i], products);
    }
    const F32 mean_code = codes / total_share_, variance = squares - codes * mean_code;
    const F32 slope = where_greater(variance, splat(1e-4f), products / variance, splat(0.0f));
    const F32 explained = slope * products;
    scale = where_greater(explained, explained_, slope, scale);
    offset = where_greater(explained, explained_, slope * (mean_code + 8.0f) * -1.0f, offset);
    explained_ = max(explained, explained_);
  }

  const int count_;
  float shares_[kGroup], total_share_ = 0;
  F32 centred_[kGroup], mean_, explained_ = splat(0.0f);
};

template <class Type>
bool pack_q4(const FloatRows& rows, uint8_t* panel) {
  for (int first = 0; first < rows.columns; first += kGroup) {
    const int count = lesser(kGroup, rows.columns - first);
    float values[kGroup][kLanes] = {};
    for (int lane = 0; lane < rows.count; ++lane) {
      for (int column = 0; column < count; column += kLanes) {
        const size_t at = static_cast<size_t>(lane) * rows.columns + first + column;
        const F32 some = read_floats<Type>(rows.data + at * Type::kItemBytes, count - column);
        if (!(largest_magnitude(some, some) < 30000)) return false;
        float lanes[kLanes];
        store(lanes, some);
        for (int i = 0; i < kLanes; ++i) values[column + i][lane] = lanes[i];
      }
    }
    GroupFit fit(values, rows.importance + first, count);
    fit.search();

    // Round against the scale and offset as they are stored.
    uint8_t* header = panel + OffsetLayout<4>::header_at(first / kGroup);
    store_f16(header, fit.scale);
    store_f16(header + 32, fit.offset);
    const F32 inverse = GroupFit::inverse_of(load_f16(header)), offset = load_f16(header + 32);
    for (int pair = 0; pair < kGroup / 8; ++pair) {
      U32 word{};
      for (int i = 0; i < 8; ++i) {
        const F32 code = GroupFit::code_of(load(values[pair * 8 + i]), offset, inverse);
        word = word | as<U32>(round_to_int(code)) << (i % 4 * 8 + i / 4 * 4);
      }
      std::memcpy(panel + OffsetLayout<4>::codes_at(first / kGroup) + pair * 64, &word, 64);
    }
  }
  return true;
}

// Packs up to sixteen rows into one panel. `layout` is q8, q4_offset or the rows' own float type.
inline bool pack_panel(const FloatRows& rows, Layout layout, uint8_t* out) {
  std::memset(out, 0, panel_bytes(layout, rows.columns));
  return with_layout(rows.type, [&]<class Type>() {
    if constexpr (!Type::kQuantized) {
      if (layout == Layout::q4_offset) return pack_q4<Type>(rows, out);
      const auto pack = layout == Layout::q8 ? pack_q8_row<Type> : pack_float_row<Type>;
      for (int lane = 0; lane < rows.count; ++lane) {
        const uint8_t* row = rows.data + lane * Type::kItemBytes * rows.columns;
        if (!pack(row, rows.columns, lane, out)) return false;
      }
    }
    return !Type::kQuantized;
  });
}

}  // namespace firstword::FW_ISA

// Computes out = x W^T + bias. W is stored in panels of sixteen rows (see layouts.h), which
// tiles.h multiplies by few rows of x, and unpacked.h by many.
//
// Each output is one lane's sum over the columns from first to last, whatever the tile's shape, so
// neither batching nor threading can change it.
#pragma once

#include "kernels/unpacked.h"

namespace firstword::FW_ISA {

// Whether unpacking can pay. Bytes need none, and scalar code is the plain form of the others.
template <class L>
constexpr bool unpacks() {
  if constexpr (L::kQuantized) return L::kStoredBits < 8 && kRegLanes > 1;
  return false;
}

// Multiplies every input row by a few panels, which stay in cache, before it moves to the next few.
template <class L>
void matmul_in(const Matmul& op, Range panels, Range rows) {
  constexpr int kRows = L::kQuantized ? kDotRows : kFloatRows;
  constexpr int kPanels = (L::kQuantized ? kDotAccumulators : kFloatAccumulators) / kRows;
  const int count = rows.end - rows.begin, tiles = (count + kRows - 1) / kRows;
  // A single input row is bound by memory bandwidth. A core gets the most of that from two long
  // sequential streams, and the next most from one. Neighbouring panels would make short streams.
  if constexpr (kRegLanes > 1) {
    if (const int half = (panels.end - panels.begin) / 2; count == 1 && half > 1) {
      for (int i = 0; i < half; ++i) two_streams_tile<L>(op, panels.begin + i, half, rows.begin);
      panels.begin += 2 * half;
    }
  }
  for (int panel = panels.begin; panel < panels.end;) {
    const bool wide = count > 1 && panel + kPanels <= panels.end;
    if constexpr (unpacks<L>()) {
      if (wide && count >= kLeastUnpackedRows<L>) {
        const int bands = (count + kMostUnpackedRows - 1) / kMostUnpackedRows;
        for (int band = 0; band < bands; ++band) {
          const int first = rows.begin + count * band / bands;
          multiply_unpacked<L>(op, panel, {first, rows.begin + count * (band + 1) / bands});
        }
        panel += kPanels;
        continue;
      }
    }
    const bool more = panel + kPanels < panels.end;
    for (int index = 0, row = rows.begin; index < tiles; ++index) {
      // Rows are spread evenly over the tiles: 8 rows go as 4 + 4, not 6 + 2.
      const int height = (rows.end - row) / (tiles - index);
      with_constant<kRows>(height, [&]<int kHeight>() FW_LAMBDA {
        (wide ? tile<L, kPanels, kHeight> : tile<L, 1, kHeight>)(op, panel, row,
                                                                 {index, more ? tiles : 1});
      });
      row += height;
    }
    panel += wide ? kPanels : 1;
  }
}

inline void matmul(const Matmul& op, Range panels, Range rows) {
  with_layout(op.matrix.layout, [&]<class L>() { matmul_in<L>(op, panels, rows); });
}

}  // namespace firstword::FW_ISA

// Computes out = x W^T + bias. W is stored in panels of sixteen rows (see layouts.h), which
// tiles.h multiplies by few rows of x, and unpacked.h by many.
//
// Each output is one lane's sum over the columns from first to last, whatever the tile's shape, so
// neither batching nor threading can change it.
#pragma once

#include "kernels/unpacked.h"

namespace firstword::FW_ISA {

// One or two rows are bound by memory bandwidth. Most CPUs get more of that from several long
// sequential streams than from one, and neighbouring panels would make short streams. The panels
// that are left over go in fewer streams.
template <class L, int kStreams, int kRows>
void multiply_in_streams(const Matmul& op, Range panels, int row, ReadPattern pattern) {
  const int length = kStreams <= pattern.streams ? (panels.end - panels.begin) / kStreams : 0;
  const size_t ahead = pattern.prefetch_bytes / kStreams;
  for (int i = 0; i < length; ++i) {
    tile<L, kStreams, kRows>(op, in_streams(op.matrix, panels.begin + i, length, ahead), row,
                             {0, 1});
  }
  if constexpr (kStreams > 1) {
    panels.begin += kStreams * length;
    multiply_in_streams<L, kStreams / 2, kRows>(op, panels, row, pattern);
  }
}

// Multiplies every input row by a few panels, which stay in cache, before it moves to the next few.
template <class L>
void matmul_in(const Matmul& op, Range panels, Range rows, ReadPattern pattern) {
  constexpr int kRows = L::kQuantized ? kDotRows : kFloatRows;
  constexpr int kPanels = (L::kQuantized ? kDotAccumulators : kFloatAccumulators) / kRows;
  const int count = rows.end - rows.begin, tiles = (count + kRows - 1) / kRows;
  if constexpr (kRegLanes > 1) {
    if (count == 1) return multiply_in_streams<L, 4, 1>(op, panels, rows.begin, pattern);
    if (count == 2) return multiply_in_streams<L, 2, 2>(op, panels, rows.begin, pattern);
  }
  if constexpr (unpacks<L>()) panels.begin = multiply_many_rows<L>(op, panels, rows);
  for (int panel = panels.begin; panel < panels.end;) {
    const bool wide = panel + kPanels <= panels.end, more = panel + kPanels < panels.end;
    const Panels own = neighbours(op.matrix, panel, wide ? kPanels : 1);
    for (int index = 0, row = rows.begin; index < tiles; ++index) {
      // Rows are spread evenly over the tiles: 8 rows go as 4 + 4, not 6 + 2.
      const int height = (rows.end - row) / (tiles - index);
      with_constant<kRows>(height, [&]<int kHeight>() FW_LAMBDA {
        (wide ? tile<L, kPanels, kHeight> : tile<L, 1, kHeight>)(op, own, row,
                                                                 {index, more ? tiles : 1});
      });
      row += height;
    }
    panel += wide ? kPanels : 1;
  }
}

inline void matmul(const Matmul& op, Range panels, Range rows, ReadPattern pattern) {
  with_layout(op.matrix.layout, [&]<class L>() { matmul_in<L>(op, panels, rows, pattern); });
}

}  // namespace firstword::FW_ISA

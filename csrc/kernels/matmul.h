// Computes out = x W^T + bias. W is stored in panels of sixteen rows (see layouts.h), and a tile
// multiplies a few panels by a few rows of x in registers.
//
// Each output is one lane's sum over the columns from first to last, whatever the tile's shape, so
// neither batching nor threading can change it.
#pragma once

#include "kernels/layouts.h"

namespace firstword::FW_ISA {

// Prefetching this far ahead of a streaming read covers the latency of memory.
constexpr size_t kPrefetchBytes = 3072;

// The address is computed as an integer, because it may lie past the end of the array, where
// pointer arithmetic is undefined.
template <int kLocality = 3>
FW_INLINE void prefetch(const uint8_t* base, size_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

FW_INLINE void prefetch_to_l2(const uint8_t* base, size_t offset) { prefetch<2>(base, offset); }

// Returns the offset to prefetch while a tile reads `offset` in one of its kPanels panels. Near the
// end of a panel, it moves on to the panel that takes this one's place in the next tile.
template <int kPanels>
FW_INLINE size_t ahead_of(size_t offset, size_t panel_bytes) {
  const size_t ahead = offset + kPrefetchBytes;
  return ahead < panel_bytes ? ahead : ahead + (kPanels - 1) * panel_bytes;
}

// When several tiles use the same panels, the first would wait for memory and the others would
// leave it idle. So each of the `count` tiles prefetches its share of the next panels.
struct Share {
  int index, count;
};

// Stores the sums of a matrix's last panel, if that has fewer than sixteen rows. Inlining this rare
// case into every tile would take much of the time to compile them.
__attribute__((noinline)) inline void store_short(const Matmul& op, int first, int row, F32 sums) {
  const int count = op.matrix.rows - first;
  store(row_of(op.out, row) + first, op.bias ? sums + load(op.bias + first, count) : sums, count);
}

template <int kPanels, int kRows>
FW_INLINE void store_tile(const Matmul& op, int panel, int row, F32 (&sums)[kPanels][kRows]) {
  FW_UNROLL for (int p = 0; p < kPanels; ++p) {
    const int first = (panel + p) * kLanes;
    if (p == kPanels - 1 && first + kLanes > op.matrix.rows) {
      FW_UNROLL for (int r = 0; r < kRows; ++r) store_short(op, first, row + r, sums[p][r]);
      return;
    }
    if (op.bias) {
      const F32 bias = load(op.bias + first);
      FW_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r] = sums[p][r] + bias;
    }
    FW_UNROLL for (int r = 0; r < kRows; ++r) store(row_of(op.out, row + r) + first, sums[p][r]);
  }
}

template <class L, int kPanels, int kRows>
FW_INLINE void float_tile(const Matmul& op, int panel, int row) {
  const size_t panel_bytes = op.matrix.panel_bytes;
  const uint8_t *panels = op.matrix.data + panel * panel_bytes, *column = panels;
  const float* x = row_of(op.x, row);
  const size_t stride = op.x.stride;
  F32 sums[kPanels][kRows] = {};
  const auto add_column = [&](size_t index) FW_LAMBDA {
    F32 weights[kPanels];
    FW_UNROLL for (int p = 0; p < kPanels; ++p) {
      weights[p] = L::read(column + p * panel_bytes + index * L::kColumnBytes);
    }
    FW_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 input = splat(x[r * stride + index]);
      FW_UNROLL for (int p = 0; p < kPanels; ++p) sums[p][r] = fma(weights[p], input, sums[p][r]);
    }
  };
  constexpr int kRun = 64 / L::kColumnBytes;  // This many columns fill one cache line.
  int left = op.matrix.columns;
  for (; left >= kRun; left -= kRun, x += kRun, column += 64) {
    FW_UNROLL for (int p = 0; p < kPanels; ++p)
        prefetch(panels + p * panel_bytes, ahead_of<kPanels>(column - panels, panel_bytes));
    FW_UNROLL for (int index = 0; index < kRun; ++index) add_column(index);
  }
  if (left) add_column(0);
  store_tile(op, panel, row, sums);
}

// Returns -128 * sum(activation codes) for a group, or for one half of it in a layout with two
// scales to a group.
template <class L>
FW_INLINE int32_t full_bias_of(const Group& x, int part) {
  return L::kScalesPerGroup == 1 ? x.bias : part == 0 ? x.first_bias : x.bias - x.first_bias;
}

// Returns the zero point's term, -2^(bits-1) * sum(activation codes), for that part.
template <class L>
FW_INLINE int32_t bias_of(const Group& x, int part) {
  return L::kHasOffsets ? 0 : full_bias_of<L>(x, part) >> (8 - L::kBits);
}

// Returns the sum of that part's activations, by which its offset is multiplied.
template <class L>
FW_INLINE float activation_sum(const Group& x, int part) {
  if constexpr (L::kScalesPerGroup == 1) return x.sum;
  return x.scale * static_cast<float>(-full_bias_of<L>(x, part) >> 7);
}

// Takes the exact integer dot products of weight and activation codes over one part of a group. A
// quad is four columns of codes.
template <class L, int kPanels, int kRows>
FW_INLINE void multiply_codes(const Matmul& op, const uint8_t* panels, const Group* x, size_t group,
                              int part, I32 (&dots)[kPanels][kRows]) {
  using GroupDot = Dot<L::kBits>;
  constexpr int kQuads = kGroup / 4 / L::kScalesPerGroup;
  constexpr int kRunQuads = lesser(kQuads, GroupDot::kMostQuads);
  const size_t panel_bytes = op.matrix.panel_bytes, groups = op.groups.width;
  const uint8_t *header = panels + L::header_at(group), *codes = panels + L::codes_at(group);
  FW_UNROLL for (int first = 0; first < kQuads; first += kRunQuads) {
    const auto bias = [&](int r) FW_LAMBDA { return first ? 0 : bias_of<L>(x[r * groups], part); };
    I32 runs[kPanels][kRows];
    FW_UNROLL for (int r = 0; r < kRows; ++r) {
      FW_UNROLL for (int p = 0; p < kPanels; ++p) runs[p][r] = GroupDot::start(bias(r));
    }
    FW_UNROLL for (int i = 0; i < kRunQuads; ++i) {
      const int quad = part * kQuads + first + i;
      typename GroupDot::Weights weights[kPanels];
      FW_UNROLL for (int p = 0; p < kPanels; ++p) {
        const size_t at = p * panel_bytes;
        weights[p] = GroupDot::prepare(L::quad(header + at, codes + at, quad));
      }
      FW_UNROLL for (int r = 0; r < kRows; ++r) {
        FW_UNROLL for (int p = 0; p < kPanels; ++p) {
          runs[p][r] = GroupDot::add(runs[p][r], weights[p], x[r * groups].codes + 4 * quad);
        }
      }
    }
    FW_UNROLL for (int p = 0; p < kPanels; ++p) {
      FW_UNROLL for (int r = 0; r < kRows; ++r) {
        const I32 run = GroupDot::finish(runs[p][r], bias(r));
        dots[p][r] = first ? dots[p][r] + run : run;
      }
    }
  }
}

// For each part of each group of 32 columns, adds the dot product of the codes times both scales to
// the fp32 sum, and then the offset times the sum of the activations.
template <class L, int kPanels, int kRows>
FW_INLINE void quantized_tile(const Matmul& op, int panel, int row, Share share) {
  const size_t panel_bytes = op.matrix.panel_bytes, groups = op.groups.width;
  const uint8_t* panels = op.matrix.data + panel * panel_bytes;
  const Group* x = row_of(op.groups, row);
  F32 sums[kPanels][kRows] = {};
  const size_t share_bytes = (kPanels * L::kGroupBytes / share.count + 63) / 64 * 64;
  size_t next = kPanels * panel_bytes + share.index * groups * share_bytes;
  if (next >= 2 * kPanels * panel_bytes) share.count = 1;
  for (size_t group = 0; group < groups; ++group, ++x) {
    const size_t ahead = ahead_of<kPanels>(group * L::kGroupBytes, panel_bytes);
    FW_UNROLL for (size_t line = 0; line < L::kGroupBytes; line += 64) {
      FW_UNROLL for (int p = 0; p < kPanels; ++p) {
        prefetch(panels + p * panel_bytes, ahead + line);
      }
    }
    if (share.count > 1) {
      for (const size_t end = next + share_bytes; next < end; next += 64)
        prefetch_to_l2(panels, next);
    }
    FW_UNROLL for (int part = 0; part < L::kScalesPerGroup; ++part) {
      I32 dots[kPanels][kRows];
      multiply_codes<L>(op, panels, x, group, part, dots);
      FW_UNROLL for (int p = 0; p < kPanels; ++p) {
        const F32 scales = L::scales(panels + p * panel_bytes, group, part);
        FW_UNROLL for (int r = 0; r < kRows; ++r) {
          sums[p][r] = fma(to_float(dots[p][r]), scales * splat(x[r * groups].scale), sums[p][r]);
        }
      }
      if constexpr (L::kHasOffsets) {
        FW_UNROLL for (int p = 0; p < kPanels; ++p) {
          const F32 offsets = L::offsets(panels + p * panel_bytes, group, part);
          FW_UNROLL for (int r = 0; r < kRows; ++r) {
            sums[p][r] = fma(offsets, splat(activation_sum<L>(x[r * groups], part)), sums[p][r]);
          }
        }
      }
    }
  }
  store_tile(op, panel, row, sums);
}

template <class L, int kPanels, int kRows>
void tile(const Matmul& op, int panel, int row, Share share) {
  if constexpr (L::kQuantized) {
    quantized_tile<L, kPanels, kRows>(op, panel, row, share);
  } else {
    float_tile<L, kPanels, kRows>(op, panel, row);
  }
}

// Multiplies every input row by a few panels, which stay in cache, before it moves to the next few.
template <class L>
void matmul_in(const Matmul& op, Range panels, Range rows) {
  constexpr int kRows = L::kQuantized ? kDotRows : kFloatRows;
  constexpr int kPanels = (L::kQuantized ? kDotAccumulators : kFloatAccumulators) / kRows;
  const int count = rows.end - rows.begin, tiles = (count + kRows - 1) / kRows;
  for (int panel = panels.begin; panel < panels.end;) {
    // A single input row is bound by memory bandwidth, which is highest for one sequential stream.
    // So it takes one panel at a time.
    const bool wide = count > 1 && panel + kPanels <= panels.end;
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

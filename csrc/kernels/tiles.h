// The tiles of a product. Each multiplies a few panels of W by a few rows of x in registers, and
// reads its weights as they are packed.
#pragma once

#include "kernels/group_product.h"

namespace firstword::FW_ISA {

// Prefetching this far ahead of a streaming read covers the latency of memory.
constexpr size_t kPrefetchBytes = 3072;
// In each of two streams, a short distance is best on Zen 3. The later cores that have AVX-512 read
// so much faster that they need the whole distance.
constexpr size_t kTwoStreamsPrefetchBytes = kRegLanes == 16 ? kPrefetchBytes : 1024;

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
template <int kPanels, bool kInStreams>
FW_INLINE size_t ahead_of(size_t offset, size_t panel_bytes) {
  if constexpr (kInStreams) return offset + kTwoStreamsPrefetchBytes;
  const size_t ahead = offset + kPrefetchBytes;
  return ahead < panel_bytes ? ahead : ahead + (kPanels - 1) * panel_bytes;
}

// When several tiles use the same panels, the first would wait for memory and the others would
// leave it idle. So each of the `count` tiles prefetches its share of the next panels.
struct Share {
  int index, count;
};

// Stores the sums of a matrix's last panel, if that has fewer than sixteen rows. Inlining this rare
// case into every tile would take much of the time to compile them. It takes all the rows in one
// call, because GCC keeps sums that must outlive a call on the stack, even in the tile's loop.
__attribute__((noinline)) inline void store_short(const Matmul& op, int first, Range rows,
                                                  const F32* sums) {
  const int count = op.matrix.rows - first;
  for (int row = rows.begin; row < rows.end; ++row, ++sums) {
    const F32 out = op.bias ? *sums + load(op.bias + first, count) : *sums;
    store(row_of(op.out, row) + first, out, count);
  }
}

template <int kPanels, int kRows>
FW_INLINE void store_tile(const Matmul& op, int panel, int row, F32 (&sums)[kPanels][kRows]) {
  FW_UNROLL for (int p = 0; p < kPanels; ++p) {
    const int first = (panel + p) * kLanes;
    if (p == kPanels - 1 && first + kLanes > op.matrix.rows) {
      F32 copies[kRows];
      FW_UNROLL for (int r = 0; r < kRows; ++r) copies[r] = sums[p][r];
      return store_short(op, first, {row, row + kRows}, copies);
    }
    if (op.bias) {
      const F32 bias = load(op.bias + first);
      FW_UNROLL for (int r = 0; r < kRows; ++r) sums[p][r] = sums[p][r] + bias;
    }
    FW_UNROLL for (int r = 0; r < kRows; ++r) store(row_of(op.out, row + r) + first, sums[p][r]);
  }
}

// These two add to `sums`. A tile's panels lie `panel_bytes` apart. They are neighbours, unless
// each is the next piece of a stream of its own.
template <class L, bool kInStreams, int kPanels, int kRows>
  requires(!L::kQuantized)
FW_INLINE void add_tile(const Matmul& op, int panel, size_t panel_bytes, int row, Share,
                        F32 (&sums)[kPanels][kRows]) {
  const uint8_t *panels = op.matrix.data + panel * op.matrix.panel_bytes, *column = panels;
  const float* x = row_of(op.x, row);
  const size_t stride = op.x.stride;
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
    FW_UNROLL for (int p = 0; p < kPanels; ++p) prefetch(
        panels + p * panel_bytes, ahead_of<kPanels, kInStreams>(column - panels, panel_bytes));
    FW_UNROLL for (int index = 0; index < kRun; ++index) add_column(index);
  }
  if (left) add_column(0);
}

template <class L, bool kInStreams, int kPanels, int kRows>
  requires(L::kQuantized)
FW_INLINE void add_tile(const Matmul& op, int panel, size_t panel_bytes, int row, Share share,
                        F32 (&sums)[kPanels][kRows]) {
  const size_t groups = op.groups.width;
  const uint8_t* panels = op.matrix.data + panel * op.matrix.panel_bytes;
  const Group* x = row_of(op.groups, row);
  const size_t share_bytes = (kPanels * L::kGroupBytes / share.count + 63) / 64 * 64;
  size_t next = kPanels * panel_bytes + share.index * groups * share_bytes;
  if (next >= 2 * kPanels * panel_bytes) share.count = 1;
  for (size_t first = 0; first < groups; first += L::kBundleGroups) {
    const uint8_t* header = panels + L::header_at(first);
    Factors<FormatOf<L>, kPanels> factors[L::kBundleGroups];
    read_factors<L>(header, panel_bytes, factors);
    const size_t count = lesser(L::kBundleGroups, groups - first);
    const auto multiply_group = [&](size_t i) FW_LAMBDA {
      const uint8_t* codes = header + L::codes_at(0) + i * L::kCodeBytes;
      const size_t ahead = ahead_of<kPanels, kInStreams>((first + i) * L::kGroupBytes, panel_bytes);
      FW_UNROLL for (size_t line = 0; line < L::kGroupBytes; line += 64) {
        FW_UNROLL for (int p = 0; p < kPanels; ++p)
            prefetch(panels + p * panel_bytes, ahead + line);
      }
      if (kRows > 1 && share.count > 1) {
        for (const size_t end = next + share_bytes; next < end; next += 64) {
          prefetch_to_l2(panels, next);
        }
      }
      const auto quad = [&](int p, int index) FW_LAMBDA {
        const size_t at = p * panel_bytes;
        return Dot<L::kBits>::prepare(L::quad(header + at, codes + at, index));
      };
      add_group(quad, factors[i], x++, op.groups.stride, sums);
    };
    if constexpr (L::kBundleGroups == 2) {  // Unrolled, so short a bundle keeps its scales at hand.
      multiply_group(0);
      if (count > 1) multiply_group(1);
    } else {
      for (size_t i = 0; i < count; ++i) multiply_group(i);
    }
  }
}

// Takes one row through two panels that are `apart` panels from each other.
template <class L>
void two_streams_tile(const Matmul& op, int panel, int apart, int row) {
  F32 sums[2][1] = {};
  add_tile<L, true>(op, panel, apart * op.matrix.panel_bytes, row, {0, 1}, sums);
  FW_UNROLL for (int p = 0; p < 2; ++p) {
    F32 own[1][1] = {{sums[p][0]}};
    store_tile(op, panel + p * apart, row, own);
  }
}

template <class L, int kPanels, int kRows>
void tile(const Matmul& op, int panel, int row, Share share) {
  F32 sums[kPanels][kRows] = {};
  add_tile<L, false>(op, panel, op.matrix.panel_bytes, row, share, sums);
  store_tile(op, panel, row, sums);
}

}  // namespace firstword::FW_ISA

// The tiles of a product. Each multiplies a few panels of W by a few rows of x in registers, and
// reads its weights as they are packed.
#pragma once

#include "kernels/group_product.h"

namespace firstword::FW_ISA {

// Prefetching this far ahead in neighbouring panels covers the latency of memory.
constexpr size_t kPrefetchBytes = 3072;

// The address is computed as an integer, because it may lie past the end of the array, where
// pointer arithmetic is undefined.
template <int kLocality = 3>
FW_INLINE void prefetch(const uint8_t* base, size_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
}

FW_INLINE void prefetch_to_l2(const uint8_t* base, size_t offset) { prefetch<2>(base, offset); }

// Where a tile's panels lie, and how it prefetches them.
struct Panels {
  int first, step;        // They are first, first + step, and so on.
  const uint8_t* data;    // of the first
  size_t apart;           // the bytes from one to the next
  size_t prefetch_bytes;  // how far ahead, in each of them
  size_t jump;            // the bytes from a panel's end to its successor in the next tile

  // Returns how far ahead to prefetch, while the tile reads `offset` in each panel.
  FW_INLINE size_t distance_at(size_t offset) const {
    return offset + prefetch_bytes < apart ? prefetch_bytes : prefetch_bytes + jump;
  }
};

FW_INLINE Panels neighbours(const Matrix& matrix, int first, int count) {
  const size_t bytes = matrix.panel_bytes;
  return {first, 1, matrix.data + first * bytes, bytes, kPrefetchBytes, (count - 1) * bytes};
}

// Gives one panel from each of several streams, which are `length` panels long.
FW_INLINE Panels in_streams(const Matrix& matrix, int first, int length, size_t prefetch_bytes) {
  const size_t bytes = matrix.panel_bytes;
  return {first, length, matrix.data + first * bytes, length * bytes, prefetch_bytes, 0};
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
FW_INLINE void store_tile(const Matmul& op, int panel, int step, int row,
                          F32 (&sums)[kPanels][kRows]) {
  FW_UNROLL for (int p = 0; p < kPanels; ++p) {
    const int first = (panel + p * step) * kLanes;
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

// These two add to `sums`.
template <class L, int kPanels, int kRows>
  requires(!L::kQuantized)
FW_INLINE void add_tile(const Matmul& op, const Panels panels, int row, Share,
                        F32 (&sums)[kPanels][kRows]) {
  const uint8_t* column = panels.data;
  const float* x = row_of(op.x, row);
  const size_t stride = op.x.stride;
  const auto add_column = [&](size_t index) FW_LAMBDA {
    F32 weights[kPanels];
    FW_UNROLL for (int p = 0; p < kPanels; ++p) {
      weights[p] = L::read(column + p * panels.apart + index * L::kColumnBytes);
    }
    FW_UNROLL for (int r = 0; r < kRows; ++r) {
      const F32 input = splat(x[r * stride + index]);
      FW_UNROLL for (int p = 0; p < kPanels; ++p) sums[p][r] = fma(weights[p], input, sums[p][r]);
    }
  };
  constexpr int kRun = 64 / L::kColumnBytes;  // This many columns fill one cache line.
  int left = op.matrix.columns;
  for (; left >= kRun; left -= kRun, x += kRun, column += 64) {
    const size_t distance = panels.distance_at(column - panels.data);
    FW_UNROLL for (int p = 0; p < kPanels; ++p) prefetch(column + p * panels.apart, distance);
    FW_UNROLL for (int index = 0; index < kRun; ++index) add_column(index);
  }
  if (left) add_column(0);
}

template <class L, int kPanels, int kRows>
  requires(L::kQuantized)
FW_INLINE void add_tile(const Matmul& op, const Panels panels, int row, Share share,
                        F32 (&sums)[kPanels][kRows]) {
  const size_t groups = op.groups.width;
  const Group* x = row_of(op.groups, row);
  const size_t share_bytes = (kPanels * L::kGroupBytes / share.count + 63) / 64 * 64;
  size_t next = kPanels * panels.apart + share.index * groups * share_bytes;
  if (next >= 2 * kPanels * panels.apart) share.count = 1;
  for (size_t first = 0; first < groups; first += L::kBundleGroups) {
    const uint8_t* header = panels.data + L::header_at(first);
    // Each line's prefetch stands beside its read. In bursts, they would hold up the arithmetic.
    const size_t distance = panels.distance_at(L::header_at(first) + L::kBundleBytes / 2);
    FW_UNROLL for (size_t line = 0; line < L::kHeaderBytes; line += 64) {
      FW_UNROLL for (int p = 0; p < kPanels; ++p) {
        prefetch(header + p * panels.apart + line, distance);
      }
    }
    Factors<FormatOf<L>, kPanels> factors[L::kBundleGroups];
    read_factors<L>(header, panels.apart, factors);
    const size_t count = lesser(L::kBundleGroups, groups - first);
    const auto multiply_group = [&](size_t i) FW_LAMBDA {
      const uint8_t* codes = header + L::kHeaderBytes + i * L::kCodeBytes;
      if (kRows > 1 && share.count > 1) {
        for (const size_t end = next + share_bytes; next < end; next += 64) {
          prefetch_to_l2(panels.data, next);
        }
      }
      const auto quad = [&](int p, int index) FW_LAMBDA {
        const size_t at = p * panels.apart;
        if (const int bit = index * L::kStoredBits; bit % 8 < L::kStoredBits) {
          prefetch(codes + at + bit / 8 * 64, distance);
        }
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

template <class L, int kPanels, int kRows>
__attribute__((noinline)) void tile(const Matmul& op, const Panels& panels, int row, Share share) {
  F32 sums[kPanels][kRows] = {};
  add_tile<L>(op, panels, row, share, sums);
  store_tile(op, panels.first, panels.step, row, sums);
}

}  // namespace firstword::FW_ISA

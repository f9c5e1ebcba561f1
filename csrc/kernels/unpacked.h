// Products with many rows. Unpacking weights can take a third of a tile's time, so here a run of
// groups is unpacked once, into the L1 cache, and all the tiles read it from there.
#pragma once

#include "kernels/tiles.h"

namespace firstword::FW_ISA {

constexpr size_t kUnpackedBytes = 16 << 10;  // of codes; their scales come on top
constexpr int kUnpackedPanels = kDotAccumulators / kDotRows;
constexpr int kMostUnpackedRows = 132;

// Gives the fewest rows that repay unpacking. Nibbles are so cheap to unpack that they need more.
// From either count on, tiles of the two greatest heights can make up any number of rows.
template <class L>
constexpr int kLeastUnpackedRows = (L::kBits == 4 ? 6 : greater(3, kDotRows - 2)) * kDotRows;

template <class F>
struct Unpacked {
  using Weights = typename Dot<F::kBits>::Weights;
  static constexpr int kGroups = kUnpackedBytes / (kGroup / 4 * kUnpackedPanels * sizeof(Weights));
  static_assert(kGroups % 8 == 0, "A run must hold whole bundles.");

  Factors<F, kUnpackedPanels> factors[kGroups];
  Weights quads[kGroups][kGroup / 4][kUnpackedPanels];
};

template <class L>
FW_INLINE void unpack(const uint8_t* panels, size_t panel_bytes, Range groups,
                      Unpacked<FormatOf<L>>& out) {
  for (int first = groups.begin; first < groups.end; first += L::kBundleGroups) {
    read_factors<L>(panels + L::header_at(first), panel_bytes, out.factors + first - groups.begin);
  }
  for (int group = groups.begin; group < groups.end; ++group) {
    FW_UNROLL for (int p = 0; p < kUnpackedPanels; ++p) {
      const uint8_t* panel = panels + p * panel_bytes;
      FW_UNROLL for (int index = 0; index < kGroup / 4; ++index) {
        const U32 codes = L::quad(panel + L::header_at(group), panel + L::codes_at(group), index);
        out.quads[group - groups.begin][index][p] = Dot<L::kBits>::prepare(codes);
      }
    }
  }
}

// Adds these groups' terms to the sums in `carried`, which is [row][panel].
template <class F, int kRows>
__attribute__((noinline)) void unpacked_tile(const Unpacked<F>& weights, const Group* x,
                                             size_t stride, int groups,
                                             F32 (*carried)[kUnpackedPanels]) {
  F32 sums[kUnpackedPanels][kRows];
  FW_UNROLL for (int r = 0; r < kRows; ++r) {
    FW_UNROLL for (int p = 0; p < kUnpackedPanels; ++p) sums[p][r] = carried[r][p];
  }
  for (int group = 0; group < groups; ++group, ++x) {
    // The next tile's rows are too short for the hardware to see them coming.
    FW_UNROLL for (int r = kRows; r < 2 * kRows; ++r) {
      prefetch(reinterpret_cast<const uint8_t*>(x), r * stride * sizeof(Group));
    }
    const auto quad = [&](int p, int index) FW_LAMBDA { return weights.quads[group][index][p]; };
    add_group(quad, weights.factors[group], x, stride, sums);
  }
  FW_UNROLL for (int r = 0; r < kRows; ++r) {
    FW_UNROLL for (int p = 0; p < kUnpackedPanels; ++p) carried[r][p] = sums[p][r];
  }
}

// Takes at most kMostUnpackedRows rows through kUnpackedPanels panels.
template <class L>
void multiply_unpacked(const Matmul& op, int panel, Range rows) {
  using F = FormatOf<L>;
  constexpr int kGroups = Unpacked<F>::kGroups;
  const size_t panel_bytes = op.matrix.panel_bytes;
  const uint8_t* panels = op.matrix.data + panel * panel_bytes;
  const int count = rows.end - rows.begin, tiles = (count + kDotRows - 1) / kDotRows;
  const int width = op.groups.width, short_tiles = tiles * kDotRows - count;
  constexpr size_t kRunBytes = kGroups * L::kGroupBytes;
  const size_t share_bytes = (kRunBytes / tiles + 63) / 64 * 64;
  Unpacked<F> weights;
  F32 sums[kMostUnpackedRows][kUnpackedPanels];
  std::memset(sums, 0, count * sizeof sums[0]);
  for (int first = 0; first < width; first += kGroups) {
    const int groups = lesser(kGroups, width - first);
    unpack<L>(panels, panel_bytes, {first, first + groups}, weights);
    // Each tile prefetches its share of the next run, which may be the first of the next panels.
    size_t next =
        first + groups < width ? L::header_at(first + groups) : kUnpackedPanels * panel_bytes;
    const size_t end = next + kRunBytes;
    for (int index = 0, row = 0; index < tiles; ++index) {
      for (const size_t stop = lesser(end, next + share_bytes); next < stop; next += 64) {
        FW_UNROLL for (int p = 0; p < kUnpackedPanels; ++p)
            prefetch_to_l2(panels, p * panel_bytes + next);
      }
      const bool is_short = index < short_tiles;
      (is_short ? unpacked_tile<F, kDotRows - 1>
                : unpacked_tile<F, kDotRows>)(weights, row_of(op.groups, rows.begin + row) + first,
                                              op.groups.stride, groups, sums + row);
      row += kDotRows - is_short;
    }
  }
  for (int row = 0; row < count; ++row) {
    F32 own[kUnpackedPanels][1];
    FW_UNROLL for (int p = 0; p < kUnpackedPanels; ++p) own[p][0] = sums[row][p];
    store_tile(op, panel, rows.begin + row, own);
  }
}

}  // namespace firstword::FW_ISA

// Products with many rows. Unpacking weights can take a third of a tile's time, so here a run of
// groups is unpacked once, into the L1 cache, and all the tiles read it from there.
#pragma once

#include "kernels/tiles.h"
#include "kernels/winograd.h"

namespace firstword::FW_ISA {

constexpr size_t kUnpackedBytes = 16 << 10;  // of codes; their scales come on top
constexpr int kMostUnpackedRows = 132;

// A run of kGroups groups in kPanels panels, which tiles of up to kRows rows multiply.
template <class F>
struct Unpacked {
  using Weights = typename Dot<F::kBits>::Weights;
  static constexpr int kPanels = kDotAccumulators / kDotRows, kRows = kDotRows;
  static constexpr int kGroups = kUnpackedBytes / (kGroup / 4 * kPanels * sizeof(Weights));
  // The fewest rows that repay unpacking. More are needed where it saves little: for nibbles, and
  // beside the slower sums in words. From either count on, tiles of the two greatest heights can
  // make up any number of rows.
  static constexpr bool kSavesLittle = F::kBits == 4 || Dot<F::kBits>::kSumsInWords;
  static constexpr int kLeastRows = (kSavesLittle ? 6 : greater(3, kRows - 2)) * kRows;

  Factors<F, kPanels> factors[kGroups];
  Weights quads[kGroups][kGroup / 4][kPanels];

  // Stores one group of one panel. quad(index) gives four columns of its codes.
  FW_INLINE void set(int group, int panel, const auto& quad) {
    FW_UNROLL for (int index = 0; index < kGroup / 4; ++index) {
      quads[group][index][panel] = Dot<F::kBits>::prepare(quad(index));
    }
  }

  // Adds one group's terms to `sums`.
  template <int kHeight>
  FW_INLINE void add(int group, const Group* x, size_t stride,
                     F32 (&sums)[kPanels][kHeight]) const {
    const auto quad = [&](int p, int index) FW_LAMBDA { return quads[group][index][p]; };
    add_group(quad, factors[group], x, stride, sums);
  }
};

#ifdef FW_WORD_PRODUCTS
template <>
struct Unpacked<Format<8, 1, false>> : WinogradRun {};
constexpr int kMostBitsToUnpack = 8;
#else
constexpr int kMostBitsToUnpack = 7;  // Bytes are multiplied as they are stored.
#endif

// Whether unpacking can pay. Scalar code is the plain form of the others, and never unpacks.
template <class L>
constexpr bool unpacks() {
  if constexpr (L::kQuantized) return L::kStoredBits <= kMostBitsToUnpack && kRegLanes > 1;
  return false;
}

template <class L, class Run>
FW_INLINE void unpack(const uint8_t* panels, size_t panel_bytes, Range groups, Run& out) {
  static_assert(Run::kGroups % L::kBundleGroups == 0, "A run must hold whole bundles.");
  for (int first = groups.begin; first < groups.end; first += L::kBundleGroups) {
    read_factors<L>(panels + L::header_at(first), panel_bytes, out.factors + first - groups.begin);
  }
  for (int group = groups.begin; group < groups.end; ++group) {
    FW_UNROLL for (int p = 0; p < Run::kPanels; ++p) {
      const uint8_t* panel = panels + p * panel_bytes;
      out.set(group - groups.begin, p, [&](int index) FW_LAMBDA {
        return L::quad(panel + L::header_at(group), panel + L::codes_at(group), index);
      });
    }
  }
}

// Adds these groups' terms to the sums in `carried`, which is [row][panel].
template <class Run, int kRows>
__attribute__((noinline)) void unpacked_tile(const Run& weights, const Group* x, size_t stride,
                                             int groups, F32 (*carried)[Run::kPanels]) {
  F32 sums[Run::kPanels][kRows];
  FW_UNROLL for (int r = 0; r < kRows; ++r) {
    FW_UNROLL for (int p = 0; p < Run::kPanels; ++p) sums[p][r] = carried[r][p];
  }
  for (int group = 0; group < groups; ++group, ++x) {
    // The next tile's rows are too short for the hardware to see them coming.
    FW_UNROLL for (int r = kRows; r < 2 * kRows; ++r) {
      prefetch(reinterpret_cast<const uint8_t*>(x), r * stride * sizeof(Group));
    }
    weights.add(group, x, stride, sums);
  }
  FW_UNROLL for (int r = 0; r < kRows; ++r) {
    FW_UNROLL for (int p = 0; p < Run::kPanels; ++p) carried[r][p] = sums[p][r];
  }
}

// Takes at most kMostUnpackedRows rows through the panels of one run.
template <class L>
void multiply_unpacked(const Matmul& op, int panel, Range rows) {
  using Run = Unpacked<FormatOf<L>>;
  constexpr int kGroups = Run::kGroups, kPanels = Run::kPanels, kRows = Run::kRows;
  const size_t panel_bytes = op.matrix.panel_bytes;
  const uint8_t* panels = op.matrix.data + panel * panel_bytes;
  const int count = rows.end - rows.begin, tiles = (count + kRows - 1) / kRows;
  const int width = op.groups.width, short_tiles = tiles * kRows - count;
  constexpr size_t kRunBytes = kGroups * L::kGroupBytes;
  const size_t share_bytes = (kRunBytes / tiles + 63) / 64 * 64;
  Run weights;
  F32 sums[kMostUnpackedRows][kPanels];
  std::memset(sums, 0, count * sizeof sums[0]);
  for (int first = 0; first < width; first += kGroups) {
    const int groups = lesser(kGroups, width - first);
    unpack<L>(panels, panel_bytes, {first, first + groups}, weights);
    // Each tile prefetches its share of the next run, which may be the first of the next panels.
    size_t next = first + groups < width ? L::header_at(first + groups) : kPanels * panel_bytes;
    const size_t end = next + kRunBytes;
    for (int index = 0, row = 0; index < tiles; ++index) {
      for (const size_t stop = lesser(end, next + share_bytes); next < stop; next += 64) {
        FW_UNROLL for (int p = 0; p < kPanels; ++p) prefetch_to_l2(panels, p * panel_bytes + next);
      }
      const bool is_short = index < short_tiles;
      (is_short ? unpacked_tile<Run, kRows - 1>
                : unpacked_tile<Run, kRows>)(weights, row_of(op.groups, rows.begin + row) + first,
                                             op.groups.stride, groups, sums + row);
      row += kRows - is_short;
    }
  }
  for (int row = 0; row < count; ++row) {
    F32 own[kPanels][1];
    FW_UNROLL for (int p = 0; p < kPanels; ++p) own[p][0] = sums[row][p];
    store_tile(op, panel, 1, rows.begin + row, own);
  }
}

// Multiplies as many of the panels as unpacking suits, and returns the first of the others.
template <class L>
int multiply_many_rows(const Matmul& op, Range panels, Range rows) {
  using Run = Unpacked<FormatOf<L>>;
  const int count = rows.end - rows.begin;
  if (count < Run::kLeastRows) return panels.begin;
  const int bands = (count + kMostUnpackedRows - 1) / kMostUnpackedRows;
  for (; panels.begin + Run::kPanels <= panels.end; panels.begin += Run::kPanels) {
    for (int band = 0; band < bands; ++band) {
      const int first = rows.begin + count * band / bands;
      multiply_unpacked<L>(op, panels.begin, {first, rows.begin + count * (band + 1) / bands});
    }
  }
  return panels.begin;
}

}  // namespace firstword::FW_ISA

// How a product's block finds its tile, and streams the tile's columns through a ring of stages in
// shared memory. tiles.py chooses the sizes.
#pragma once

#include "layouts.cuh"

namespace firstword::cuda {

using Weights = Panel<Layout::LAYOUT, LINE_STRIDE>;

constexpr int kPanels = PANELS, kRows = ROWS;  // of a block
constexpr int kCopiers = COPIERS;              // the block's first threads
constexpr int kStages = STAGES, kSlices = SLICES;
constexpr int kSliceGroups = Weights::kQuantized ? 4 : 1, kStageGroups = kSlices * kSliceGroups;
constexpr int kStageColumns = kStageGroups * kGroup;
constexpr int kStageLines = kStageGroups / Weights::kBundleGroups * Weights::kBundleLines;
static_assert(kStageGroups % Weights::kBundleGroups == 0 && kStages >= 2);

constexpr int kSlotBytes = kSliceBytes + kFactorBytes;

struct Stage {
  alignas(16) uint8_t panels[kPanels][kStageLines * LINE_STRIDE];
  alignas(16) uint8_t slices[kSlices][kRows][kSlotBytes];
};

// The panels and rows that a block multiplies.
struct Tile {
  const Products& all;
  const Product& product;
  const uint8_t* weights;
  int first_panel;
  ExpertTile rows;  // it has none if the grid is larger than the step needs

  // Which weights an expert's tile reads depends on earlier kernels, so it has to wait for them.
  FW_INLINE static Tile find(const Products& all) {
    int which = 0;
    while (which + 1 < all.count && all.products[which + 1].first_tile <= blockIdx.y) ++which;
    const Product& product = all.products[which];
    const int first_panel = (blockIdx.y - product.first_tile) * kPanels;
    Tile tile{all, product, product.weights, first_panel, {0, int(blockIdx.x) * kRows, 1}};
    if (all.tiles) {
      begin(all.launch);
      tile.rows = all.tiles[blockIdx.x];
      const auto* by_expert = reinterpret_cast<const uint8_t* const*>(product.weights);
      if (tile.rows.count) tile.weights = by_expert[tile.rows.expert];
    } else if (kRows > 1) {
      tile.rows.count = min(kRows, header_of(all.launch.step).rows - tile.rows.first);
    }
    return tile;
  }

  FW_INLINE const float* bias() const {
    return product.bias ? product.bias + rows.expert * product.out.width : nullptr;
  }
  FW_INLINE int output_row(int row) const {
    return all.tiles ? all.sorted_rows[rows.first + row] : rows.first + row;
  }
  FW_INLINE int input_row(int row) const {
    return all.tiles ? output_row(row) / all.rows_per_input : rows.first + row;
  }
};

// A thread's share in copying kPieces times 16 bytes of each slice of each row. In a row of x
// those are kSourceBytes apart.
template <int kPieces, int kSourceBytes, int kSlotOffset>
struct SliceCopier {
  static constexpr int kAtOnce = kCopiers / kPieces, kTurns = divide_up(kRows * kSlices, kAtOnce);
  static_assert(kAtOnce % kSlices == 0);
  int sources[kTurns];  // in units of 16 bytes, or -1 past the last row

  FW_INLINE static int slice() { return thread() / kPieces % kSlices; }
  FW_INLINE static int first_row() { return thread() / kPieces / kSlices; }

  FW_INLINE SliceCopier(const Tile& tile, int first_byte) {
    const int offset = (first_byte + slice() * kSourceBytes) / 16 + thread() % kPieces;
    FW_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      const int row = first_row() + turn * kAtOnce / kSlices;
      sources[turn] =
          row < tile.rows.count ? tile.input_row(row) * (tile.all.x.stride / 4) + offset : -1;
    }
  }

  FW_INLINE void copy(Stage& stage, const Rows& x, int first_slice, int slices) const {
    const auto* from = reinterpret_cast<const Quad*>(x.data) + first_slice * (kSourceBytes / 16);
    uint8_t* to = stage.slices[slice()][0] + first_row() * kSlotBytes + kSlotOffset;
    FW_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
      copy_async(to + turn * kAtOnce / kSlices * kSlotBytes + thread() % kPieces * 16,
                 from + sources[turn], first_slice + slice() < slices && sources[turn] >= 0);
    }
  }
};

// Calls work(stage, columns_left) for each stage of the tile in turn, on all threads, with a
// barrier before each call. The ring fills with weights while earlier kernels are still running.
template <class Work>
FW_INLINE void stream(const Tile& tile, Stage (&ring)[kStages], Work work) {
  constexpr int kSharing = kCopiers / kPanels, kBytes = kStageLines * kLineBytes;
  static_assert(kSharing % 4 == 0);
  const Products& all = tile.all;
  const bool copies = kCopiers == THREADS || thread() < kCopiers;

  // Panels past the matrix's end repeat its last, and their results are dropped.
  const int panel = thread() / kSharing, first = thread() % kSharing * 16;
  const int64_t source = min(tile.first_panel + panel, (tile.product.out.width - 1) / kLanes);
  const uint8_t* weights = tile.weights + source * all.panel_bytes + first;
  const auto copy_weights = [&](Stage& stage, int index) {
    const int left = min(kBytes, all.panel_bytes - index * kBytes) - first;
    uint8_t* lines = stage.panels[panel] + first / kLineBytes * LINE_STRIDE + first % kLineBytes;
    FW_UNROLL for (int at = 0; at < kBytes; at += 16 * kSharing) {
      copy_async(lines + at / kLineBytes * LINE_STRIDE, weights + index * kBytes + at, at < left);
    }
  };
  const int slices = divide_up(all.x.width, kGroup * kSliceGroups);
  const SliceCopier<8, kSliceBytes, 0> codes(tile, 0);
  const SliceCopier<Weights::kHasOffsets ? 2 : 1, kFactorBytes, kSliceBytes> factors(
      tile, slices * kSliceBytes);
  const auto copy_inputs = [&](Stage& stage, int index) {
    codes.copy(stage, all.x, index * kSlices, slices);
    if (Weights::kQuantized) factors.copy(stage, all.x, index * kSlices, slices);
    commit_copies();
  };

#pragma unroll 1
  for (int index = 0; copies && index < kStages - 1; ++index) copy_weights(ring[index], index);
  if (!all.tiles) begin(all.launch);
#pragma unroll 1
  for (int index = 0; copies && index < kStages - 1; ++index) copy_inputs(ring[index], index);

  int slot = 0, free_slot = kStages - 1, ahead = kStages - 1;
#pragma unroll 1
  for (int left = all.x.width; left > 0; left -= kStageColumns, ++ahead) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (copies) {
      copy_weights(ring[free_slot], ahead);
      copy_inputs(ring[free_slot], ahead);
    }
    work(ring[slot], left);
    free_slot = slot;
    slot = slot + 1 < kStages ? slot + 1 : 0;
  }
}

// What a group adds to two neighbouring outputs: the product of each pair of numbers.
struct alignas(16) Terms {
  Run<float, 2> even, odd;
};
constexpr int kGroupTerms = Weights::kScalesPerGroup * (Weights::kHasOffsets ? 2 : 1);

// A thread's part of one group of x, for a multiplication of eight rows on the tensor cores.
struct Octet {
  Run<uint32_t, 2> codes;
  const uint8_t* factors[2];  // of the two rows whose results the thread gets
  float half_sums[4];         // [half][result], if the halves of a group have their own offsets

  FW_INLINE Octet(const Stage& stage, unsigned group, int own_row, int first_result, int second) {
    const auto& slots = stage.slices[group / 4];
    codes = load<Run<uint32_t, 2>>(slots[own_row] + group % 4 * kGroup + thread() % 4 * 8);
    factors[0] = slots[first_result] + kSliceBytes + group % 4 * 4;
    factors[1] = slots[second] + kSliceBytes + group % 4 * 4;
    // A row comes with the sums of whole groups. Those of halves are a product with ones.
    if constexpr (kGroupTerms == 4) {
      const uint32_t early = thread() % 4 < 2 ? 0x01010101u : 0, late = early ^ 0x01010101u;
      int32_t sums[4];
      mma(sums, {early, late, early, late}, codes.at, as<int>(kRounder));
      FW_UNROLL for (int i = 0; i < 4; ++i) {
        half_sums[i] = load<float>(factors[i % 2]) * (as<float>(sums[i]) - kRounder);
      }
    }
  }

  // Calls add(term, result, terms) for each of the group's terms, in the CPU's order.
  template <int kResults, class Add>
  FW_INLINE void multiply(const Fragment& weights, Add add) const {
    // An integer sum that starts from this float's bits becomes a float by one exact subtraction,
    // which also undoes the codes' shift.
    constexpr float kStart = kRounder / (1 << Weights::kShift);
    FW_UNROLL for (int half = 0; half < Weights::kScalesPerGroup; ++half) {
      const bool counts = Weights::kScalesPerGroup == 1 || thread() % 4 / 2 == half;
      int32_t dots[4];
      mma(dots, weights.codes, {counts ? codes.at[0] : 0, counts ? codes.at[1] : 0},
          as<int>(kStart));
      FW_UNROLL for (int result = 0; result < kResults; ++result) {
        const auto term = [&](int row) -> Run<float, 2> {
          const int dot = dots[2 * row + result];
          return {as<float>(dot) - kStart,
                  weights.scales[half][row] * load<float>(factors[result])};
        };
        add(half * kGroupTerms / Weights::kScalesPerGroup, result, Terms{term(0), term(1)});
      }
      FW_UNROLL for (int result = 0; result < kResults * Weights::kHasOffsets; ++result) {
        const float(&offsets)[2] = weights.offsets[half];
        const float sum =
            kGroupTerms == 4 ? half_sums[2 * half + result] : load<float>(factors[result] + 16);
        add(2 * half + 1, result, Terms{{offsets[0], sum}, {offsets[1], sum}});
      }
    }
  }
};

}  // namespace firstword::cuda

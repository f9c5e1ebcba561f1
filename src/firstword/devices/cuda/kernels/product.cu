// Computes out = x W^T + bias for a few matrices that share x, or for each row's experts.
//
// Each output belongs to one thread, which adds its groups or columns from first to last as the CPU
// does. So the shape of a tile cannot change a result.
#include "product_ring.cuh"

namespace firstword::cuda {

constexpr int kWarpPanels = WARP_PANELS, kWarpRows = WARP_ROWS;
constexpr int kOctets = divide_up(kWarpRows, 8);  // an octet is the eight rows of one mma
constexpr int kResults = min(2, kRows);  // the rows of an octet whose results a thread gets
// These threads compute, and any others only copy.
constexpr int kWorkers = 32 * (kPanels / kWarpPanels) * (kRows / kWarpRows);
constexpr int kUnrolled = min(UNROLLED_GROUPS, kStageGroups);
static_assert(kStageGroups % kUnrolled == 0);

struct Shared {
  Stage ring[kStages];
};

// A thread has two neighbouring outputs of each of its panels, for two rows of each octet.
struct Worker {
  int first_panel, first_row, pair;
  Run<float, 2> sums[kWarpPanels][kOctets][kResults] = {};

  FW_INLINE Worker() {
    const int warp = max(0, thread() - (THREADS - kWorkers)) / 32;
    first_panel = warp % (kPanels / kWarpPanels) * kWarpPanels;
    first_row = warp / (kPanels / kWarpPanels) * kWarpRows;
    pair = thread() % 32 / 4;
  }

  // In a tile of less than an octet, threads repeat each other's rows.
  FW_INLINE int row_in(int octet, int index) const {
    return kRows < 8 ? index % kRows : first_row + 8 * octet + index;
  }
  FW_INLINE int result_row(int octet, int result) const {
    return row_in(octet, thread() % 4 * 2 + result);
  }

  template <class L>
  FW_INLINE void add_group(const Stage& stage, unsigned group) {
    Fragment weights[kWarpPanels];
    FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
      weights[p] = L::fragment(stage.panels[first_panel + p], group, pair, thread() % 4);
    }
    FW_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      const Octet x(stage, group, row_in(octet, pair), result_row(octet, 0), result_row(octet, 1));
      FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
        x.multiply<kResults>(weights[p], [&](int, int result, Terms terms) {
          float(&both)[2] = sums[p][octet][result].at;
          both[0] = fma(terms.even.at[0], terms.even.at[1], both[0]);
          both[1] = fma(terms.odd.at[0], terms.odd.at[1], both[1]);
        });
      }
    }
  }

  template <class L, int kCount>
  FW_INLINE void add_columns(const Stage& stage, int slice, int first) {
    float weights[kWarpPanels][kCount][2];
    FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
      FW_UNROLL for (int c = 0; c < kCount; ++c) {
        L::floats(stage.panels[first_panel + p], slice * kGroup + first + c, pair, weights[p][c]);
      }
    }
    FW_UNROLL for (int i = 0; i < kOctets * kResults; ++i) {
      const int octet = i / kResults, result = i % kResults;
      const auto x =
          load<Run<float, kCount>>(stage.slices[slice][result_row(octet, result)] + 4 * first);
      FW_UNROLL for (int c = 0; c < kCount; ++c) {
        FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
          float(&both)[2] = sums[p][octet][result].at;
          both[0] = fma(weights[p][c][0], x.at[c], both[0]);
          both[1] = fma(weights[p][c][1], x.at[c], both[1]);
        }
      }
    }
  }

  // Only a row's last stage can be short. The others are unrolled, so that their loads overlap.
  template <class L>
  FW_INLINE void add_stage(const Stage& stage, int columns_left) {
    const bool is_whole = columns_left >= kStageColumns;
    if constexpr (L::kQuantized) {
      if (is_whole) {
#pragma unroll 1
        for (unsigned run = 0; run < kStageGroups / kUnrolled; ++run) {
          FW_UNROLL for (int g = 0; g < kUnrolled; ++g) add_group<L>(stage, run * kUnrolled + g);
        }
      } else {
#pragma unroll 1
        for (int g = 0; g * kGroup < columns_left; ++g) add_group<L>(stage, g);
      }
    } else if (is_whole) {
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        FW_UNROLL for (int c = 0; c < kGroup; c += 4) add_columns<L, 4>(stage, slice, c);
      }
    } else {
#pragma unroll 1
      for (int c = 0; c < columns_left; ++c) add_columns<L, 1>(stage, c / kGroup, c % kGroup);
    }
  }

  FW_INLINE void store_sums(const Tile& tile) const {
    const Product& product = tile.product;
    const float* bias = tile.bias();
    FW_UNROLL for (int i = 0; i < kOctets * kResults; ++i) {
      const int octet = i / kResults, result = i % kResults;
      const int row = first_row + 8 * octet + thread() % 4 * 2 + result;
      if (row >= tile.rows.count) continue;
      float* out = row_of(product.out, tile.output_row(row));
      FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
        const int column = (tile.first_panel + first_panel + p) * kLanes + 2 * pair;
        if (column >= product.out.width) continue;
        Run<float, 2> both = sums[p][octet][result];
        if (bias) both.at[0] += bias[column], both.at[1] += bias[column + 1];
        store(out + column, both);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    product(const __grid_constant__ Products all) {
  const Tile tile = Tile::find(all);
  if (tile.rows.count <= 0) return;
  Worker worker;
  const bool works = thread() >= THREADS - kWorkers && worker.first_row < tile.rows.count;
  stream(tile, shared_as<Shared>().ring, [&](const Stage& stage, int columns_left) {
    if (works) worker.add_stage<Weights>(stage, columns_left);
  });
  let_next_kernel_start();
  if (works) worker.store_sums(tile);
}

}  // namespace firstword::cuda

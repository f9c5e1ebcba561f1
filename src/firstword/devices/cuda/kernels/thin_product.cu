// Computes what product.cu does, for quantized weights and at most four rows.
//
// So few outputs would leave most of a GPU idle if one thread took each through all of its groups.
// Here several warps share a stage's groups, and leave the terms in shared memory. Meanwhile a
// thread for each output adds those of the stage before, in order, at one instruction a term.
#include "product_ring.cuh"

namespace firstword::cuda {

constexpr int kSharingWarps = kCopiers / 32 / kPanels;  // of one panel
constexpr int kWarpGroups = kStageGroups / kSharingWarps;
constexpr int kStageTerms = kStageGroups * kGroupTerms, kOutputs = kPanels * kRows * kLanes;
static_assert(kRows <= 4 && kStageGroups % kSharingWarps == 0 && THREADS >= kCopiers + kOutputs);

using StageTerms = Run<float, 2>[kStageTerms][kOutputs];

struct Shared {
  Stage ring[kStages];
  alignas(16) StageTerms terms[2];
};

// An mma gives thread t of each four the results of its operand's columns 2t and 2t + 1. So row t
// of the tile is given to it as column 2t. In a short stage, the last groups' terms are never read.
FW_INLINE void find_terms(const Stage& stage, StageTerms& out) {
  const unsigned warp = thread() / 32;
  const int panel = warp / kSharingWarps, pair = thread() % 32 / 4, row = thread() % 4;
  Terms found[kWarpGroups][kGroupTerms];
  FW_UNROLL for (int i = 0; i < kWarpGroups; ++i) {
    const unsigned group = warp % kSharingWarps * kWarpGroups + i;
    const Octet x(stage, group, pair / 2 % kRows, row % kRows, 0);
    x.multiply<1>(Weights::fragment(stage.panels[panel], group, pair, row),
                  [&](int term, int, Terms terms) { found[i][term] = terms; });
  }
  if (row >= kRows) return;
  FW_UNROLL for (int i = 0; i < kWarpGroups * kGroupTerms; ++i) {
    Run<float, 2>* term = out[warp % kSharingWarps * kWarpGroups * kGroupTerms + i];
    store(term + (panel * kRows + row) * kLanes + 2 * pair,
          found[i / kGroupTerms][i % kGroupTerms]);
  }
}

FW_INLINE float add_terms(const StageTerms& terms, int output, int columns, float sum) {
  const auto add = [&](int term) {
    const Run<float, 2> both = terms[term][output];
    sum = fma(both.at[0], both.at[1], sum);
  };
  if (columns >= kStageColumns) {
    FW_UNROLL for (int term = 0; term < kStageTerms; ++term) add(term);
  } else {
#pragma unroll 2
    for (int term = 0; term < divide_up(columns, kGroup) * kGroupTerms; ++term) add(term);
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    thin_product(const __grid_constant__ Products all) {
  const Tile tile = Tile::find(all);
  if (tile.rows.count <= 0) return;
  Shared& shared = shared_as<Shared>();
  const int output = thread() - kCopiers;
  const bool adds = output >= 0 && output < kOutputs;
  float sum = 0;
  int newest = 0, waiting_columns = 0;
  stream(tile, shared.ring, [&](const Stage& stage, int columns_left) {
    if (output < 0) find_terms(stage, shared.terms[1 - newest]);
    if (adds) sum = add_terms(shared.terms[newest], output, waiting_columns, sum);
    newest = 1 - newest, waiting_columns = columns_left;
  });
  let_next_kernel_start();
  __syncthreads();
  const int row = output / kLanes % kRows;
  const int column = (tile.first_panel + output / kLanes / kRows) * kLanes + output % kLanes;
  if (!adds || row >= tile.rows.count || column >= tile.product.out.width) return;
  sum = add_terms(shared.terms[newest], output, waiting_columns, sum);
  const float* bias = tile.bias();
  row_of(tile.product.out, tile.output_row(row))[column] = bias ? sum + bias[column] : sum;
}

}  // namespace firstword::cuda

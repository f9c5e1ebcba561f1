// Computes out = x W^T + bias for a few matrices that share x, or for each row's experts.
//
// A block takes a tile of panels and rows through all the columns, which stream through a ring of
// stages in shared memory. Each output belongs to one thread, which adds its groups from first to
// last as the CPU does. So the shape of a tile, which tiles.py chooses, cannot change a result.
//
// With one row the ring holds most of a panel, and fills while the kernels before this one run.
#include "layouts.cuh"

namespace firstword::cuda {

using Weights = Panel<Layout::LAYOUT, LINE_STRIDE>;

constexpr int kPanels = PANELS, kRows = ROWS;  // of a block
constexpr int kWarpPanels = WARP_PANELS, kWarpRows = WARP_ROWS;
constexpr int kOctets = divide_up(kWarpRows, 8);  // one multiplication takes eight rows
constexpr int kWorkers = 32 * (kPanels / kWarpPanels) * (kRows / kWarpRows);
// Any threads beyond the workers do all of the copying.
constexpr int kCopiers = THREADS > kWorkers ? THREADS - kWorkers : THREADS;

constexpr int kStages = STAGES, kSlices = SLICES;
constexpr int kSliceGroups = Weights::kQuantized ? 4 : 1, kStageGroups = kSlices * kSliceGroups;
constexpr int kStageLines = kStageGroups / Weights::kBundleGroups * Weights::kBundleLines;
constexpr int kUnrolled = min(UNROLLED_GROUPS, kStageGroups);
static_assert(kStageGroups % kUnrolled == 0);
static_assert(kStageGroups % Weights::kBundleGroups == 0 && kStages >= 2);

struct Stage {
  alignas(16) uint8_t panels[kPanels][kStageLines * LINE_STRIDE];
  alignas(16) uint8_t slices[kSlices][kRows][kSliceBytes + kFactorBytes];
};

struct Shared {
  Stage stages[kStages];
  int input_rows[kRows], output_rows[kRows];  // -1 past the last row
};

using Sums = float[kWarpPanels][kOctets][4];  // in the order of mma's results

// With a single row, only a thread's first column of results can be of use.
FW_INLINE constexpr bool is_wanted(int result) { return kRows > 1 || result % 2 == 0; }

// A thread's place in its warp's part of the tile.
struct Place {
  int first_panel, first_row, pair, eighth;

  FW_INLINE int operand_row(int octet) const { return (first_row + 8 * octet + pair) % kRows; }
  FW_INLINE int result_row(int octet, int result) const {
    return first_row + 8 * octet + 2 * eighth + result % 2;
  }
  FW_INLINE const uint8_t* input(const Stage& stage, int slice, int octet, int result) const {
    return stage
        .slices[slice][kRows < 8 ? result_row(octet, result) % kRows : result_row(octet, result)];
  }
};

FW_INLINE void copy_weights(Stage& to, const uint8_t* panel, int panel_bytes, int stage) {
  constexpr int kSharing = kCopiers / kPanels, kBytes = kStageLines * kLineBytes;
  static_assert(kSharing % 4 == 0);
  const int copier = thread() % kCopiers, first = copier % kSharing * 16;
  const int left = min(kBytes, panel_bytes - stage * kBytes) - first;
  const uint8_t* from = panel + stage * kBytes + first;
  uint8_t* lines =
      to.panels[copier / kSharing] + first / kLineBytes * LINE_STRIDE + first % kLineBytes;
  FW_UNROLL for (int at = 0; at < kBytes; at += 16 * kSharing) {
    if (at < left) copy_async(lines + at / kLineBytes * LINE_STRIDE, from + at);
  }
}

// Copies kPieces times 16 bytes for each slice of each row. In x they are kSourceBytes apart.
template <int kPieces, int kSourceBytes>
FW_INLINE void copy_slices(Shared& shared, Stage& to, int to_offset, const uint8_t* x, int stride,
                           int slices_left) {
  const int copier = thread() % kCopiers, offset = copier % kPieces * 16;
  FW_UNROLL for (int first = 0; first < kRows * kSlices; first += kCopiers / kPieces) {
    const int index = first + copier / kPieces, row = index / kSlices, slice = index % kSlices;
    if (row < kRows && slice < slices_left && shared.input_rows[row] >= 0) {
      const uint8_t* from = x + static_cast<int64_t>(shared.input_rows[row]) * stride;
      copy_async(to.slices[slice][row] + to_offset + offset, from + slice * kSourceBytes + offset);
    }
  }
}

FW_INLINE void copy_inputs(Shared& shared, Stage& to, const Rows& x, int stage) {
  const int slices = divide_up(x.width, kGroup * kSliceGroups), first = stage * kSlices;
  const auto* bytes = reinterpret_cast<const uint8_t*>(x.data);
  copy_slices<8, kSliceBytes>(shared, to, 0, bytes + first * kSliceBytes, 4 * x.stride,
                              slices - first);
  if constexpr (Weights::kQuantized) {
    const uint8_t* factors = bytes + slices * kSliceBytes + first * kFactorBytes;
    copy_slices<Weights::kHasOffsets ? 2 : 1, kFactorBytes>(shared, to, kSliceBytes, factors,
                                                            4 * x.stride, slices - first);
  }
}

template <class L>
FW_INLINE void add_group(const Stage& stage, Place place, unsigned group, Sums& sums) {
  // An integer sum that starts from this float's bits becomes a float by one exact subtraction,
  // which also undoes the codes' shift.
  constexpr float kStart = kRounder / (1 << L::kShift);
  const int slice = group / 4, member = group % 4;
  Fragment weights[kWarpPanels];
  FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
    weights[p] = L::fragment(stage.panels[place.first_panel + p], group, place.pair, place.eighth);
  }
  FW_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
    const uint8_t* codes = stage.slices[slice][place.operand_row(octet)] + kGroup * member;
    const auto x = load<Run<uint32_t, 2>>(codes + 8 * place.eighth);
    const auto factor = [&](int result, int kind) {
      return load<float>(place.input(stage, slice, octet, result) + kSliceBytes + 16 * kind +
                         4 * member);
    };
    FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
      float(&own)[4] = sums[p][octet];
      FW_UNROLL for (int half = 0; half < L::kScalesPerGroup; ++half) {
        const bool counts = L::kScalesPerGroup == 1 || place.eighth / 2 == half;
        int32_t dots[4];
        mma(dots, weights[p].codes, {counts ? x.at[0] : 0, counts ? x.at[1] : 0}, as<int>(kStart));
        FW_UNROLL for (int i = 0; i < 4; ++i) {
          if (!is_wanted(i)) continue;
          const float scale = weights[p].scales[half][i / 2] * factor(i, 0);
          own[i] = fma(as<float>(dots[i]) - kStart, scale, own[i]);
        }
      }
      FW_UNROLL for (int i = 0; i < 4; ++i) {
        if (!L::kHasOffsets || !is_wanted(i)) continue;
        own[i] = fma(weights[p].offsets[i / 2], factor(i, 1), own[i]);
      }
    }
  }
}

template <class L, int kCount>
FW_INLINE void add_columns(const Stage& stage, Place place, int first, Sums& sums) {
  float weights[kWarpPanels][kCount][2];
  FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
    FW_UNROLL for (int c = 0; c < kCount; ++c) {
      L::floats(stage.panels[place.first_panel + p], first + c, place.pair, weights[p][c]);
    }
  }
  FW_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
    FW_UNROLL for (int i = 0; i < 4; ++i) {
      if (!is_wanted(i)) continue;
      const uint8_t* slice = place.input(stage, first / kGroup, octet, i);
      const auto x = load<Run<float, kCount>>(slice + first % kGroup * 4);
      FW_UNROLL for (int c = 0; c < kCount; ++c) {
        FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
          sums[p][octet][i] = fma(weights[p][c][i / 2], x.at[c], sums[p][octet][i]);
        }
      }
    }
  }
}

// Only a row's last stage can be short. The others are unrolled, so that their loads overlap.
template <class L>
FW_INLINE void add_stage(const Stage& stage, Place place, int columns_left, Sums& sums) {
  const bool is_whole = columns_left >= kStageGroups * kGroup;
  if constexpr (L::kQuantized) {
    if (is_whole) {
#pragma unroll 1
      for (unsigned run = 0; run < kStageGroups / kUnrolled; ++run) {
        FW_UNROLL for (int g = 0; g < kUnrolled; ++g) {
          add_group<L>(stage, place, run * kUnrolled + g, sums);
        }
      }
    } else {
#pragma unroll 1
      for (int g = 0; g * kGroup < columns_left; ++g) add_group<L>(stage, place, g, sums);
    }
  } else if (is_whole) {
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) {
      FW_UNROLL for (int c = 0; c < kGroup; c += 4) {
        add_columns<L, 4>(stage, place, slice * kGroup + c, sums);
      }
    }
  } else {
#pragma unroll 1
    for (int c = 0; c < columns_left; ++c) add_columns<L, 1>(stage, place, c, sums);
  }
}

FW_INLINE void store_sums(const Product& product, const Shared& shared, int first_panel,
                          Place place, const Sums& sums) {
  using Two = Run<float, 2>;
  FW_UNROLL for (int p = 0; p < kWarpPanels; ++p) {
    const int column = (first_panel + place.first_panel + p) * kLanes + 2 * place.pair;
    if (column >= product.out.width) continue;
    const Two bias = product.bias ? load<Two>(product.bias + column) : Two{};
    FW_UNROLL for (int octet = 0; octet < kOctets; ++octet) {
      FW_UNROLL for (int i = 0; i < 2; ++i) {
        const int row = place.result_row(octet, i);
        if (row >= kRows || shared.output_rows[row] < 0) continue;
        Two both{sums[p][octet][i], sums[p][octet][i + 2]};
        if (product.bias) both = {both.at[0] + bias.at[0], both.at[1] + bias.at[1]};
        store(row_of(product.out, shared.output_rows[row]) + column, both);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    product(const __grid_constant__ Products all) {
  let_next_kernel_start();
  Shared& shared = shared_as<Shared>();
  int which = 0;
  while (which + 1 < all.count && all.products[which + 1].first_tile <= blockIdx.y) ++which;
  const Product& product = all.products[which];
  const int first_panel = (blockIdx.y - product.first_tile) * kPanels;

  const uint8_t* weights = product.weights;
  ExpertTile rows{0, static_cast<int>(blockIdx.x) * kRows, 1};
  if (all.tiles) {  // Which weights to read depends on the kernels before this one.
    begin(all.launch);
    rows = all.tiles[blockIdx.x];
    if (rows.count == 0) return;
    weights = reinterpret_cast<const uint8_t* const*>(weights)[rows.expert];
  } else if (kRows > 1) {
    rows.count = header_of(all.launch.step).rows - rows.first;
    if (rows.count <= 0) return sit_out(all.launch);
  }
  for (int i = thread(); i < kRows; i += THREADS) {
    const int row = i >= rows.count ? -1
                    : all.tiles     ? all.sorted_rows[rows.first + i]
                                    : rows.first + i;
    shared.output_rows[i] = row;
    shared.input_rows[i] = row < 0 ? -1 : row / all.rows_per_input;
  }

  // Panels past the matrix's end repeat its last, and their results are dropped.
  const int own_panel = first_panel + thread() % kCopiers / (kCopiers / kPanels);
  weights +=
      static_cast<int64_t>(min(own_panel, (product.out.width - 1) / kLanes)) * all.panel_bytes;
  const bool copies = kCopiers == THREADS || thread() < kCopiers;
  const bool works = thread() >= THREADS - kWorkers;
  const int warp = max(0, thread() - (THREADS - kWorkers)) / 32, lane = thread() % 32;
  const Place place{warp % (kPanels / kWarpPanels) * kWarpPanels,
                    warp / (kPanels / kWarpPanels) * kWarpRows, lane / 4, lane % 4};

#pragma unroll 1
  for (int s = 0; copies && s < kStages - 1; ++s) {
    copy_weights(shared.stages[s], weights, all.panel_bytes, s);
  }
  if (!all.tiles) begin(all.launch);
  __syncthreads();
#pragma unroll 1
  for (int s = 0; copies && s < kStages - 1; ++s) {
    copy_inputs(shared, shared.stages[s], all.x, s);
    commit_copies();
  }

  Sums sums = {};
  int slot = 0, free_slot = kStages - 1, ahead = kStages - 1;
#pragma unroll 1
  for (int left = all.x.width; left > 0; left -= kStageGroups * kGroup, ++ahead) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (copies) {
      copy_weights(shared.stages[free_slot], weights, all.panel_bytes, ahead);
      copy_inputs(shared, shared.stages[free_slot], all.x, ahead);
      commit_copies();
    }
    if (works && place.first_row < rows.count) {
      add_stage<Weights>(shared.stages[slot], place, left, sums);
    }
    free_slot = slot;
    slot = slot + 1 < kStages ? slot + 1 : 0;
  }
  if (works) store_sums(product, shared, first_panel, place, sums);
}

}  // namespace firstword::cuda

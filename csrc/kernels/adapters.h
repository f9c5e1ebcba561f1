// Adds a LoRA adapter's low-rank term to one row of a product. Each row may have another adapter.
#pragma once

#include "kernels/matmul.h"

namespace firstword::FW_ISA {

// Calls body(first, count, weights) for each vector of a group of rows. A step reads most rows from
// memory, so the group that follows is prefetched at the same pace.
template <class Body>
FW_INLINE void for_rank_group(const uint16_t* table, int rank, int width, Body body) {
  const size_t stride = (width + kLanes - 1) / kLanes * kLanes;
  const uint16_t* rows = table + rank * stride;
  for_lanes(width, [&](int i, int count) FW_LAMBDA {
    const size_t ahead = (stride + i) * kRankGroup * sizeof *rows;
    prefetch(reinterpret_cast<const uint8_t*>(rows), ahead);
    prefetch(reinterpret_cast<const uint8_t*>(rows), ahead + 64);
    F32 weights[kRankGroup];
    FW_UNROLL for (int r = 0; r < kRankGroup; ++r) weights[r] = load_f16(rows + r * stride + i);
    body(i, count, weights);
  });
}

inline void adapt(const Adapt& op, const Step& step, int row) {
  const int adapter = step.adapters[op.in_head ? step.logit_rows[row] : row];
  const float *x = row_of(op.x, row), *y = row_of(op.y, row);
  float* out = row_of(op.out, row);
  const bool is_known = adapter < op.adapters;
  const int first = is_known ? op.starts[adapter] : 0, end = is_known ? op.starts[adapter + 1] : 0;
  if (first == end) std::memcpy(out, y, op.y.width * sizeof(float));
  for (int rank = first; rank < end; rank += kRankGroup, y = out) {
    F32 sums[kRankGroup] = {};
    for_rank_group(op.down, rank, op.x.width, [&](int i, int count, const F32* weights) FW_LAMBDA {
      const F32 input = load(x + i, count);
      FW_UNROLL for (int r = 0; r < kRankGroup; ++r) sums[r] = fma(weights[r], input, sums[r]);
    });
    FW_UNROLL for (int r = 0; r < kRankGroup; ++r) {
      sums[r] = splat(sum_of(sums[r]) * op.gains[rank + r]);
    }
    for_rank_group(op.up, rank, op.y.width, [&](int i, int count, const F32* weights) FW_LAMBDA {
      F32 total = load(y + i, count);
      FW_UNROLL for (int r = 0; r < kRankGroup; ++r) total = fma(weights[r], sums[r], total);
      store(out + i, total, count);
    });
  }
}

}  // namespace firstword::FW_ISA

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

inline void adapter_slots(const AdapterSlots& op, const Step& step, int row) {
  const auto first = static_cast<float>(int64_t{step.adapters[row]} * op.num_experts);
  for (int i = 0; i < op.out.width; ++i) row_of(op.out, row)[i] = first + row_of(op.routes, row)[i];
}

inline void adapt(const Adapt& op, const Step& step, int row) {
  const float slot =
      op.expert_slots.data
          ? *row_of(op.expert_slots, row)
          : static_cast<float>(step.adapters[op.in_head ? step.logit_rows[row] : row]);
  const bool is_known = slot >= 0 && slot < static_cast<float>(op.slots);
  const int first = is_known ? op.starts[static_cast<int>(slot)] : 0;
  const int end = is_known ? op.starts[static_cast<int>(slot) + 1] : 0;
  const float *x = row_of(op.x, row), *y = row_of(op.y, row);
  float* out = row_of(op.out, row);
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

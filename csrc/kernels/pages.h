// How one head's keys and values lie in a block of sixteen positions, and how they get there.
//
// Keys are [dimension][position] f16: a lane is a position, so scores need no horizontal sum.
// Values are [position][dimension] f16, with the dimensions padded to whole vectors.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

constexpr size_t kHalfVectorBytes = kLanes * sizeof(uint16_t);

FW_INLINE int vectors_in(int count) { return (count + kLanes - 1) / kLanes; }

FW_INLINE uint8_t* key_page(const Pages& pages, int block, int head) {
  return pages.data + block * pages.block_stride + head * pages.head_bytes;
}

inline void store_kv(const StoreKV& op, const Step& step, int row) {
  constexpr float kLargestHalf = 65504;
  const int position = step.positions[row], slot = position % kLanes, dim = op.pages.head_dim;
  for (int head = 0; head < op.pages.kv_heads; ++head) {
    uint8_t* page = key_page(op.pages, step.tables[row][position / kLanes], head);
    auto* keys = reinterpret_cast<uint16_t*>(page) + slot;
    auto* values =
        reinterpret_cast<uint16_t*>(page + op.pages.key_bytes) + slot * vectors_in(dim) * kLanes;
    const float* key = row_of(op.keys, row) + head * dim;
    const float* value = row_of(op.values, row) + head * dim;
    for_lanes(dim, [&](int first, int count) FW_LAMBDA {
      uint16_t halves[kLanes];
      store_f16(halves, clamp(load(key + first, count), -kLargestHalf, kLargestHalf));
      for (int i = 0; i < count; ++i) keys[(first + i) * kLanes] = halves[i];
      store_f16(values + first, clamp(load(value + first, count), -kLargestHalf, kLargestHalf));
    });
  }
}

}  // namespace firstword::FW_ISA

// What the kernels of recurrent layers share.
#pragma once

#include "common.cuh"

namespace firstword::cuda {

// The state that a sequence starts a step from, and the one that it leaves. They may be the same.
struct Slots {
  const float* source;  // null at position 0
  float* target;

  // Both point `offset` floats into the layer's state.
  FW_INLINE Slots(const int* step, const States& states, int first_row, int offset) {
    const StepRow& row = record_of(step, first_row);
    const int* slots = table_of(step, row, states.cache_group);
    source = row.position ? states.data + slots[0] * states.slot_stride + offset : nullptr;
    target = states.data + slots[1] * states.slot_stride + offset;
  }
};

// Calls advance(first_row, end_row) for each of this block's sequences, on all of its threads.
template <class Advance>
FW_INLINE void each_sequence(const Launch& launch, const States& states, Advance advance) {
  const TaskList list = header_of(launch.step).lists[states.task_list];
  if (blockIdx.x >= list.count) return sit_out(launch);
  begin(launch);
  let_next_kernel_start();
  for (int index = blockIdx.x; index < list.count; index += gridDim.x) {
    const Task task = task_of(launch.step, list, index);
    advance(task.first_query, task.end_query);
    __syncthreads();
  }
}

FW_INLINE float softplus(float x) { return x < 20 ? static_cast<float>(log(1.0 + exp(x))) : x; }

}  // namespace firstword::cuda

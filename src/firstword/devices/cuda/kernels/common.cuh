// What all kernels share: reading the step, keeping time, and moving several numbers at once.
#pragma once

#include "math.h"

namespace firstword::cuda {

FW_INLINE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
FW_INLINE constexpr int round_up(int a, int b) { return divide_up(a, b) * b; }

FW_INLINE int thread() { return static_cast<int>(threadIdx.x); }

// Neighbouring numbers that one instruction loads or stores. They must be aligned to their size.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Run {
  T at[kCount];
};
using Quad = Run<float, 4>;

template <class T>
FW_INLINE T load(const void* from) {
  return *static_cast<const T*>(from);
}
template <class T>
FW_INLINE void store(void* to, const T& value) {
  *static_cast<T*>(to) = value;
}

FW_INLINE float* row_of(const Rows& rows, int row) {
  return rows.data + static_cast<int64_t>(row) * rows.stride;
}

template <class Shared>
FW_INLINE Shared& shared_as() {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  return *reinterpret_cast<Shared*>(shared_memory());
}

FW_INLINE const StepHeader& header_of(const int* step) {
  return *reinterpret_cast<const StepHeader*>(step);
}
template <class Record = StepRow>
FW_INLINE const Record& record_of(const int* step, int row) {
  return reinterpret_cast<const Record*>(&header_of(step) + 1)[row];
}
FW_INLINE const int* table_of(const int* step, const StepRow& row, int cache_group) {
  return step + row.tables_at + cache_group * row.group_stride;
}
FW_INLINE Task task_of(const int* step, TaskList list, int index) {
  return reinterpret_cast<const Task*>(step + list.tasks_at)[index];
}

FW_INLINE bool is_first_block() { return blockIdx.x == 0 && blockIdx.y == 0; }

// Waits for the kernel before this one, and moves the profile's clock from its stage to ours. A
// stage's start is subtracted from its total and its end is added, so nothing has to be read back.
//
// A kernel that fills the GPU lets the next one start only near its own end. Any sooner, the next
// one's blocks would all crowd onto the first multiprocessors that have room.
FW_INLINE void begin(const Launch& launch) {
  wait_for_previous_kernel();
  if (is_first_block() && thread() == 0) {
    const uint64_t now = nanoseconds();
    if (launch.clock) atomicAdd(launch.clock, 0 - now);
    if (launch.previous_clock) atomicAdd(launch.previous_clock, now);
  }
}

// A grid has blocks for the largest step that its graph serves. One without work calls this.
FW_INLINE void sit_out(const Launch& launch) {
  if (is_first_block()) begin(launch);
}

}  // namespace firstword::cuda

// Takes one head of a sequence through its rows by Mamba-2's rule, which csrc/kernels/state_space.h
// describes. A thread keeps one channel of the state in its registers, and the block brings the
// rows into shared memory a batch at a time.
#include "states.cuh"

namespace firstword::cuda {

constexpr int kHeadDim = HEAD_DIM, kStateDim = STATE_DIM, kPaddedDim = round_up(kHeadDim, kLanes);
constexpr int kBatchRows = BATCH_ROWS;
static_assert(THREADS >= kPaddedDim && THREADS >= kBatchRows);

struct Shared {
  alignas(16) float b[kBatchRows][kStateDim], c[kBatchRows][kStateDim];
  float x[kBatchRows][kPaddedDim], steps[kBatchRows], decays[kBatchRows];
};

FW_INLINE void fetch_rows(const Scan& op, int head, int first_row, int count, Shared& shared) {
  const int b_at = op.out.width + head / (op.steps.width / op.groups) * kStateDim;
#pragma unroll 4
  for (int i = thread(); i < count * kStateDim; i += THREADS) {
    const float* from = row_of(op.xbc, first_row + i / kStateDim) + b_at + i % kStateDim;
    shared.b[i / kStateDim][i % kStateDim] = from[0];
    shared.c[i / kStateDim][i % kStateDim] = from[op.groups * kStateDim];
  }
#pragma unroll 4
  for (int i = thread(); i < count * kPaddedDim; i += THREADS) {
    const int t = i / kPaddedDim, d = i % kPaddedDim;
    shared.x[t][d] = d < kHeadDim ? row_of(op.xbc, first_row + t)[head * kHeadDim + d] : 0;
  }
  if (const int t = thread(); t < count) {
    shared.steps[t] = softplus(row_of(op.steps, first_row + t)[head] + op.biases[head]);
    shared.decays[t] = exp(op.rates[head] * shared.steps[t]);
  }
}

FW_INLINE void advance(const Scan& op, int first_row, int end_row, Shared& shared) {
  const int head = blockIdx.y, channel = thread();
  const int offset = (head * kPaddedDim + channel / kLanes * kLanes) * kStateDim + channel % kLanes;
  const Slots slots(op.launch.step, op.states, first_row, offset);
  const bool works = channel < kPaddedDim;
  float state[kStateDim];
  FW_UNROLL for (int n = 0; n < kStateDim; ++n) {
    state[n] = works && slots.source ? slots.source[n * kLanes] : 0;
  }
#pragma unroll 1
  for (int row = first_row; row < end_row; row += kBatchRows) {
    const int count = min(kBatchRows, end_row - row);
    __syncthreads();
    fetch_rows(op, head, row, count, shared);
    __syncthreads();
#pragma unroll 1
    for (int t = 0; works && t < count; ++t) {
      const float x = shared.x[t][channel], added = x * shared.steps[t], decay = shared.decays[t];
      float sum = x * op.skips[head];
      FW_UNROLL for (int n = 0; n < kStateDim; ++n) {
        state[n] = fma(state[n], decay, added * shared.b[t][n]);
        sum = fma(state[n], shared.c[t][n], sum);
      }
      if (channel < kHeadDim) row_of(op.out, row + t)[head * kHeadDim + channel] = sum;
    }
  }
  FW_UNROLL for (int n = 0; n < kStateDim; ++n) {
    if (works) slots.target[n * kLanes] = state[n];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) scan(const __grid_constant__ Scan op) {
  each_sequence(op.launch, op.states,
                [&](int first, int end) { advance(op, first, end, shared_as<Shared>()); });
}

}  // namespace firstword::cuda

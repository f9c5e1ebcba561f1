// A causal convolution, whose state csrc/kernels/state_space.h describes. A block takes 32 channels
// of a sequence, and its warps share the rows.
#include "states.cuh"

namespace firstword::cuda {

FW_INLINE void advance(const Convolve& op, int first_row, int end_row) {
  const int channel = blockIdx.y * 32 + thread() % 32, stride = round_up(op.x.width, kLanes);
  const Slots history(op.launch.step, op.states, first_row, channel);
  const auto input = [&](int row) -> float {
    if (row >= first_row) return row_of(op.x, row)[channel];
    return history.source ? history.source[(row - first_row + op.taps - 1) * stride] : 0;
  };
  const bool exists = channel < op.x.width;
  for (int row = first_row + thread() / 32; exists && row < end_row; row += THREADS / 32) {
    float sum = op.bias ? op.bias[channel] : 0;
#pragma unroll 4
    for (int tap = 0; tap < op.taps; ++tap) {
      sum = fma(input(row + 1 - op.taps + tap), op.filter[channel * op.taps + tap], sum);
    }
    row_of(op.out, row)[channel] = op.silu ? times_sigmoid(sum, sum) : sum;
  }
  __syncthreads();
  // The history may move within one state, so a channel's taps go in order, on one thread.
  for (int tap = 0; thread() < 32 && channel < stride && tap + 1 < op.taps; ++tap) {
    history.target[tap * stride] = exists ? input(end_row + 1 - op.taps + tap) : 0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(const __grid_constant__ Convolve op) {
  each_sequence(op.launch, op.states, [&](int first, int end) { advance(op, first, end); });
}

}  // namespace firstword::cuda

// The two recurrent operations of Mamba-2. The first is also the mixer of LFM2's layers.
//
// Both go through a sequence's rows in order, so their results do not depend on its chunks.
#pragma once

#include "kernels/delta_net.h"
#include "kernels/pages.h"

namespace firstword::FW_ISA {

// A state holds the last taps - 1 rows of input, oldest first, each padded to whole vectors. The
// task's `head` numbers a run of kConvolvedChannels channels.
inline void convolve(const Convolve& op, const Step& step, const StateTask& task) {
  const int first = task.head * kConvolvedChannels, stride = vectors_in(op.x.width) * kLanes;
  const int count = lesser(kConvolvedChannels, op.x.width - first);
  const bool starts = step.positions[task.rows.begin] == 0;
  const float* history = op.states + task.source * op.slot_stride + first;
  const auto input = [&](int row) -> const float* {
    static constexpr float kZeros[kConvolvedChannels] = {};
    if (row >= task.rows.begin) return row_of(op.x, row) + first;
    return starts ? kZeros : history + (row - task.rows.begin + op.taps - 1) * stride;
  };
  for (int row = task.rows.begin; row < task.rows.end; ++row) {
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < op.taps; ++tap) inputs[tap] = input(row + 1 - op.taps + tap);
    for_lanes(count, [&](int i, int some) FW_LAMBDA {
      F32 sum = op.bias ? load(op.bias + first + i, some) : splat(0.0f);
      for (int tap = 0; tap < op.taps; ++tap) {
        const float* filter = op.filter + tap * op.x.width + first;
        sum = fma(load(inputs[tap] + i, some), load(filter + i, some), sum);
      }
      store(row_of(op.out, row) + first + i, op.silu ? times_sigmoid(sum, sum) : sum, some);
    });
  }
  // The history may move within one state, so its oldest row is written first.
  for (int tap = 0; tap + 1 < op.taps; ++tap) {
    const float* from = input(task.rows.end + 1 - op.taps + tap);
    float* to = op.states + task.target * op.slot_stride + tap * stride + first;
    for_lanes(count, [&](int i, int some) FW_LAMBDA { store(to + i, load(from + i, some)); });
  }
}

// Takes one head's matrix S, laid out as [vector][state dimension][16 channels], through some rows:
//   S      = decay * S + outer(B, step * x)
//   output = C S + skip * x
// Each vector of S is loaded once for all of the rows.
template <int kRows>
FW_INLINE void scan_rows(const Scan& op, int head, int first_row, float* state) {
  const int group = head / (op.heads / op.groups);
  const int b_at = op.out.width + group * op.state_dim, c_at = b_at + op.groups * op.state_dim;
  const float* inputs[kRows];
  float steps[kRows], decays[kRows];
  for (int t = 0; t < kRows; ++t) {
    inputs[t] = row_of(op.xbc, first_row + t);
    steps[t] = softplus(row_of(op.steps, first_row + t)[head] + op.biases[head]);
    decays[t] = max_of(exp(splat(op.rates[head] * steps[t])));
  }
  for (int first = 0; first < op.head_dim; first += kLanes) {
    const int column = head * op.head_dim + first, count = op.head_dim - first;
    F32 added[kRows], sums[kRows];
    FW_UNROLL for (int t = 0; t < kRows; ++t) {
      const F32 x = load(inputs[t] + column, count);
      added[t] = x * steps[t], sums[t] = x * op.skips[head];
    }
    for (int n = 0; n < op.state_dim; ++n, state += kLanes) {
      prefetch(reinterpret_cast<const uint8_t*>(state), 2048);
      F32 value = load(state);
      FW_UNROLL for (int t = 0; t < kRows; ++t) {
        value = fma(value, splat(decays[t]), added[t] * inputs[t][b_at + n]);
        sums[t] = fma(value, splat(inputs[t][c_at + n]), sums[t]);
      }
      store(state, value);
    }
    FW_UNROLL for (int t = 0; t < kRows; ++t) {
      store(row_of(op.out, first_row + t) + column, sums[t], count);
    }
  }
}

inline void scan(const Scan& op, const Step& step, const StateTask& task) {
  constexpr int kRows = kRegs == 1 ? 4 : 2;
  const size_t head_stride = size_t{kLanes} * vectors_in(op.head_dim) * op.state_dim;
  float* state = start_state(op.states, op.slot_stride, head_stride, step, task);
  int row = task.rows.begin;
  for (; row + kRows <= task.rows.end; row += kRows) scan_rows<kRows>(op, task.head, row, state);
  for (; row < task.rows.end; ++row) scan_rows<1>(op, task.head, row, state);
}

}  // namespace firstword::FW_ISA

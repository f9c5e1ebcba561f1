// Takes one value head of a sequence through its rows by the gated delta rule. A thread keeps one
// column of the state in its registers, while the rows' tokens stream through shared memory.
#include "delta_net.cuh"

namespace firstword::cuda {

static_assert(THREADS == round_up(kValueDim, kStrip));
constexpr int kStages = STAGES;

struct Shared {
  Token tokens[kStages];
};

FW_INLINE void advance(const Head& head, int end_row, Shared& shared) {
  const DeltaNet& op = head.op;
  const auto copy = [&](int row) {
    for (int at = 16 * thread(); row < end_row && at < int{sizeof(Token)}; at += 16 * THREADS) {
      copy_async(reinterpret_cast<uint8_t*>(shared.tokens + row % kStages) + at,
                 reinterpret_cast<const uint8_t*>(&head.token(row)) + at);
    }
    commit_copies();
  };
  for (int ahead = 0; ahead < kStages - 1; ++ahead) copy(head.first_row + ahead);

  const int column = thread(), first = column / kStrip * kStrip * kKeyDim + column % kStrip;
  float state[kKeyDim];
  FW_UNROLL for (int i = 0; i < kKeyDim; ++i) {
    state[i] = head.source ? head.source[first + i * kStrip] : 0;
  }
#pragma unroll 1
  for (int row = head.first_row; row < end_row; ++row) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    copy(row + kStages - 1);
    const Token& token = shared.tokens[row % kStages];
    float recalled = 0, answered = 0;
    FW_UNROLL for (int i = 0; i < kKeyDim; ++i) {
      recalled = fma(state[i], token.key[i], recalled);
      answered = fma(state[i], token.query[i], answered);
    }
    __syncwarp();  // This makes the compiler read the key again. It has no registers to keep it in.
    const float decay = token.decay;
    const float change = (token.value[column] - recalled * decay) * token.strength;
    if (column < kValueDim) {
      row_of(op.out, row)[head.number * kValueDim + column] =
          fma(answered, decay, change * token.overlap);
    }
    FW_UNROLL for (int i = 0; i < kKeyDim; ++i) state[i] =
        fma(state[i], decay, change * token.key[i]);
  }
  FW_UNROLL for (int i = 0; i < kKeyDim; ++i) head.target[first + i * kStrip] = state[i];

  // The history may move within one state, so a channel's taps go in order, on one thread.
  float* history = head.target + kMatrixFloats;
  for (int channel = thread(); channel < kChannels; channel += THREADS) {
    for (int tap = 0; tap + 1 < op.taps; ++tap) {
      history[tap * kChannels + channel] = head.input(end_row + 1 - op.taps + tap, channel);
    }
  }
  const int padding = kMatrixFloats + (op.taps - 1) * kChannels + thread();
  if (padding < op.head_stride) head.target[padding] = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_rule(const __grid_constant__ DeltaNet op) {
  each_sequence(op.launch, op.states, [&](int first, int end) {
    advance(Head(op, blockIdx.y, first), end, shared_as<Shared>());
  });
}

}  // namespace firstword::cuda

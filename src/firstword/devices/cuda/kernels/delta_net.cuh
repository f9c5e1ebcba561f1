// What the two kernels of Gated DeltaNet share. csrc/kernels/delta_net.h has the rule itself, and
// the layout of a state. delta_tokens.cu prepares all rows at once, and delta_rule.cu then takes
// each sequence's rows in their order.
#pragma once

#include "states.cuh"

namespace firstword::cuda {

constexpr int kKeyDim = KEY_DIM, kValueDim = VALUE_DIM;
constexpr int kStrip = 2 * kLanes, kMatrixFloats = round_up(kValueDim, kStrip) * kKeyDim;
constexpr int kChannels = 2 * kKeyDim + kValueDim;  // of one value head: query, key and value

// What one token brings to one value head. The padding holds zeros.
struct alignas(16) Token {
  float query[round_up(kKeyDim, kLanes)], key[round_up(kKeyDim, kLanes)];
  float value[round_up(kValueDim, kStrip)];
  float decay, strength, overlap, padding;
};

// One value head of one sequence in a step.
struct Head : Slots {
  const DeltaNet& op;
  int number, first_row;

  FW_INLINE Head(const DeltaNet& op, int number, int first_row)
      : Slots(op.launch.step, op.states, first_row, number * op.head_stride),
        op(op),
        number(number),
        first_row(first_row) {}

  FW_INLINE Token& token(int row) const {
    return reinterpret_cast<Token*>(row_of(op.tokens, row))[number];
  }

  // Gives the column of qkv that feeds one of this head's channels.
  FW_INLINE int column(int channel) const {
    const int keys_at = op.key_heads * kKeyDim;
    if (channel >= 2 * kKeyDim) return 2 * keys_at + number * kValueDim + channel - 2 * kKeyDim;
    const int key_head =
        op.tiled ? number % op.key_heads : number / (op.value_heads / op.key_heads);
    return channel / kKeyDim * keys_at + key_head * kKeyDim + channel % kKeyDim;
  }

  // The few rows before the sequence's first come from the saved history.
  FW_INLINE float input(int row, int channel) const {
    if (row >= first_row) return row_of(op.qkv, row)[column(channel)];
    const int tap = row - first_row + op.taps - 1;
    return source ? source[kMatrixFloats + tap * kChannels + channel] : 0;
  }
};

}  // namespace firstword::cuda

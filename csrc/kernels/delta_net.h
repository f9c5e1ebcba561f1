// Gated DeltaNet. Prefill also goes a token at a time, because the chunked algorithm would round
// differently from decoding. Each token updates a matrix S and reads its output from it:
//   change = strength * (value - decay * key S)
//   S      = decay * S + outer(key, change)
//   output = query S
//
// A value head's state is S, laid out as [strip][key dimension][kStrip value dimensions], and then
// the convolution's last inputs as [tap][query, key, value]. Heads that share a query and a key
// each keep their own copy of those inputs, so that no two threads write the same memory.
#pragma once

#include "kernels/math.h"
#include "kernels/matmul.h"

namespace firstword::FW_ISA {

// A strip is kStrip columns of S. It stays in the L1 cache while kRunTokens tokens update it.
constexpr int kStrip = 2 * kLanes;
constexpr int kRunTokens = 8;

struct DeltaToken {
  alignas(64) float query[kMaxStateDim], key[kMaxStateDim], value[kMaxStateDim];
  float decay, strength, overlap;  // `overlap` is the dot product of query and key.
};

// One head's columns of the queries, the keys or the values, with their convolution history.
struct Channels {
  int first, count;
  float* history;  // This points at the oldest tap's input.
  int history_stride;

  // Returns a row's input. The few rows before the task's first come from the saved history.
  FW_INLINE const float* input(const DeltaNet& op, Range rows, int row) const {
    if (row >= rows.begin) return row_of(op.qkv, row) + first;
    return history + (row - rows.begin + op.taps - 1) * history_stride;
  }

  void convolve(const DeltaNet& op, Range rows, int row, float* out) const {
    const float* inputs[kMaxTaps];
    for (int tap = 0; tap < op.taps; ++tap) inputs[tap] = input(op, rows, row + 1 - op.taps + tap);
    for_lanes(count, [&](int i, int some) FW_LAMBDA {
      F32 sum = splat(0.0f);
      for (int tap = 0; tap < op.taps; ++tap) {
        const float* filter = op.filter + tap * op.qkv.width + first;
        sum = fma(load(inputs[tap] + i, some), load(filter + i, some), sum);
      }
      store(out + i, times_sigmoid(sum, sum));
    });
  }

  // Saves the last taps - 1 inputs as the history for the next step.
  void remember(const DeltaNet& op, Range rows) const {
    for (int tap = 0; tap + 1 < op.taps; ++tap) {
      const float* from = input(op, rows, rows.end + 1 - op.taps + tap);
      std::memcpy(history + tap * history_stride, from, count * sizeof(float));
    }
  }
};

// Both arrays must be padded with zeros to a multiple of kLanes.
FW_INLINE float dot(const float* a, const float* b, int count) {
  F32 sum = splat(0.0f);
  for (int i = 0; i < count; i += kLanes) sum = fma(load(a + i), load(b + i), sum);
  return sum_of(sum);
}

FW_INLINE void set_length(float* x, int count, float length) {
  const float gain = length / __builtin_sqrtf(dot(x, x, count) + 1e-6f);
  for (int i = 0; i < count; i += kLanes) store(x + i, load(x + i) * gain);
}

inline float softplus(float x) {
  return x < 20 ? static_cast<float>(log(1.0 + max_of(exp(splat(x))))) : x;
}

inline void set_gates(const DeltaNet& op, int head, int row, DeltaToken& token) {
  const float step = softplus(row_of(op.forgetting, row)[head] + op.biases[head]);
  token.decay = max_of(exp(splat(op.rates[head] * step)));
  token.strength = max_of(times_sigmoid(splat(1.0f), splat(row_of(op.writing, row)[head])));
}

// Applies one token to one strip of S. The first pass multiplies the old S by both the key and the
// query. The output follows from those two products, so the new S need not be read again.
FW_INLINE void advance_strip(float* state, int key_dim, const DeltaToken& token, int first,
                             float* out, int count) {
  F32 recalled[2] = {}, answered[2] = {}, changes[2];
  for (int i = 0; i < key_dim; ++i) {
    FW_UNROLL for (int v = 0; v < 2; ++v) {
      const F32 old = load(state + i * kStrip + v * kLanes);
      recalled[v] = fma(old, splat(token.key[i]), recalled[v]);
      answered[v] = fma(old, splat(token.query[i]), answered[v]);
    }
  }
  const F32 decay = splat(token.decay);
  FW_UNROLL for (int v = 0; v < 2; ++v) {
    const int at = first + v * kLanes, left = count - at;
    changes[v] = (load(token.value + at, left) - recalled[v] * decay) * token.strength;
    if (left > 0) store(out + at, fma(answered[v], decay, changes[v] * token.overlap), left);
  }
  for (int i = 0; i < key_dim; ++i) {
    prefetch(reinterpret_cast<const uint8_t*>(state), (key_dim + i) * kStrip * sizeof(float));
    prefetch(reinterpret_cast<const uint8_t*>(state), (key_dim + i) * kStrip * sizeof(float) + 64);
    FW_UNROLL for (int v = 0; v < 2; ++v) {
      float* at = state + i * kStrip + v * kLanes;
      store(at, fma(load(at), decay, changes[v] * splat(token.key[i])));
    }
  }
}

// Makes the task's head of its target state ready to be updated in place, and returns it.
inline float* start_state(float* states, size_t slot_stride, size_t head_stride, const Step& step,
                          const StateTask& task) {
  float* heads = states + task.head * head_stride;
  float* state = heads + task.target * slot_stride;
  if (step.positions[task.rows.begin] == 0) {
    std::memset(state, 0, head_stride * sizeof(float));
  } else if (task.source != task.target) {
    std::memcpy(state, heads + task.source * slot_stride, head_stride * sizeof(float));
  }
  return state;
}

inline void delta_net(const DeltaNet& op, const Step& step, const StateTask& task) {
  const int key_dim = op.key_dim, value_dim = op.value_dim;
  float* state = start_state(op.states, op.slot_stride, op.head_stride, step, task);
  const int key_head =
      op.tiled ? task.head % op.key_heads : task.head / (op.value_heads / op.key_heads);
  const int keys_at = op.key_heads * key_dim, stride = 2 * key_dim + value_dim;
  float* history = state + (value_dim + kStrip - 1) / kStrip * kStrip * key_dim;
  const Channels queries{key_head * key_dim, key_dim, history, stride};
  const Channels keys{keys_at + key_head * key_dim, key_dim, history + key_dim, stride};
  const Channels values{2 * keys_at + task.head * value_dim, value_dim, history + 2 * key_dim,
                        stride};

  DeltaToken tokens[kRunTokens];
  for (int begin = task.rows.begin; begin < task.rows.end; begin += kRunTokens) {
    const int count = lesser(kRunTokens, task.rows.end - begin);
    for (int t = 0; t < count; ++t) {
      DeltaToken& token = tokens[t];
      queries.convolve(op, task.rows, begin + t, token.query);
      keys.convolve(op, task.rows, begin + t, token.key);
      values.convolve(op, task.rows, begin + t, token.value);
      set_length(token.query, key_dim, 1 / __builtin_sqrtf(static_cast<float>(key_dim)));
      set_length(token.key, key_dim, 1);
      token.overlap = dot(token.query, token.key, key_dim);
      set_gates(op, task.head, begin + t, token);
    }
    for (int first = 0; first < value_dim; first += kStrip) {
      for (int t = 0; t < count; ++t) {
        float* out = row_of(op.out, begin + t) + task.head * value_dim;
        advance_strip(state + first * key_dim, key_dim, tokens[t], first, out, value_dim);
      }
    }
  }
  queries.remember(op, task.rows);
  keys.remember(op, task.rows);
  values.remember(op, task.rows);
}

}  // namespace firstword::FW_ISA

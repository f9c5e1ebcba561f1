// Operations on one row. The runner takes a row through a whole chain of them while it is in
// L1, which fuses add, norm and quantize without a kernel for each combination.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

// A row is one lane of its panel, so only that lane of each vector is kept.
template <class L>
void unpack_row(const Matrix& matrix, int index, float* out) {
  const uint8_t* panel = matrix.data + index / kLanes * matrix.panel_bytes;
  const int lane = index % kLanes;
  float lanes[kLanes];
  const auto own = [&](const F32& vector) FW_LAMBDA { return store(lanes, vector), lanes[lane]; };
  if constexpr (L::kQuantized) {
    constexpr int kPart = kGroup / L::kScalesPerGroup;
    for (int first = 0; first < matrix.columns; first += kPart) {
      const int group = first / kGroup, part = first % kGroup / kPart;
      const uint8_t *header = panel + L::header_at(group), *codes = panel + L::codes_at(group);
      uint8_t bytes[kPart];
      for (int i = 0; i < kPart; i += 4) {
        store(lanes, as<F32>(L::quad(header, codes, (part * kPart + i) / 4)));
        std::memcpy(bytes + i, lanes + lane, 4);
      }
      const F32 scale = splat(own(L::scales(panel, group, part)));
      for_lanes(lesser(kPart, matrix.columns - first), [&](int i, int count) FW_LAMBDA {
        if constexpr (L::kHasOffsets) {
          const F32 offset = splat(own(L::offsets(panel, group, part)));
          store(out + first + i, to_float(load_u8(bytes + i)) * scale + offset, count);
        } else {
          const I32 centred = load_u8(bytes + i) - (1 << (L::kBits - 1));
          store(out + first + i, to_float(centred) * scale, count);
        }
      });
    }
  } else {
    for_lanes(matrix.columns, [&](int first, int count) FW_LAMBDA {
      uint8_t items[L::kColumnBytes] = {};
      const uint8_t* from = panel + first * L::kColumnBytes + lane * L::kItemBytes;
      for (int i = 0; i < count; ++i) {
        std::memcpy(items + i * L::kItemBytes, from + i * L::kColumnBytes, L::kItemBytes);
      }
      store(out + first, L::read(items), count);
    });
  }
}

inline void embed(const Embed& op, const Step& step, int row) {
  const int index = op.index == EmbedIndex::token      ? step.tokens[row]
                    : op.index == EmbedIndex::position ? step.positions[row]
                                                       : step.token_types[row];
  with_layout(op.table.layout,
              [&]<class L>() { unpack_row<L>(op.table, index, row_of(op.out, row)); });
}

inline void constant(const Constant& op, const Step&, int row) {
  std::memcpy(row_of(op.out, row), op.values, op.out.width * sizeof(float));
}

inline void add(const Add& op, const Step&, int row) {
  const float *a = row_of(op.a, row), *b = row_of(op.b, row);
  float* out = row_of(op.out, row);
  for_lanes(op.out.width, [&](int i, int count) FW_LAMBDA {
    store(out + i, load(a + i, count) + load(b + i, count), count);
  });
}

inline void scale(const Scale& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  float* out = row_of(op.out, row);
  for_lanes(op.x.width, [&](int i, int count)
                            FW_LAMBDA { store(out + i, load(x + i, count) * op.gain, count); });
}

inline void soft_cap(const SoftCap& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  float* out = row_of(op.out, row);
  for_lanes(op.x.width, [&](int i, int count) FW_LAMBDA {
    store(out + i, soft_capped(load(x + i, count), op.limit), count);
  });
}

inline void clamp_row(const Clamp& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  float* out = row_of(op.out, row);
  const F32 low = splat(op.low), high = splat(op.high);
  for_lanes(op.x.width, [&](int i, int count) FW_LAMBDA {
    const F32 value = load(x + i, count), raised = where_greater(low, value, low, value);
    store(out + i, where_greater(raised, high, high, raised), count);
  });
}

inline void columns(const Columns& op, const Step&, int row) {
  float* out = row_of(op.out, row);
  for (int at = op.first; at < op.x.width; at += op.period, out += op.count) {
    std::memcpy(out, row_of(op.x, row) + at, op.count * sizeof(float));
  }
}

inline void repeat(const Repeat& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  float* out = row_of(op.out, row);
  for (int column = 0; column < op.x.width; ++column, out += op.times) {
    for_lanes(op.times,
              [&](int i, int count) FW_LAMBDA { store(out + i, splat(x[column]), count); });
  }
}

inline void concatenate(const Concatenate& op, const Step&, int row) {
  const int first = op.a.width / op.heads, second = op.b.width / op.heads;
  float* out = row_of(op.out, row);
  for (int head = 0; head < op.heads; ++head, out += first + second) {
    std::memcpy(out, row_of(op.a, row) + head * first, first * sizeof(float));
    std::memcpy(out + first, row_of(op.b, row) + head * second, second * sizeof(float));
  }
}

FW_INLINE void norm_head(const Norm& op, const float* x, float* out) {
  const int width = op.head_dim;
  const float *weight = op.weight, *bias = op.bias;
  float mean = 0;
  if (op.centre) {
    F32 total = splat(0.0f);
    for_lanes(width, [&](int i, int count) FW_LAMBDA { total = total + load(x + i, count); });
    mean = sum_of(total) / static_cast<float>(width);
  }
  F32 squares = splat(0.0f);
  for_lanes(width, [&](int i, int count) FW_LAMBDA {
    const F32 centred = load(x + i, count, mean) - mean;
    squares = fma(centred, centred, squares);
  });
  const float gain = 1 / __builtin_sqrtf(sum_of(squares) / static_cast<float>(width) + op.epsilon);
  for_lanes(width, [&](int i, int count) FW_LAMBDA {
    F32 y = (load(x + i, count) - mean) * gain;
    if (weight) y = y * load(weight + i, count);
    store(out + i, bias ? y + load(bias + i, count) : y, count);
  });
}

inline void norm(const Norm& op, const Step&, int row) {
  for (int head = 0; head < op.x.width; head += op.head_dim) {
    norm_head(op, row_of(op.x, row) + head, row_of(op.out, row) + head);
  }
}

inline void activate(const Activate& op, const Step&, int row) {
  const float* x = row_of(op.x, row);
  const float* factor = op.factor.data ? row_of(op.factor, row) : nullptr;
  float* out = row_of(op.out, row);
  const bool one_gate = op.x.width == 1;
  const auto apply = [&](auto function) FW_LAMBDA {
    for_lanes(op.out.width, [&](int i, int count) FW_LAMBDA {
      const F32 y = function(one_gate ? splat(*x) : load(x + i, count));
      store(out + i, factor ? y * load(factor + i, count) : y, count);
    });
  };
  switch (op.function) {
    case Activation::silu: return apply([](const F32& v) FW_LAMBDA { return times_sigmoid(v, v); });
    case Activation::gelu_tanh:
      // (1 + tanh(u)) / 2 = sigmoid(2u)
      return apply([](const F32& v) FW_LAMBDA {
        return times_sigmoid(v, fma(v * v * 0.044715f, v, v) * 1.59576912f);
      });
    case Activation::gelu: return apply([](const F32& v) FW_LAMBDA { return v * normal_cdf(v); });
    case Activation::sigmoid:
      return apply([](const F32& v) FW_LAMBDA { return times_sigmoid(splat(1.0f), v); });
    case Activation::relu: return apply([](const F32& v) FW_LAMBDA { return max(splat(0.0f), v); });
    case Activation::relu2:
      return apply([](const F32& v) FW_LAMBDA { return max(splat(0.0f), v) * v; });
    case Activation::identity: return apply([](const F32& v) FW_LAMBDA { return v; });
  }
}

inline void clamped_glu(const ClampedGLU& op, const Step&, int row) {
  const float *gate = row_of(op.gate, row), *up = row_of(op.up, row);
  float* out = row_of(op.out, row);
  for_lanes(op.out.width, [&](int i, int count) FW_LAMBDA {
    const F32 y = clamped_gated(load(gate + i, count), load(up + i, count), op.alpha, op.limit);
    store(out + i, y, count);
  });
}

inline void position_gain(const PositionGain& op, const Step& step, int row) {
  const auto growth = static_cast<float>(log(1.0 + step.positions[row] / op.period));
  *row_of(op.out, row) = 1 + op.strength * growth;
}

inline void angles(const Angles& op, const Step& step, int row) {
  const int pairs = op.out.width / 2;
  float* out = row_of(op.out, row);
  for (int i = 0; i < pairs; ++i) {
    auto position = static_cast<float>(step.positions[row]);
    for (int axis = 0; op.shifts.data && axis < op.shifts.width; ++axis) {
      if (op.axes[i] == static_cast<float>(axis)) position += row_of(op.shifts, row)[axis];
    }
    // The product is rounded to fp32 first, as it was when the model was trained.
    const Turn by = turn(position * op.frequencies[i]);
    out[i] = static_cast<float>(by.cos) * op.gain;
    out[pairs + i] = static_cast<float>(by.sin) * op.gain;
  }
}

// Turns coordinate i of each head together with coordinate i + pairs. Any others stay as they are.
inline void rotate(const Rotate& op, const Step&, int row) {
  const int pairs = op.angles.width / 2;
  const float* turns = row_of(op.angles, row);
  for (int head = 0; head < op.x.width; head += op.head_dim) {
    const float* x = row_of(op.x, row) + head;
    float* out = row_of(op.out, row) + head;
    for_lanes(pairs, [&](int i, int count) FW_LAMBDA {
      const F32 cos = load(turns + i, count), sin = load(turns + pairs + i, count);
      const F32 first = load(x + i, count), second = load(x + pairs + i, count);
      store(out + i, first * cos - second * sin, count);
      store(out + pairs + i, second * cos + first * sin, count);
    });
    for (int i = 2 * pairs; i < op.head_dim; ++i) out[i] = x[i];
  }
}

inline void mix_heads(const MixHeads& op, const Step&, int row) {
  const int from = op.from_dim, to = op.to_dim, pairs = (to + kGroup - 1) / kGroup;
  for (int head = 0; head * from < op.x.width; ++head) {
    const float* x = row_of(op.x, row) + head * from;
    float* out = row_of(op.out, row) + head * to;
    float inputs[kMaxHeadDim];
    for_lanes(from, [&](int i, int count) FW_LAMBDA {
      const F32 centred = load(x + i, count) - load(op.centres + head * from + i, count);
      store(inputs + i, centred * load(op.gains + head * from + i, count));
    });
    constexpr int kMostPairs = lesser(4, kFloatAccumulators / 2);
    for (int pair = 0; pair < pairs; pair += kMostPairs) {
      with_constant<kMostPairs>(pairs - pair, [&]<int kPairs>() FW_LAMBDA {
        F32 sums[2 * kPairs] = {};
        for (int d = 0; d < from; ++d) {
          const float* weights = op.matrix + (d * pairs + pair) * kGroup;
          FW_UNROLL for (int v = 0; v < 2 * kPairs; ++v) {
            sums[v] = fma(load(weights + v * kLanes), splat(inputs[d]), sums[v]);
          }
        }
        FW_UNROLL for (int v = 0; v < 2 * kPairs; ++v) {
          const int first = pair * kGroup + v * kLanes;
          if (first < to) store(out + first, sums[v], to - first);
        }
      });
    }
  }
}

inline void select(const Select& op, const Step& step, int row) {
  std::memcpy(row_of(op.out, row), row_of(op.x, step.logit_rows[row]), op.x.width * sizeof(float));
}

inline void pooling(const Pooling& op, const Step& step, int row) {
  const int first = step.logit_rows[row], end = step.end_rows[first];
  const auto tokens = static_cast<float>(end - first);
  const bool takes_max = op.mode == PoolingMode::max;
  const float divisor = takes_max                      ? 1
                        : op.mode == PoolingMode::mean ? tokens
                                                       : __builtin_sqrtf(tokens);
  for_lanes(op.x.width, [&](int i, int count) FW_LAMBDA {
    F32 pooled = load(row_of(op.x, first) + i, count);
    for (int other = first + 1; other < end; ++other) {
      const F32 x = load(row_of(op.x, other) + i, count);
      pooled = takes_max ? where_greater(x, pooled, x, pooled) : pooled + x;
    }
    store(row_of(op.out, row) + i, pooled / splat(divisor), count);
  });
}

}  // namespace firstword::FW_ISA

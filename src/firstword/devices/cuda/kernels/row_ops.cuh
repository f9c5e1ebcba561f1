// The operations on one row. Each does the arithmetic of its namesake in csrc/kernels, in the same
// order. All the threads of a block call it, and it may use all of the shared memory.
#pragma once

#include "layouts.cuh"
#include "pages.cuh"
#include "softmax.cuh"

namespace firstword::cuda {

constexpr int kHalfWarps = THREADS / kLanes;
constexpr int kSharedFloats = SHARED_BYTES / 4;

// Rounds four columns to int8. The eight threads that share a group must call it together.
FW_INLINE void quantize(const Rows& out, int row, int at, Quad x) {
  auto* codes = reinterpret_cast<uint8_t*>(row_of(out, row));
  auto* factors = reinterpret_cast<float*>(codes + round_up(out.width, kSliceBytes));
  int magnitude = 0;  // Compared as integers, so that a NaN wins.
  FW_UNROLL for (int j = 0; j < 4; ++j) magnitude = max(magnitude, as<int>(abs(x.at[j])));
  const float largest = as<float>(max_of<8>(magnitude)), scale = largest * (1.0f / 127);
  uint32_t word = 0;
  int sum = 0;
  if (largest > 1e-30f && largest < kInfinity) {
    const float inverse = 127 / largest;
    FW_UNROLL for (int j = 0; j < 4; ++j) {
      const int code = round_to_int(x.at[j] * inverse);
      word |= (code & 0xffu) << 8 * j;
      sum += code;
    }
  }
  store(codes + at, word);
  sum = sum_of<8>(sum);
  if (const unsigned group = at / kGroup; at % kGroup == 0) {
    factors[group / 4 * 8 + group % 4] = scale;
    factors[group / 4 * 8 + group % 4 + 4] = scale * static_cast<float>(sum);
  }
}

struct Row {
  const int* step;
  const float* partials;
  int row;
  StepRow record;
};

// A block's piece of a row. If it quantizes what it stores, its widths are whole groups.
template <bool kQuantizes>
struct Piece : Row {
  static constexpr bool kWholeGroups = kQuantizes;

  // These give its share of so many columns or heads.
  FW_INLINE static int count(int whole) { return gridDim.y == 1 ? whole : whole / gridDim.y; }
  FW_INLINE static int first(int whole) { return count(whole) * blockIdx.y; }

  template <class Body>
  FW_INLINE static void each_column(int width, Body body) {
    for (int i = thread(); i < count(width); i += THREADS) body(first(width) + i);
  }

  template <int kCount>
  FW_INLINE void put(const Rows& out, int at, Run<float, kCount> values) const {
    if constexpr (!kQuantizes) store(row_of(out, row) + at, values);
    if constexpr (kQuantizes && kCount == 4) quantize(out, row, at, values);
  }

  // Fills `out` four columns at a time. `function` gets the same column of each input.
  template <class Function, class... Inputs>
  FW_INLINE void map(const Rows& out, Function function, const Inputs&... inputs) const {
    for (int i = 4 * thread(); i < count(out.width); i += 4 * THREADS) {
      const int at = first(out.width) + i;
      const auto apply = [&](auto... quads) {
        Quad result;
        FW_UNROLL for (int j = 0; j < 4; ++j) result.at[j] = function(quads.at[j]...);
        return result;
      };
      put(out, at, apply(load<Quad>(row_of(inputs, row) + at)...));
    }
  }
};

FW_INLINE float* shared_floats() { return reinterpret_cast<float*>(shared_memory()); }

FW_INLINE void run(const Embed& op, const auto& piece) {
  const int index = op.index == EmbedIndex::token      ? piece.record.token
                    : op.index == EmbedIndex::position ? piece.record.position
                                                       : piece.record.token_type;
  float* out = row_of(op.out, piece.row);
  piece.each_column(op.out.width, [&](int i) { out[i] = weight_at(op.table, index, i); });
}

FW_INLINE void run(const Constant& op, const auto& piece) {
  piece.each_column(op.out.width, [&](int i) { row_of(op.out, piece.row)[i] = op.values[i]; });
}

FW_INLINE void run(const Add& op, const auto& piece) {
  piece.map(op.out, [](float a, float b) { return a + b; }, op.a, op.b);
}

FW_INLINE void run(const Scale& op, const auto& piece) {
  piece.map(op.out, [&](float x) { return x * op.gain; }, op.x);
}

FW_INLINE void run(const SoftCap& op, const auto& piece) {
  const auto cap = [&](float x) { return soft_capped(x, op.limit); };
  piece.map(op.out, cap, op.x);
}

FW_INLINE void run(const Clamp& op, const auto& piece) {
  const auto clamp = [&](float x) {
    const float raised = op.low > x ? op.low : x;
    return raised > op.high ? op.high : raised;
  };
  piece.map(op.out, clamp, op.x);
}

FW_INLINE void run(const Columns& op, const auto& piece) {
  const float* x = row_of(op.x, piece.row) + op.first;
  float* out = row_of(op.out, piece.row);
  piece.each_column(op.out.width,
                    [&](int i) { out[i] = x[i / op.count * op.period + i % op.count]; });
}

FW_INLINE void run(const Repeat& op, const auto& piece) {
  const float* x = row_of(op.x, piece.row);
  piece.each_column(op.out.width, [&](int i) { row_of(op.out, piece.row)[i] = x[i / op.times]; });
}

FW_INLINE void run(const Concatenate& op, const auto& piece) {
  const int first = op.a.width / op.heads, second = op.b.width / op.heads;
  const float *a = row_of(op.a, piece.row), *b = row_of(op.b, piece.row);
  piece.each_column(op.out.width, [&](int i) {
    const int head = i / (first + second), d = i % (first + second);
    row_of(op.out, piece.row)[i] = d < first ? a[head * first + d] : b[head * second + d - first];
  });
}

// Without this, a norm would wait for its weights to come from memory after its sums.
FW_INLINE void prefetch(const Norm& op) {
  for (int i = 8 * thread(); op.weight && i < op.head_dim; i += 8 * THREADS) {
    prefetch_to_l2(op.weight + i);
  }
}

// A half-warp finds the mean and the gain of one head.
FW_INLINE Run<float, 2> statistics_of(const Norm& op, const float* x) {
  const int lane = thread() % kLanes, dim = op.head_dim;
  float mean = 0, squares = 0;
  if (op.centre) {
#pragma unroll 16
    for (int i = lane; i < dim; i += kLanes) mean += x[i];
    mean = sum_of(mean) / static_cast<float>(dim);
  }
#pragma unroll 32
  for (int i = lane; i < dim; i += kLanes) squares = fma(x[i] - mean, x[i] - mean, squares);
  return {mean, 1 / sqrtf(sum_of(squares) / static_cast<float>(dim) + op.epsilon)};
}

// kCount columns go at a time, and the heads in batches that fit the shared memory.
template <int kCount>
FW_INLINE void normalize(const Norm& op, const auto& piece) {
  using Some = Run<float, kCount>;
  auto* statistics = reinterpret_cast<Run<float, 2>*>(shared_floats());
  float* copy = shared_floats() + 2 * kHalfWarps;
  const int dim = op.head_dim, width = piece.count(op.x.width);
  const int batch =
      width == dim ? dim : min(kHalfWarps, (kSharedFloats - 2 * kHalfWarps) / dim) * dim;
  for (int done = 0; done < width; done += batch) {
    const int first = piece.first(op.x.width) + done, count = min(batch, width - done);
    if (done) __syncthreads();
    for (int i = kCount * thread(); i < count; i += kCount * THREADS) {
      store(copy + i, load<Some>(row_of(op.x, piece.row) + first + i));
    }
    __syncthreads();
    if (const int head = thread() / kLanes; head * dim < count) {
      const auto found = statistics_of(op, copy + head * dim);
      if (thread() % kLanes == 0) statistics[head] = found;
    }
    __syncthreads();
    for (int i = kCount * thread(); i < count; i += kCount * THREADS) {
      const int head = i < dim ? 0 : i / dim, column = i - head * dim;
      const Some weight = op.weight ? load<Some>(op.weight + column) : Some{};
      const Some bias = op.bias ? load<Some>(op.bias + column) : Some{};
      Some y = load<Some>(copy + i);
      FW_UNROLL for (int j = 0; j < kCount; ++j) {
        y.at[j] = (y.at[j] - statistics[head].at[0]) * statistics[head].at[1];
        if (op.weight) y.at[j] *= weight.at[j];
        if (op.bias) y.at[j] += bias.at[j];
      }
      piece.put(op.out, first + i, y);
    }
  }
}

FW_INLINE void run(const Norm& op, const auto& piece) {
  piece.kWholeGroups || op.head_dim % 4 == 0 ? normalize<4>(op, piece) : normalize<1>(op, piece);
}

FW_INLINE float activated(Activation function, float x) {
  if (function == Activation::relu) return max(0.0f, x);
  if (function == Activation::relu2) return max(0.0f, x) * x;
  if (function == Activation::identity) return x;
  if (function == Activation::gelu) return x * normal_cdf(x);
  const float gate =
      function == Activation::gelu_tanh ? fma(x * x * 0.044715f, x, x) * 1.59576912f : x;
  return times_sigmoid(function == Activation::sigmoid ? 1.0f : x, gate);
}

FW_INLINE void run(const Activate& op, const auto& piece) {
  if (!op.factor.data) {
    piece.map(op.out, [&](float x) { return activated(op.function, x); }, op.x);
  } else if (op.x.width == 1) {
    const float gate = activated(op.function, *row_of(op.x, piece.row));
    piece.map(op.out, [&](float factor) { return gate * factor; }, op.factor);
  } else {
    const auto gated = [&](float x, float factor) { return activated(op.function, x) * factor; };
    piece.map(op.out, gated, op.x, op.factor);
  }
}

FW_INLINE void run(const ClampedGLU& op, const auto& piece) {
  const auto gated = [&](float x, float up) { return clamped_gated(x, up, op.alpha, op.limit); };
  piece.map(op.out, gated, op.gate, op.up);
}

FW_INLINE void run(const PositionGain& op, const auto& piece) {
  if (thread() > 0) return;
  const auto growth = static_cast<float>(log(1.0 + piece.record.position / op.period));
  *row_of(op.out, piece.row) = 1 + op.strength * growth;
}

FW_INLINE void run(const Angles& op, const auto& piece) {
  const int pairs = op.out.width / 2;
  float* out = row_of(op.out, piece.row);
  for (int i = thread(); i < pairs; i += THREADS) {
    auto position = static_cast<float>(piece.record.position);
    if (op.shifts.data) position += row_of(op.shifts, piece.row)[static_cast<int>(op.axes[i])];
    const Turn by = turn(position * op.frequencies[i]);
    out[i] = static_cast<float>(by.cos) * op.gain;
    out[pairs + i] = static_cast<float>(by.sin) * op.gain;
  }
}

template <int kCount>
FW_INLINE void rotate(const Rotate& op, const auto& piece) {
  using Some = Run<float, kCount>;
  const float *x = row_of(op.x, piece.row), *turns = row_of(op.angles, piece.row);
  for (int i = kCount * thread(); i < piece.count(op.x.width); i += kCount * THREADS) {
    const int at = piece.first(op.x.width) + i, column = i % op.head_dim;
    Some y = load<Some>(x + at);
    if (column < 2 * op.pairs) {
      const bool is_first = column < op.pairs;
      const float* turn = turns + (is_first ? column : column - op.pairs);
      const Some cos = load<Some>(turn), sin = load<Some>(turn + op.pairs);
      const Some other = load<Some>(x + (is_first ? at + op.pairs : at - op.pairs));
      FW_UNROLL for (int j = 0; j < kCount; ++j) {
        const float own = y.at[j] * cos.at[j], turned = other.at[j] * sin.at[j];
        y.at[j] = is_first ? own - turned : own + turned;
      }
    }
    store(row_of(op.out, piece.row) + at, y);
  }
}

FW_INLINE void run(const Rotate& op, const auto& piece) {
  (op.pairs | op.head_dim) % 4 == 0 ? rotate<4>(op, piece) : rotate<1>(op, piece);
}

// A thread computes one column of four heads, which share its loads of the matrix.
FW_INLINE void run(const MixHeads& op, const auto& piece) {
  const int from = op.from_dim, to = op.to_dim, all_heads = op.x.width / from;
  const int end = piece.first(all_heads) + piece.count(all_heads);
  const int batch = kSharedFloats / from / 4 * 4;
  float* inputs = shared_floats();  // [head / 4][dimension][head % 4]
  for (int first = piece.first(all_heads); first < end; first += batch) {
    const int heads = min(batch, end - first);
    __syncthreads();
    for (int i = thread(); i < heads * from; i += THREADS) {
      const int at = first * from + i, head = i / from;
      inputs[(head / 4 * from + i % from) * 4 + head % 4] =
          (row_of(op.x, piece.row)[at] - op.centres[at]) * op.gains[at];
    }
    __syncthreads();
    for (int i = thread(); i < divide_up(heads, 4) * to; i += THREADS) {
      const int head = i / to * 4, column = i % to;
      float sums[4] = {};
#pragma unroll 16
      for (int d = 0; d < from; ++d) {
        const Quad x = load<Quad>(inputs + head * from + 4 * d);
        const float weight = op.matrix[d * to + column];
        FW_UNROLL for (int j = 0; j < 4; ++j) sums[j] = fma(weight, x.at[j], sums[j]);
      }
      FW_UNROLL for (int j = 0; j < 4; ++j) {
        if (head + j < heads) row_of(op.out, piece.row)[(first + head + j) * to + column] = sums[j];
      }
    }
  }
}

FW_INLINE void run(const AdapterSlots& op, const auto& piece) {
  const auto first = static_cast<float>(int64_t{piece.record.adapter} * op.num_experts);
  piece.each_column(op.out.width, [&](int i) {
    row_of(op.out, piece.row)[i] = first + row_of(op.routes, piece.row)[i];
  });
}

// A half-warp finds each coordinate of the low-rank vector. Every piece of a row needs them all.
FW_INLINE void run(const Adapt& op, const auto& piece) {
  const float slot = op.expert_slots.data ? *row_of(op.expert_slots, piece.row)
                                          : static_cast<float>(piece.record.adapter);
  const bool is_known = slot >= 0 && slot < static_cast<float>(op.slots);
  const int first = is_known ? op.starts[static_cast<int>(slot)] : 0;
  const int ranks = is_known ? op.starts[static_cast<int>(slot) + 1] - first : 0;
  const int64_t down_stride = round_up(op.x.width, kLanes);
  const int64_t up_stride = round_up(op.y.width, kLanes);
  const float* x = row_of(op.x, piece.row / op.rows_per_input);
  float* low = shared_floats();
  for (int rank = thread() / kLanes; rank < ranks; rank += kHalfWarps) {
    const uint16_t* down = op.down + (first + rank) * down_stride;
    float sum = 0;
#pragma unroll 16
    for (int i = thread() % kLanes; i < op.x.width; i += kLanes) {
      sum = fma(half_to_float(down[i]), x[i], sum);
    }
    sum = sum_of(sum);
    if (thread() % kLanes == 0) low[rank] = sum * op.gains[first + rank];
  }
  __syncthreads();
  piece.each_column(op.out.width, [&](int i) {
    float total = row_of(op.y, piece.row)[i];
#pragma unroll 8
    for (int rank = 0; rank < ranks; ++rank) {
      total = fma(half_to_float(op.up[(first + rank) * up_stride + i]), low[rank], total);
    }
    row_of(op.out, piece.row)[i] = total;
  });
}

FW_INLINE void run(const Quantize& op, const auto& piece) {
  const int width = op.x.width;
  for (int i = 4 * thread(); i < round_up(piece.count(width), kGroup); i += 4 * THREADS) {
    const int at = piece.first(width) + i;
    Quad x = load<Quad>(row_of(op.x, piece.row) + at);
    FW_UNROLL for (int j = 0; j < 4; ++j) x.at[j] = at + j < width ? x.at[j] : 0;
    quantize(op.out, piece.row, at, x);
  }
}

FW_INLINE void run(const Select& op, const auto& piece) {
  const Rows chosen{row_of(op.x, record_of<Draw>(piece.step, piece.row).row), op.x.width, 0};
  piece.map(op.out, [](float x) { return x; }, chosen);
}

FW_INLINE void run(const Pooling& op, const auto& piece) {
  const Draw& rows = record_of<Draw>(piece.step, piece.row);
  const auto tokens = static_cast<float>(rows.end_row - rows.row);
  const bool takes_max = op.mode == PoolingMode::max;
  const float divisor = takes_max ? 1 : op.mode == PoolingMode::mean ? tokens : sqrtf(tokens);
  piece.each_column(op.out.width, [&](int i) {
    float pooled = row_of(op.x, rows.row)[i];
    for (int other = rows.row + 1; other < rows.end_row; ++other) {
      const float x = row_of(op.x, other)[i];
      pooled = takes_max ? (x > pooled ? x : pooled) : pooled + x;
    }
    row_of(op.out, piece.row)[i] = pooled / divisor;
  });
}

FW_INLINE void run(const StoreKV& op, const auto& piece) {
  const Pages& cache = op.cache;
  const int dim = cache.head_dim, padded = round_up(dim, kLanes);
  const int position = piece.record.position, slot = position % kLanes;
  const int block = table_of(piece.step, piece.record, cache.cache_group)[position / kLanes];
  const int first = piece.first(cache.kv_heads), heads = piece.count(cache.kv_heads);
  // The keys of all heads come first, and then their values. A half-warp stays within one of them.
  const int vectors = cache.head_bytes == cache.key_bytes ? heads : 2 * heads;
  for (int i = thread(); i < vectors * padded; i += THREADS) {
    const int index = i / padded, d = i % padded;
    const bool is_key = index < heads;
    const int head = first + (is_key ? index : index - heads);
    const float* x = row_of(is_key ? op.keys : op.values, piece.row) + head * dim;
    uint8_t* page = key_page(cache, block, head) + (is_key ? 0 : cache.key_bytes);
    const KVFormat format = is_key ? cache.key_format : cache.value_format;
    if (format != KVFormat::f16) {
      if (d < kLanes) Entry{x, page, dim, slot, is_key}.put(format);
    } else if (d < dim || !is_key) {
      const uint16_t half = float_to_half(d < dim ? clamp(x[d], -kLargestHalf, kLargestHalf) : 0);
      store(page + 2 * (is_key ? d * kLanes + slot : slot * padded + d), half);
    }
  }
}

template <int kCount>
FW_INLINE void merge_spans(const MergeSpans& op, const auto& piece) {
  using Some = Run<float, kCount>;
  constexpr int kBatch = 4;  // spans whose loads are in flight at once
  const int dim = op.head_dim, width = op.x.width, heads = width / dim;
  const int first = first_seen(op.window, piece.record.position) / kSpanTokens;
  const int last = piece.record.position / kSpanTokens;
  for (int i = kCount * thread(); i < piece.count(width); i += kCount * THREADS) {
    const int at = piece.first(width) + i;
    const float* own = partial_of(piece.partials, piece.record.first_partial, heads, at / dim, dim);
    Softmax softmax{}, softmaxes[kBatch];
    Some sums{}, outputs[kBatch];
    for (int span = first; span <= last; span += kBatch) {
      FW_UNROLL for (int b = 0; b < kBatch; ++b) {
        const float* partial = partial_of(own, min(span + b, last), heads, 0, dim);
        softmaxes[b] = load<Softmax>(partial);
        outputs[b] = load<Some>(partial + kPartialHeader + at % dim);
      }
      if (span == first) softmax = softmaxes[0], sums = outputs[0];
      FW_UNROLL for (int b = 0; b < kBatch; ++b) {
        if (span + b == first || span + b > last) continue;
        const Merger merged(softmax, softmaxes[b]);
        FW_UNROLL for (int j = 0; j < kCount; ++j) sums.at[j] =
            merged(sums.at[j], outputs[b].at[j]);
      }
    }
    const float gain = softmax.gain(op.sinks, at / dim);
    FW_UNROLL for (int j = 0; j < kCount; ++j) sums.at[j] *= gain;
    piece.put(op.out, at, sums);
  }
}

// Finishes attention for a row whose spans several blocks took. Other rows are finished already.
FW_INLINE void run(const MergeSpans& op, const auto& piece) {
  if (piece.record.first_partial < 0) return piece.map(op.out, [](float x) { return x; }, op.x);
  piece.kWholeGroups || op.head_dim % 4 == 0 ? merge_spans<4>(op, piece)
                                             : merge_spans<1>(op, piece);
}

}  // namespace firstword::cuda

// Causal attention over pages in place, with an online softmax.
//
// Positions fall into spans of kSpanTokens, counted from position 0. A query's result for one
// span depends on nothing else, and its spans are merged from first to last. So it gets the same
// bits whichever queries share its tile and whichever threads take its spans.
#pragma once

#include "kernels/matmul.h"
#include "kernels/pages.h"

namespace firstword::FW_ISA {

constexpr int kSpanBlocks = kSpanTokens / kLanes;
constexpr int kTileQueries = kFloatRows;

// How many vectors of keys or values fit beside this many queries.
constexpr int tile_width(int queries) { return lesser(4, kFloatAccumulators / queries); }

// Softmax over some positions, not yet divided by its sum.
struct Softmax {
  float max, sum;
};

// A few queries against one span.
struct SpanTile {
  const uint8_t* pages[kSpanBlocks];
  const uint8_t* next_pages[kSpanBlocks];  // only to prefetch
  const float* queries[kTileQueries];
  int visible[kTileQueries];  // positions of the span that each query sees; never decreasing
  Softmax softmax[kTileQueries];
  alignas(64) float scores[kTileQueries][kSpanTokens];
  alignas(64) float outputs[kTileQueries][kMaxHeadDim];
};

template <int kQueries, int kBlocks>
void score_blocks(const Attention& op, SpanTile& tile, int block) {
  const size_t to_values = op.pages.key_bytes;
  F32 sums[kQueries][kBlocks] = {};
  for (int d = 0; d < op.pages.head_dim; ++d) {
    F32 keys[kBlocks];
    FW_UNROLL for (int b = 0; b < kBlocks; ++b) {
      const uint8_t* from = tile.pages[block + b] + d * kHalfVectorBytes;
      if constexpr (kQueries < kTileQueries) prefetch(from, to_values);
      keys[b] = load_f16(from);
    }
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      const F32 query = splat(tile.queries[q][d]);
      FW_UNROLL for (int b = 0; b < kBlocks; ++b) sums[q][b] = fma(keys[b], query, sums[q][b]);
    }
  }
  FW_UNROLL for (int q = 0; q < kQueries; ++q) {
    FW_UNROLL for (int b = 0; b < kBlocks; ++b) {
      store(tile.scores[q] + (block + b) * kLanes, sums[q][b] * op.scale);
    }
  }
}

// Turns the visible scores into weights. The rest of their last block may hold anything.
inline Softmax soften(float* scores, int visible) {
  const int last = (visible - 1) / kLanes * kLanes;
  F32 top = where_greater(splat(static_cast<float>(visible - last)), lane_numbers(),
                          load(scores + last), splat(-kInfinity));
  store(scores + last, top);
  for (int i = 0; i < last; i += kLanes) top = max(top, load(scores + i));
  const float largest = max_of(top);
  F32 total = splat(0.0f);
  for (int i = 0; i <= last; i += kLanes) {
    const F32 weights = exp(load(scores + i) - largest);
    store(scores + i, weights);
    total = total + weights;
  }
  return {largest, sum_of(total)};
}

template <int kQueries, int kVectors>
void weigh_values(const Attention& op, SpanTile& tile, int vector) {
  const size_t stride = vectors_in(op.pages.head_dim) * kHalfVectorBytes;
  const size_t to_values = op.pages.key_bytes, column = vector * kHalfVectorBytes;
  F32 sums[kQueries][kVectors] = {};
  const auto add_position = [&](int position, size_t offset, bool all_see) FW_LAMBDA {
    F32 values[kVectors];
    FW_UNROLL for (int v = 0; v < kVectors; ++v) {
      const size_t at = offset + v * kHalfVectorBytes;
      if (kQueries < kTileQueries && v % 2 == 0) prefetch(tile.next_pages[position / kLanes], at);
      values[v] = load_f16(tile.pages[position / kLanes] + to_values + at);
    }
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      if (!all_see && position >= tile.visible[q]) continue;
      const F32 weight = splat(tile.scores[q][position]);
      FW_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = fma(values[v], weight, sums[q][v]);
    }
  };
  int position = 0;
  for (; position < tile.visible[0]; ++position) {
    add_position(position, (position & (kLanes - 1)) * stride + column, true);
  }
  for (; position < tile.visible[kQueries - 1]; ++position) {
    add_position(position, (position & (kLanes - 1)) * stride + column, false);
  }
  FW_UNROLL for (int q = 0; q < kQueries; ++q) {
    FW_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(tile.outputs[q] + (vector + v) * kLanes, sums[q][v]);
    }
  }
}

template <int kQueries>
void attend_span(const Attention& op, SpanTile& tile) {
  constexpr int kWidth = tile_width(kQueries);
  const int blocks = vectors_in(tile.visible[kQueries - 1]);
  for (int block = 0; block < blocks; block += kWidth) {
    with_constant<kWidth>(blocks - block, [&]<int kBlocks>() FW_LAMBDA {
      score_blocks<kQueries, kBlocks>(op, tile, block);
    });
  }
  for (int q = 0; q < kQueries; ++q) tile.softmax[q] = soften(tile.scores[q], tile.visible[q]);
  const int vectors = vectors_in(op.pages.head_dim);
  for (int vector = 0; vector < vectors; vector += kWidth) {
    with_constant<kWidth>(vectors - vector, [&]<int kVectors>() FW_LAMBDA {
      weigh_values<kQueries, kVectors>(op, tile, vector);
    });
  }
}

// One query of a task. Its output row holds the running sum until `finish`.
struct Query {
  const float* vector;
  float* out;
  int position;
  Softmax softmax;

  void start(const Attention& op, const Step& step, int kv_head, int index) {
    const int dim = op.pages.head_dim, sharing = op.queries.width / dim / op.pages.kv_heads;
    const int row = index / sharing, column = (kv_head * sharing + index % sharing) * dim;
    vector = row_of(op.queries, row) + column;
    out = row_of(op.out, row) + column;
    position = step.positions[row];
  }

  void merge(int span, Softmax next, const float* outputs, int dim) {
    if (span == 0) {
      softmax = next;
      std::memcpy(out, outputs, dim * sizeof(float));
      return;
    }
    const float largest = greater(softmax.max, next.max);
    const F32 keep = exp(splat(softmax.max - largest)), take = exp(splat(next.max - largest));
    for_lanes(dim, [&](int i, int count) FW_LAMBDA {
      store(out + i, fma(load(out + i, count), keep, load(outputs + i, count) * take), count);
    });
    softmax.max = largest;
    store(&softmax.sum, fma(splat(softmax.sum), keep, take * next.sum), 1);
  }

  void finish(int dim) const {
    const float gain = 1 / softmax.sum;
    for_lanes(dim, [&](int i, int count)
                       FW_LAMBDA { store(out + i, load(out + i, count) * gain, count); });
  }
};

FW_INLINE float* partial_of(const AttentionTask& task, int span, int query, int dim) {
  const size_t count = task.queries.end - task.queries.begin;
  return task.partials + (span * count + query) * (2 + dim);
}

inline void attend(const Attention& op, const Step& step, const AttentionTask& task) {
  const int dim = op.pages.head_dim, count = task.queries.end - task.queries.begin;
  Query queries[kTaskQueries];
  for (int i = 0; i < count; ++i) queries[i].start(op, step, task.kv_head, task.queries.begin + i);
  const int sharing = op.queries.width / dim / op.pages.kv_heads;
  const int32_t* table = step.tables[task.queries.begin / sharing];
  const int last_block = queries[count - 1].position / kLanes;

  SpanTile tile;
  int first = 0;  // queries before this one end before the span
  for (int span = task.spans.begin; span < task.spans.end; ++span) {
    for (int b = 0, block = span * kSpanBlocks; b < kSpanBlocks; ++b, ++block) {
      tile.pages[b] = key_page(op.pages, table[lesser(block, last_block)], task.kv_head);
      tile.next_pages[b] =
          key_page(op.pages, table[lesser(block + kSpanBlocks, last_block)], task.kv_head);
    }
    while (queries[first].position < span * kSpanTokens) ++first;
    for (int begin = first; begin < count; begin += kTileQueries) {
      const int size = lesser(kTileQueries, count - begin);
      for (int q = 0; q < size; ++q) {
        tile.queries[q] = queries[begin + q].vector;
        tile.visible[q] = lesser(kSpanTokens, queries[begin + q].position + 1 - span * kSpanTokens);
      }
      with_constant<kTileQueries>(size,
                                  [&]<int kSize>() FW_LAMBDA { attend_span<kSize>(op, tile); });
      for (int q = 0; q < size; ++q) {
        if (task.partials) {
          float* partial = partial_of(task, span, begin + q, dim);
          partial[0] = tile.softmax[q].max;
          partial[1] = tile.softmax[q].sum;
          std::memcpy(partial + 2, tile.outputs[q], dim * sizeof(float));
        } else {
          queries[begin + q].merge(span, tile.softmax[q], tile.outputs[q], dim);
        }
      }
    }
  }
  if (task.partials) return;
  for (int i = 0; i < count; ++i) queries[i].finish(dim);
}

// Completes queries whose spans went to several tasks, given any one of those.
inline void merge_spans(const Attention& op, const Step& step, const AttentionTask& task) {
  const int dim = op.pages.head_dim;
  for (int index = task.queries.begin; index < task.queries.end; ++index) {
    Query query{};
    query.start(op, step, task.kv_head, index);
    for (int span = 0; span * kSpanTokens <= query.position; ++span) {
      const float* partial = partial_of(task, span, index - task.queries.begin, dim);
      query.merge(span, {partial[0], partial[1]}, partial + 2, dim);
    }
    query.finish(dim);
  }
}

}  // namespace firstword::FW_ISA

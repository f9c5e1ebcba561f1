// Attention that reads the paged KV cache in place, with an online softmax. It is causal unless
// the pages say otherwise.
//
// Positions are divided into spans of kSpanTokens, counted from position 0. A query's result for
// one span depends on nothing else, and its spans are merged from first to last. So its output is
// bit-identical whichever queries share its tile and whichever threads take its spans.
//
// KV blocks before a sliding window may already belong to another sequence. No result depends on
// their contents.
#pragma once

#include "kernels/matmul.h"
#include "kernels/pages.h"

namespace firstword::FW_ISA {

constexpr int kSpanBlocks = kSpanTokens / kLanes;
constexpr int kTileQueries = kFloatRows;

// Returns how many vectors of keys or values to process at once, so that the sums for this many
// queries stay in registers. The result divides kSpanBlocks.
constexpr int tile_width(int queries) {
  return kFloatAccumulators >= 4 * queries ? 4 : kFloatAccumulators >= 2 * queries ? 2 : 1;
}

// The running state of a softmax over some positions: their largest score, and the sum of their
// weights, 2^(score - max).
struct Softmax {
  float max, sum;
};

// The inputs, scratch space and results for a few queries that attend to one span together.
struct SpanTile {
  // This span's pages come first, and then the next span's, for prefetching. Entries past the end
  // of the task repeat its last page.
  const uint8_t* pages[2 * kSpanBlocks];
  // The first tile to read a span finds its pages outside the CPU's caches, so it prefetches.
  bool first_reader;
  const float* queries[kTileQueries];
  const float* biases[kTileQueries];  // on each query's scores in this span, if there are any
  // Query q sees the span's positions in [hidden[q], visible[q]). Neither bound decreases with q.
  int hidden[kTileQueries], visible[kTileQueries];
  Softmax softmax[kTileQueries];
  alignas(64) float scores[kTileQueries][kSpanTokens];
  alignas(64) float outputs[kTileQueries][kMaxHeadDim];
};

FW_INLINE void prefetch_range(const uint8_t* base, size_t begin, size_t end) {
  for (size_t line = begin; line < end; line += 64) prefetch(base, line);
}

// Computes the queries' scores against the keys of kBlocks KV blocks. Meanwhile it prefetches those
// blocks' values, and weigh_values in turn prefetches the next span's keys.
template <class Keys, int kQueries, int kBlocks>
void score_blocks(const Attention& op, SpanTile& tile, int block) {
  constexpr int kRun = 8;
  const int dim = op.pages.head_dim;
  const uint8_t* const* pages = tile.pages + block;
  F32 sums[kQueries][kBlocks] = {};
  const auto add_dimension = [&](int first, int index) FW_LAMBDA {
    F32 keys[kBlocks];
    FW_UNROLL for (int b = 0; b < kBlocks; ++b) keys[b] = Keys::key(pages[b], first, index);
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      const F32 query = splat(tile.queries[q][size_t(first) + index]);
      FW_UNROLL for (int b = 0; b < kBlocks; ++b) sums[q][b] = fma(keys[b], query, sums[q][b]);
    }
  };
  const size_t end = op.pages.head_bytes, runs = greater(1, dim / kRun);
  const size_t share = ((end - op.pages.key_bytes) / runs + 63) / 64 * 64;
  int first = 0;
  for (size_t ahead = op.pages.key_bytes; first + kRun <= dim; first += kRun, ahead += share) {
    if (tile.first_reader) {
      FW_UNROLL for (int b = 0; b < kBlocks; ++b) {
        prefetch_range(pages[b], ahead, lesser(ahead + share, end));
      }
    }
    FW_UNROLL for (int index = 0; index < kRun; ++index) add_dimension(first, index);
  }
  if constexpr (!Keys::kScaled) {
    for (; first < dim; ++first) add_dimension(first, 0);
  }
  FW_UNROLL for (int b = 0; b < kBlocks; ++b) {
    F32 scale = splat(op.scale * 1.44269504f);  // log2(e): the softmax works in base 2.
    if constexpr (Keys::kScaled) scale = scale * load_f16(pages[b] + scales_at<Keys>(dim));
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      store(tile.scores[q] + (block + b) * kLanes, sums[q][b] * scale);
    }
  }
}

template <class Keys, int kQueries>
void score_span(const Attention& op, SpanTile& tile) {
  constexpr int kWidth = tile_width(kQueries);
  const int blocks = vectors_in(tile.visible[kQueries - 1]);
  for (int block = tile.hidden[0] / kLanes / kWidth * kWidth; block < blocks; block += kWidth) {
    const bool one_left = block + 1 == blocks;
    (one_left ? score_blocks<Keys, kQueries, 1> : score_blocks<Keys, kQueries, kWidth>)(op, tile,
                                                                                        block);
  }
}

// Turns scores into softmax weights in place, without dividing by their sum. Positions that a query
// cannot see may hold anything, so they are masked to weight 0, which changes no sum. The loops
// interleave the queries, because the work for one query is a long chain of dependent operations.
template <int kQueries>
void apply_softmax(SpanTile& tile) {
  const int begin = tile.hidden[0] / kLanes * kLanes, end = tile.visible[kQueries - 1];
  F32 tops[kQueries], totals[kQueries] = {};
  FW_UNROLL for (int q = 0; q < kQueries; ++q) tops[q] = splat(-kInfinity);
  for (int i = tile.visible[0] / kLanes * kLanes; i < end; i += kLanes) {
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      const F32 seen = splat(static_cast<float>(tile.visible[q] - i));
      float* scores = tile.scores[q] + i;
      store(scores, where_greater(seen, lane_numbers(), load(scores), splat(-kInfinity)));
    }
  }
  for (int i = begin; i < tile.hidden[kQueries - 1]; i += kLanes) {
    for (int q = 0; q < kQueries; ++q) {
      const F32 passed = splat(static_cast<float>(tile.hidden[q] - i));
      float* scores = tile.scores[q] + i;
      store(scores, where_greater(passed, lane_numbers(), splat(-kInfinity), load(scores)));
    }
  }
  for (int i = begin; i < end; i += kLanes) {
    FW_UNROLL for (int q = 0; q < kQueries; ++q) tops[q] = max(tops[q], load(tile.scores[q] + i));
  }
  FW_UNROLL for (int q = 0; q < kQueries; ++q) tile.softmax[q].max = max_of(tops[q]);
  for (int i = begin; i < end; i += kLanes) {
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      const F32 weights = exp2_of_negative(load(tile.scores[q] + i) - splat(tile.softmax[q].max));
      store(tile.scores[q] + i, weights);
      totals[q] = totals[q] + weights;
    }
  }
  FW_UNROLL for (int q = 0; q < kQueries; ++q) tile.softmax[q].sum = sum_of(totals[q]);
}

// Sums the span's values times their weights, for kVectors vectors of the head's dimensions.
// Positions that every query sees go four at a time without checks, and the others one at a time.
template <class Values, int kQueries, int kVectors>
void weigh_values(const Attention& op, SpanTile& tile, int run) {
  const size_t vector = static_cast<size_t>(run) * kVectors;
  const size_t stride = value_bytes<Values>(op.pages.head_dim), key_bytes = op.pages.key_bytes;
  F32 sums[kQueries][kVectors] = {};
  const auto add_position = [&](const uint8_t* from, int position, bool all_see) FW_LAMBDA {
    F32 values[kVectors];
    FW_UNROLL for (int v = 0; v < kVectors; ++v) values[v] = Values::value(from, vector + v);
    FW_UNROLL for (int q = 0; q < kQueries; ++q) {
      if (!all_see && (position < tile.hidden[q] || position >= tile.visible[q])) continue;
      const F32 weight = splat(tile.scores[q][position]);
      FW_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = fma(values[v], weight, sums[q][v]);
    }
  };
  const size_t share = tile.first_reader && vector == 0 ? (key_bytes / 4 + 63) / 64 * 64 : 0;
  for (int position = tile.hidden[0]; position < tile.visible[kQueries - 1];) {
    const bool aligned = position % 4 == 0 && position >= tile.hidden[kQueries - 1];
    for (; aligned && position + 4 <= tile.visible[0]; position += 4) {
      const int block = position / kLanes, slot = position % kLanes;
      const size_t ahead = slot / 4 * share;
      prefetch_range(tile.pages[kSpanBlocks + block], ahead, lesser(ahead + share, key_bytes));
      const uint8_t* from = tile.pages[block] + key_bytes + slot * stride;
      FW_UNROLL for (int i = 0; i < 4; ++i) add_position(from + i * stride, position + i, true);
    }
    const uint8_t* from = tile.pages[position / kLanes] + key_bytes + position % kLanes * stride;
    // The loop above may have reached the end. No query sees that position, so it adds nothing.
    add_position(from, position++, false);
  }
  FW_UNROLL for (int q = 0; q < kQueries; ++q) {
    FW_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(tile.outputs[q] + (vector + v) * kLanes, sums[q][v]);
    }
  }
}

// Does the same for kDims dimensions in latent attention, where the keys are the values. In a key
// page a lane is a position, so each lane sums its own over the blocks, and lanes are added last.
template <class Keys, int kQueries, int kDims>
void weigh_keys(SpanTile& tile, int dim) {
  F32 sums[kQueries][kDims] = {};
  for (int start = 0; start < tile.visible[kQueries - 1]; start += kLanes) {
    const int block = start / kLanes;
    if (tile.first_reader) {
      prefetch_range(tile.pages[kSpanBlocks + block], dim * 2 * Keys::kBits,
                     (dim + kDims) * 2 * Keys::kBits);
    }
    F32 values[kDims];
    FW_UNROLL for (int d = 0; d < kDims; ++d) {
      values[d] = Keys::key(tile.pages[block], dim / 8 * 8, dim % 8 + d);
    }
    const auto add = [&](bool all_see) FW_LAMBDA {
      FW_UNROLL for (int q = 0; q < kQueries; ++q) {
        const F32 weights = load(tile.scores[q] + start);
        const F32 seen = splat(static_cast<float>(tile.visible[q] - start));
        FW_UNROLL for (int d = 0; d < kDims; ++d) {
          const F32 sum = fma(values[d], weights, sums[q][d]);
          sums[q][d] = all_see ? sum : where_greater(seen, lane_numbers(), sum, sums[q][d]);
        }
      }
    };
    start + kLanes <= tile.visible[0] ? add(true) : add(false);
  }
  FW_UNROLL for (int q = 0; q < kQueries; ++q) {
    FW_UNROLL for (int d = 0; d < kDims; ++d) tile.outputs[q][dim + d] = sum_of(sums[q][d]);
  }
}

template <class Values, int kQueries>
void weigh_span(const Attention& op, SpanTile& tile) {
  constexpr int kWidth = tile_width(kQueries);
  // Compressed values have a scale for each position, which is folded into the weights.
  if constexpr (Values::kScaled) {
    const size_t offset = op.pages.head_bytes - kLanes * sizeof(uint16_t);
    for (int q = 0; q < kQueries; ++q) {
      for (int i = tile.hidden[q] / kLanes * kLanes; i < tile.visible[q]; i += kLanes) {
        const F32 scales = load_f16(tile.pages[i / kLanes] + offset);
        store(tile.scores[q] + i, load(tile.scores[q] + i) * scales);
      }
    }
  }
  if (values_are_keys(op.pages)) {
    for (int dim = 0; dim < op.pages.head_dim; dim += kWidth) {
      weigh_keys<Values, kQueries, kWidth>(tile, dim);
    }
    return;
  }
  const int vectors = vectors_in(op.pages.head_dim), runs = vectors / kWidth;
  for (int run = 0; run < runs; ++run) weigh_values<Values, kQueries, kWidth>(op, tile, run);
  int vector = runs * kWidth;
  if constexpr (kWidth > 2) {  // Encoders often have heads of only two vectors.
    if (vector + 2 <= vectors) {
      weigh_values<Values, kQueries, 2>(op, tile, vector / 2);
      vector += 2;
    }
  }
  for (; vector < vectors; ++vector) weigh_values<Values, kQueries, 1>(op, tile, vector);
}

inline void cap_scores(SpanTile& tile, int queries, float limit) {
  for (int q = 0; q < queries; ++q) {
    for (int i = tile.hidden[q] / kLanes * kLanes; i < tile.visible[q]; i += kLanes) {
      store(tile.scores[q] + i, soft_capped(load(tile.scores[q] + i), limit * 1.44269504f));
    }
  }
}

inline void bias_scores(SpanTile& tile, int queries) {
  for (int q = 0; q < queries; ++q) {
    float* scores = tile.scores[q];
    for (int i = tile.hidden[q] / kLanes * kLanes; i < tile.visible[q]; i += kLanes) {
      const F32 biases = load(tile.biases[q] + i, tile.visible[q] - i);
      store(scores + i, fma(biases, splat(1.44269504f), load(scores + i)));
    }
  }
}

template <int kQueries>
void attend_span(const Attention& op, SpanTile& tile) {
  with_format(op.pages.key_format, [&]<class Keys>() { score_span<Keys, kQueries>(op, tile); });
  if (op.soft_cap > 0) cap_scores(tile, kQueries, op.soft_cap);
  if (op.distance_biases) bias_scores(tile, kQueries);
  apply_softmax<kQueries>(tile);
  with_format(op.pages.value_format, [&]<class V>() { weigh_span<V, kQueries>(op, tile); });
}

FW_INLINE int first_seen(const Pages& pages, int position) {
  return pages.window ? greater(0, position + 1 - pages.window) : 0;
}

FW_INLINE int last_seen(const Pages& pages, const Step& step, int row) {
  if (pages.sees_images) return step.positions[row] + step.rows_ahead[row];
  if (!pages.bidirectional) return step.positions[row];
  const int rows_ahead = step.end_rows[row] - 1 - row;
  return step.positions[row] + (pages.window ? lesser(rows_ahead, pages.window - 1) : rows_ahead);
}

// One query head of one token. Its output row holds the unnormalized sum until `finish` divides it.
struct Query {
  const float* vector;
  float* out;
  const float* sink;                  // or null
  const float* biases;                // by the key's position, or null
  int first_position, last_position;  // that it sees
  Softmax softmax;

  void start(const Attention& op, const Step& step, int kv_head, int index) {
    const int dim = op.pages.head_dim, sharing = op.queries.width / dim / op.pages.kv_heads;
    const int row = index / sharing, column = (kv_head * sharing + index % sharing) * dim;
    vector = row_of(op.queries, row) + column;
    out = row_of(op.out, row) + column;
    sink = op.sinks ? op.sinks + column / dim : nullptr;
    const int position = step.positions[row];
    biases = op.distance_biases;
    if (biases) biases += size_t(column / dim) * (2 * op.reach + 1) + (op.reach - position);
    first_position = first_seen(op.pages, position);
    last_position = last_seen(op.pages, step, row);
  }

  // Adds one span's result to the running one, after rescaling both to the larger maximum.
  void merge(int span, Softmax next, const float* outputs, int dim) {
    if (span == first_position / kSpanTokens) {
      softmax = next;
      return for_lanes(dim, [&](int i, int count)
                                FW_LAMBDA { store(out + i, load(outputs + i, count), count); });
    }
    const float largest = greater(softmax.max, next.max);
    const F32 keep = exp2_of_negative(splat(softmax.max - largest));
    const F32 take = exp2_of_negative(splat(next.max - largest));
    for_lanes(dim, [&](int i, int count) FW_LAMBDA {
      store(out + i, fma(load(out + i, count), keep, load(outputs + i, count) * take), count);
    });
    softmax.max = largest;
    store(&softmax.sum, fma(splat(softmax.sum), keep, take * next.sum), 1);
  }

  void finish(int dim) const {
    const float sunk = sink ? max_of(exp(splat(*sink - softmax.max * 0.69314718f))) : 0;
    const float gain = 1 / (softmax.sum + sunk);
    for_lanes(dim, [&](int i, int count)
                       FW_LAMBDA { store(out + i, load(out + i, count) * gain, count); });
  }
};

FW_INLINE float* partial_of(const AttentionTask& task, int span, int query, int dim) {
  const size_t count = task.queries.end - task.queries.begin;
  return task.partials + ((span - task.first_span) * count + query) * (2 + dim);
}

// Runs one task: its queries against its spans, a tile at a time. The results are merged into the
// output, or left in task.partials if other tasks have the rest of these queries' spans.
inline void attend(const Attention& op, const Step& step, const AttentionTask& task) {
  const int dim = op.pages.head_dim, count = task.queries.end - task.queries.begin;
  Query queries[kTaskQueries];
  for (int i = 0; i < count; ++i) queries[i].start(op, step, task.kv_head, task.queries.begin + i);
  const int sharing = op.queries.width / dim / op.pages.kv_heads;
  const int32_t* table = table_of(op.pages, step, task.queries.begin / sharing);
  const int last_block =
      lesser(queries[count - 1].last_position / kLanes, task.spans.end * kSpanBlocks - 1);

  SpanTile tile;
  int first = 0, end = 0;  // The queries in [first, end) see part of the current span.
  for (int span = task.spans.begin; span < task.spans.end; ++span) {
    for (int b = 0, block = span * kSpanBlocks; b < 2 * kSpanBlocks; ++b, ++block) {
      tile.pages[b] = key_page(op.pages, table[lesser(block, last_block)], task.kv_head);
    }
    const int start = span * kSpanTokens;
    for (int b = greater(0, queries[0].first_position - start) / kLanes;
         span == task.spans.begin && b < lesser(kSpanBlocks, last_block + 1); ++b) {
      prefetch_range(tile.pages[b], 0, op.pages.key_bytes);
    }
    while (queries[first].last_position < start) ++first;
    while (end < count && queries[end].first_position < start + kSpanTokens) ++end;
    for (int begin = first; begin < end; begin += kTileQueries) {
      tile.first_reader = begin == first;
      const int size = lesser(kTileQueries, end - begin);
      for (int q = 0; q < size; ++q) {
        tile.queries[q] = queries[begin + q].vector;
        if (op.distance_biases) tile.biases[q] = queries[begin + q].biases + start;
        tile.hidden[q] = greater(0, queries[begin + q].first_position - start);
        tile.visible[q] = lesser(kSpanTokens, queries[begin + q].last_position + 1 - start);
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

// Merges the partial results of queries whose spans were divided among several tasks. `task` may be
// any one of those tasks.
inline void merge_spans(const Attention& op, const Step& step, const AttentionTask& task) {
  const int dim = op.pages.head_dim;
  for (int index = task.queries.begin; index < task.queries.end; ++index) {
    Query query{};
    query.start(op, step, task.kv_head, index);
    for (int span = query.first_position / kSpanTokens; span * kSpanTokens <= query.last_position;
         ++span) {
      const float* partial = partial_of(task, span, index - task.queries.begin, dim);
      query.merge(span, {partial[0], partial[1]}, partial + 2, dim);
    }
    query.finish(dim);
  }
}

}  // namespace firstword::FW_ISA

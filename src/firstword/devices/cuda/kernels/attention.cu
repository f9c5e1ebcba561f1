// Attention over the paged KV cache, in fp32 and in the CPU's order of arithmetic.
//
// A block takes a task's queries against one KV head, a span at a time. The span's keys and then
// its values stream through a ring of chunks in shared memory, still in their format. A thread has
// a few queries, with a few positions of the keys and then a few dimensions of the values. In
// latent attention the keys stream through a second time, in place of the values.
#include "pages.cuh"
#include "softmax.cuh"

namespace firstword::cuda {

constexpr KVFormat kKeys = KVFormat::KEY_FORMAT, kValues = KVFormat::VALUE_FORMAT;
constexpr int kDim = HEAD_DIM, kPaddedDim = round_up(kDim, kLanes);
constexpr bool kLatent = IS_LATENT, kCapped = IS_CAPPED, kBidirectional = IS_BIDIRECTIONAL;
constexpr bool kSeesImages = SEES_IMAGES;
constexpr int kSpanBlocks = kSpanTokens / kLanes;

constexpr int kSharing = SHARING_THREADS;  // these threads have the same queries
constexpr int kOwnQueries = OWN_QUERIES, kQueries = THREADS / kSharing * kOwnQueries;
constexpr int kOwnPositions = kSpanTokens / kSharing, kOwnDims = OWN_DIMS;
static_assert(kOwnDims * kSharing >= kPaddedDim && kLanes % kOwnDims == 0);

// A chunk of keys has some dimensions of every page, with gaps that keep the pages in different
// banks. A chunk of values has some whole pages.
constexpr int kStages = STAGES, kKeyGap = 32, kVectorBytes = code_bytes(kKeys, kLanes);
constexpr int kChunkVectors =
    min(kPaddedDim / kLanes, (CHUNK_BYTES / kSpanBlocks - kKeyGap) / kVectorBytes);
constexpr int kChunkDims = kChunkVectors * kLanes, kKeyChunks = divide_up(kPaddedDim, kChunkDims);
constexpr int kKeyStride = kChunkVectors * kVectorBytes + kKeyGap;
constexpr int kValueBytes = code_bytes(kValues, kDim);
constexpr int kChunkPages = kLatent ? 1 : min(kSpanBlocks, CHUNK_BYTES / kValueBytes);
static_assert(kChunkVectors > 0 && kChunkPages > 0 && kStages >= 2);

struct Shared {
  alignas(16) uint8_t chunks[kStages][CHUNK_BYTES];
  alignas(16) float queries[kQueries][kPaddedDim];
  alignas(16) float scores[kQueries][kSpanTokens];  // and then the softmax's weights
  const uint8_t* pages[kSpanBlocks];                // null if no query sees the block
  Levels levels;
  Softmax softmax[kQueries];
  int positions[kQueries];                       // queries past the task's end repeat its last
  float weighed[kLatent ? kQueries * kDim : 1];  // a span's outputs, on their way to their threads
};

// The positions of a span that a query sees, counted from the span's start.
struct Seen {
  int begin, end;

  // `first` is the record of the task's first row, and `first_row` its number.
  FW_INLINE Seen(const Attention& op, const StepRow& first, int first_row, int position, int span) {
    const int window = op.cache.window, row = first_row + position - first.position;
    int stop = position + 1;
    if (kBidirectional) stop = window ? min(first.length, position + window) : first.length;
    if (kSeesImages) stop += record_of(op.launch.step, row).rows_ahead;
    begin = max(0, first_seen(window, position) - span * kSpanTokens);
    end = min(kSpanTokens, stop - span * kSpanTokens);
  }
  FW_INLINE bool has(int position) const { return begin <= position && position < end; }
};

FW_INLINE int first_own_query() { return thread() / kSharing * kOwnQueries; }
FW_INLINE int first_own_position() { return thread() % kSharing * kOwnPositions; }
FW_INLINE int first_own_dim() { return thread() % kSharing * kOwnDims; }

using Outputs = float[kOwnQueries][kOwnDims];
using Scores = float[kOwnQueries][kOwnPositions];

// One span on its way through a block.
struct Span {
  const Attention& op;
  Shared& shared;
  int number, first_block, end_block;
  const StepRow& record;  // of the task's first row
  int first_row;
  bool works;  // whether any of this thread's queries belongs to the task

  FW_INLINE Seen seen(int query) const {
    return {op, record, first_row, shared.positions[query], number};
  }

  FW_INLINE void copy(int chunk) const {
    uint8_t* to = shared.chunks[chunk % kStages];
    if (chunk < (kLatent ? 2 : 1) * kKeyChunks) {
      if (kLatent) chunk %= kKeyChunks;
      constexpr int kCopiers = THREADS / kSpanBlocks, kBytes = kChunkVectors * kVectorBytes;
      const int block = thread() / kCopiers, first = thread() % kCopiers * 16;
      const bool is_seen = shared.pages[block];
      const uint8_t* page = is_seen ? shared.pages[block] : op.cache.data;
      const int left = is_seen ? min(kBytes, code_bytes(kKeys, kDim) - chunk * kBytes) - first : 0;
      FW_UNROLL for (int at = 0; at < kBytes; at += 16 * kCopiers) {
        copy_async(to + block * kKeyStride + first + at, page + chunk * kBytes + first + at,
                   at < left);
      }
    } else if (!kLatent) {
      FW_UNROLL for (int i = 0; i < kChunkPages; ++i) {
        const int block = first_block + (chunk - kKeyChunks) * kChunkPages + i;
        if (block >= end_block) break;
        const uint8_t* page = shared.pages[block] + op.cache.key_bytes + 16 * thread();
        FW_UNROLL for (int at = 0; at < kValueBytes; at += 16 * THREADS) {
          copy_async(to + i * kValueBytes + 16 * thread() + at, page + at,
                     at + 16 * thread() < kValueBytes);
        }
      }
    }
    commit_copies();
  }

  // Waits for a chunk, and refills the place of the one before it.
  FW_INLINE const uint8_t* take(int chunk) const {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    copy(chunk + kStages - 1);
    return shared.chunks[chunk % kStages];
  }

  // `keys` has the sixteen dimensions from `first` on.
  FW_INLINE void add_dimensions(const uint8_t* keys, int first, Scores& sums) const {
    FW_UNROLL for (int run = 0; run < kLanes; run += 4) {
      Quad queries[kOwnQueries];
      FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
        queries[q] = load<Quad>(shared.queries[first_own_query() + q] + first + run);
      }
      FW_UNROLL for (int d = 0; d < 4; ++d) {
        if (kDim < kPaddedDim && first + run + d >= kDim) return;
        float key[kOwnPositions];
        decode_keys<kKeys>(keys, run + d, first_own_position() % kLanes, shared.levels, key);
        FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
          FW_UNROLL for (int p = 0; p < kOwnPositions; ++p) {
            sums[q][p] = fma(key[p], queries[q].at[d], sums[q][p]);
          }
        }
      }
    }
  }

  FW_INLINE void score() const {
    const int block = first_own_position() / kLanes;
    const bool is_seen = works && first_block <= block && block < end_block;
    float scales[kOwnPositions];
    if (kKeys != KVFormat::f16 && is_seen) {
      const uint8_t* stored = shared.pages[block] + code_bytes(kKeys, kDim);
      decode_plain<KVFormat::f16>(stored + first_own_position() % kLanes * 2, scales);
    }
    Scores sums = {};
#pragma unroll 1
    for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
      const uint8_t* keys = take(chunk) + block * kKeyStride;
      const int end = is_seen ? min(kPaddedDim, (chunk + 1) * kChunkDims) : 0;
#pragma unroll 1
      for (int first = chunk * kChunkDims; first < end; first += kLanes, keys += kVectorBytes) {
        add_dimensions(keys, first, sums);
      }
    }
    if (!is_seen) return;
    const float base = op.scale * 1.44269504f;  // log2(e): the softmax works in base 2.
    FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
      Run<float, kOwnPositions> scores;
      FW_UNROLL for (int p = 0; p < kOwnPositions; ++p) {
        scores.at[p] = sums[q][p] * (kKeys == KVFormat::f16 ? base : base * scales[p]);
        if (kCapped) scores.at[p] = soft_capped(scores.at[p], op.soft_cap * 1.44269504f);
      }
      store(shared.scores[first_own_query() + q] + first_own_position(), scores);
    }
  }

  // A half-warp turns one query's scores into weights. A compressed value's scale is folded in.
  FW_INLINE void apply_softmax(int query, int head) const {
    const Seen visible = seen(query);
    const int lane = thread() % kLanes;
    float* own = shared.scores[query] + lane;
    float scores[kSpanBlocks], top = -kInfinity, total = 0;
    FW_UNROLL for (int b = 0; b < kSpanBlocks; ++b) {
      scores[b] = visible.has(b * kLanes + lane) ? own[b * kLanes] : -kInfinity;
      if (kBidirectional && op.distance_biases && visible.has(b * kLanes + lane)) {
        const int distance = number * kSpanTokens + b * kLanes + lane - shared.positions[query];
        const float bias = op.distance_biases[head * (2 * op.reach + 1) + op.reach + distance];
        scores[b] = fma(bias, 1.44269504f, scores[b]);
      }
      top = fmaxf(top, scores[b]);
    }
    top = max_of(top);
    FW_UNROLL for (int b = 0; b < kSpanBlocks; ++b) {
      scores[b] = exp2_of_negative(scores[b] - top);
      total += scores[b];
      if (kValues != KVFormat::f16 && shared.pages[b]) {
        const uint8_t* scales = shared.pages[b] + (kLatent ? 0 : op.cache.key_bytes) + kValueBytes;
        scores[b] *= half_to_float(load<uint16_t>(scales + 2 * lane));
      }
    }
    FW_UNROLL for (int b = 0; b < kSpanBlocks; ++b) own[b * kLanes] = scores[b];
    total = sum_of(total);
    if (lane == 0) shared.softmax[query] = {top, total};
  }

  // Adds four positions. One that a query cannot see may hold NaN, so a weight of 0 would not do.
  template <bool kAllSee>
  FW_INLINE void add_values(const uint8_t* page, int block, int slot, Outputs& sums) const {
    const int first = block * kLanes + slot;
    Quad weights[kOwnQueries];
    FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
      weights[q] = load<Quad>(shared.scores[first_own_query() + q] + first);
    }
    FW_UNROLL for (int p = 0; p < 4; ++p) {
      float value[kOwnDims];
      decode_value<kValues>(page + (slot + p) * (kValueBytes / kLanes), first_own_dim(),
                            shared.levels, value);
      FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
        if (!kAllSee && !seen(first_own_query() + q).has(first + p)) continue;
        FW_UNROLL for (int d = 0; d < kOwnDims; ++d) {
          sums[q][d] = fma(value[d], weights[q].at[p], sums[q][d]);
        }
      }
    }
  }

  // A half-warp sums one dimension at a time, with a lane for each position of a page.
  FW_INLINE void weigh_keys(Outputs& sums) const {
    const int lane = thread() % kLanes, query = first_own_query();
    int ends[kOwnQueries];
    FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) ends[q] = seen(query + q).end;
#pragma unroll 1
    for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
      const uint8_t* keys = take(kKeyChunks + chunk);
      const int count = works ? min(kChunkDims, kDim - chunk * kChunkDims) : 0;
#pragma unroll 1
      for (int d = thread() % kSharing / kLanes; d < count; d += kSharing / kLanes) {
        float totals[kOwnQueries] = {};
#pragma unroll 2
        for (int block = 0; block < end_block; ++block) {
          float key[1];
          decode_keys<kKeys>(keys + block * kKeyStride, d, lane, shared.levels, key);
          const int position = block * kLanes + lane;
          FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
            if (position >= ends[q]) continue;
            totals[q] = fma(key[0], shared.scores[query + q][position], totals[q]);
          }
        }
        FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
          const float total = sum_of(totals[q]);
          if (lane == 0) shared.weighed[(query + q) * kDim + chunk * kChunkDims + d] = total;
        }
      }
    }
    __syncthreads();
    FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
      FW_UNROLL for (int d = 0; d < kOwnDims; ++d) {
        const int dim = first_own_dim() + d;
        if (works && dim < kDim) sums[q][d] = shared.weighed[(query + q) * kDim + dim];
      }
    }
  }

  FW_INLINE void weigh(Outputs& sums) const {
    if (kLatent) return weigh_keys(sums);
    const Seen first = seen(first_own_query()), last = seen(first_own_query() + kOwnQueries - 1);
#pragma unroll 1
    for (int chunk = kKeyChunks, block = first_block; block < end_block; ++chunk) {
      const uint8_t* page = take(chunk);
#pragma unroll 1
      for (const int end = min(end_block, block + kChunkPages); block < end;
           ++block, page += kValueBytes) {
        const int start = block * kLanes;
        if (!works || first_own_dim() >= kDim) continue;
        if (last.begin <= start && start + kLanes <= first.end) {
          FW_UNROLL for (int slot = 0; slot < kLanes; slot += 4)
              add_values<true>(page, block, slot, sums);
        } else if (first.begin < start + kLanes) {
#pragma unroll 1
          for (int slot = 0; slot < min(kLanes, last.end - start); slot += 4) {
            add_values<false>(page, block, slot, sums);
          }
        }
      }
    }
  }
};

FW_INLINE void attend(const Attention& op, Shared& shared, Task task, int kv_head, bool is_first) {
  const int* step = op.launch.step;
  constexpr unsigned group = GROUP_HEADS;  // the query heads of a KV head
  const int heads = op.cache.kv_heads * group;
  const int count = task.end_query - task.first_query, first_row = task.first_query / group;
  const StepRow record = record_of(step, first_row);
  const int* table = table_of(step, record, op.cache.cache_group);
  const auto row_at = [&](int query) -> int {
    return (task.first_query + min(query, count - 1)) / group;
  };
  const auto head_at = [&](int query) -> int {
    return kv_head * group + (task.first_query + query) % group;
  };
  const int window = op.cache.window,
            last_position = record.position + row_at(count - 1) - first_row;

  Outputs outputs = {};
  Softmax softmax[kOwnQueries] = {};
  for (int number = task.first_span; number < task.end_span; ++number) {
    const Span span{op,
                    shared,
                    number,
                    Seen(op, record, first_row, record.position, number).begin / kLanes,
                    divide_up(Seen(op, record, first_row, last_position, number).end, kLanes),
                    record,
                    first_row,
                    first_own_query() < count};
    __syncthreads();
    if (const int b = thread(); b < kSpanBlocks) {
      const bool is_seen = span.first_block <= b && b < span.end_block;
      shared.pages[b] =
          is_seen ? key_page(op.cache, table[number * kSpanBlocks + b], kv_head) : nullptr;
    }
    if (thread() < kQueries)
      shared.positions[thread()] = record.position + row_at(thread()) - first_row;
    __syncthreads();
    if (is_first && number == task.first_span) {
      // Nothing may be read yet, but the pages can be on their way from memory.
      constexpr int kCopiers = THREADS / kSpanBlocks;
      const uint8_t* page = shared.pages[thread() / kCopiers];
      for (int at = thread() % kCopiers * 128; IS_SPARSE && page && at < op.cache.head_bytes;
           at += 128 * kCopiers) {
        prefetch_to_l2(page + at);
      }
      begin(op.launch);
      if (IS_SPARSE) let_next_kernel_start();
    }
    if (number == task.first_span) {
      constexpr int kStep = kDim % 4 ? 1 : 4;
      for (int i = kStep * thread(); i < kQueries * kDim; i += kStep * THREADS) {
        const int query = i / kDim;
        const float* from = row_of(op.queries, row_at(query)) + head_at(query) * kDim + i % kDim;
        float* to = shared.queries[query] + i % kDim;
        kStep == 4 ? copy_async(to, from) : store(to, *from);
      }
    }
#pragma unroll 1
    for (int chunk = 0; chunk < kStages - 1; ++chunk) span.copy(chunk);
    span.score();
    __syncthreads();
#pragma unroll 1
    for (int query = thread() / kLanes; query < count; query += THREADS / kLanes)
      span.apply_softmax(query, head_at(query));
    Outputs sums = {};
    span.weigh(sums);

    FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
      const int query = first_own_query() + q;
      const Seen seen = span.seen(query);
      if (query >= count || seen.begin >= seen.end) continue;
      if (record.first_partial >= 0) {
        const int index = record_of(step, row_at(query)).first_partial + number;
        float* partial = partial_of(op.partials, index, heads, head_at(query), kDim);
        if (first_own_dim() == 0) store(partial, shared.softmax[query]);
        FW_UNROLL for (int d = 0; d < kOwnDims; ++d) {
          if (first_own_dim() + d < kDim)
            partial[kPartialHeader + first_own_dim() + d] = sums[q][d];
        }
      } else if (number == first_seen(window, shared.positions[query]) / kSpanTokens) {
        softmax[q] = shared.softmax[query];
        FW_UNROLL for (int d = 0; d < kOwnDims; ++d) outputs[q][d] = sums[q][d];
      } else {
        const Merger merged(softmax[q], shared.softmax[query]);
        FW_UNROLL for (int d = 0; d < kOwnDims; ++d) outputs[q][d] =
            merged(outputs[q][d], sums[q][d]);
      }
    }
  }

  FW_UNROLL for (int q = 0; q < kOwnQueries; ++q) {
    const int query = first_own_query() + q;
    if (record.first_partial >= 0 || query >= count) break;
    float* out = row_of(op.out, row_at(query)) + head_at(query) * kDim + first_own_dim();
    const float gain = softmax[q].gain(op.sinks, head_at(query));
    FW_UNROLL for (int d = 0; d < kOwnDims; ++d) {
      if (first_own_dim() + d < kDim) out[d] = outputs[q][d] * gain;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention(const __grid_constant__ Attention op) {
  const TaskList list = header_of(op.launch.step).lists[op.task_list];
  const int heads = op.cache.kv_heads, first = blockIdx.x;
  if (first >= list.count * heads) return sit_out(op.launch);
  if (kKeys > KVFormat::q8 || kValues > KVFormat::q8) shared_as<Shared>().levels.fill();
  for (int item = first; item < list.count * heads; item += gridDim.x) {
    const Task task = task_of(op.launch.step, list, item / heads);
    attend(op, shared_as<Shared>(), task, item % heads, item == first);
  }
}

}  // namespace firstword::cuda

// What kernels take and offer. It holds plain data only: this header is compiled for every
// instruction set, and an inline function here could end up shared between them.
#pragma once

#include "kernels/row_ops.h"
#include "kernels/types.h"

namespace firstword {

// Copies the rows that need logits to the start of `out`.
struct Select {
  Rows x, out;
};

// Reduces the rows from each logit row to the end of its sequence, in their order.
struct Pooling {
  Rows x, out;
  PoolingMode mode;
};

struct StoreKV {
  Rows keys, values;
  Pages pages;
};

// How a product with very few rows of input reads its weights: in so many long streams at once,
// with so many bytes prefetched over all of them. It changes only the speed.
struct ReadPattern {
  int streams, prefetch_bytes;
};

struct Matmul {
  Matrix matrix;
  Rows x;             // for a float matrix
  GroupRows groups;   // for a quantized one
  const float* bias;  // or null
  Rows out;
};

// Between these two, a token has a row for each of its experts, and rows are sorted by expert.
// `places` says which rows those are: [token][choice].
struct Scatter {
  const uint8_t* x;
  size_t row_bytes;
  const int32_t* places;
  int choices;
  uint8_t* out;
};

struct Combine {
  Rows x, routes;
  const int32_t* places;
  Rows out;
};

// Copies each head of a token's wide row to the narrow row that `places` gives it, or back.
struct MoveHeads {
  Rows wide, narrow;
  const int32_t* places;
  bool joins;
};

struct Attention {
  Rows queries;
  Pages pages;
  float scale;
  Rows out;
  float soft_cap = 0;            // on the scores; 0 for none
  const float* sinks = nullptr;  // for each query head, a score that has no value
  // These are added to the scores: [query head][reach + key's position - query's position].
  const float* distance_biases = nullptr;
  int reach = 0;  // no position is greater
};

// Up to kTaskQueries queries of one sequence against one KV head. With g query heads to a KV
// head, query i is head i % g of row i / g.
struct AttentionTask {
  int kv_head;
  Range queries, spans;
  // Null if the task has all of its queries' spans. Otherwise it leaves its results here, as
  // [span - first_span][query][max, sum, head_dim outputs], for merge_spans.
  float* partials;
  int first_span;
};

// A causal convolution and the gated delta rule. kernels/delta_net.h has the layout of a state.
struct DeltaNet {
  Rows qkv;
  Rows forgetting, writing;     // a column for each value head
  const float* filter;          // [tap][qkv.width], oldest tap first
  const float *rates, *biases;  // log(decay) = rate * softplus(forgetting + bias)
  int key_heads, value_heads, key_dim, value_dim, taps;
  bool tiled;  // value heads cycle through the key heads, instead of sharing with neighbours
  float* states;
  size_t head_stride, slot_stride;
  Rows out;
};

// These two have their states' layouts in kernels/state_space.h.
struct Convolve {
  Rows x;
  const float* filter;  // [tap][x.width], oldest tap first
  const float* bias;    // or null
  int taps;
  bool silu;
  float* states;
  size_t slot_stride;
  Rows out;
};

struct Scan {
  Rows xbc;    // x for each head, and then B and C for each group of heads
  Rows steps;  // a column for each head, as in the three vectors
  const float *rates, *biases, *skips;
  int heads, groups, head_dim, state_dim;
  float* states;
  size_t slot_stride;
  Rows out;
};

// One head of one sequence in a recurrent layer. It starts from the state in `source`, or from
// nothing at position 0, and leaves the new state in `target`.
struct StateTask {
  Range rows;
  int head, source, target;
};

// Up to sixteen rows of a checkpoint's matrix.
struct FloatRows {
  const uint8_t* data;
  Layout type;
  int count, columns;
  const float* importance;  // of each column; only q4_offset needs it
};

// Ranks tokens: a greater logit first, then a lower id.
struct Ranked {
  float logit;
  int32_t id;
};

// A token's weight is exp((logit - top) * inverse_temperature).
struct Distribution {
  const float* logits;
  int size;
  float top, inverse_temperature;
};

struct Kernels {
  const char* name;

#define FW_SLOT(Op, kernel) void (*kernel)(const Op&, const Step&, int row);
  FW_ROW_OPS(FW_SLOT)
#undef FW_SLOT

  // These move data between rows, so each needs a stage that is set up by hand.
  void (*select)(const Select&, const Step&, int row);
  void (*pooling)(const Pooling&, const Step&, int row);
  void (*scatter)(const Scatter&, const Step&, int row);
  void (*combine)(const Combine&, const Step&, int row);
  void (*move_heads)(const MoveHeads&, const Step&, int row);
  void (*store_kv)(const StoreKV&, const Step&, int head, Range rows);
  void (*matmul)(const Matmul&, Range panels, Range rows, ReadPattern);
  void (*attend)(const Attention&, const Step&, const AttentionTask&);
  void (*merge_spans)(const Attention&, const Step&, const AttentionTask&);
  void (*delta_net)(const DeltaNet&, const Step&, const StateTask&);
  void (*convolve)(const Convolve&, const Step&, const StateTask&);
  void (*scan)(const Scan&, const Step&, const StateTask&);

  size_t (*panel_bytes)(Layout, int columns);
  size_t (*page_bytes)(KVFormat, int head_dim);
  // False if a weight is not finite or out of range.
  bool (*pack_panel)(const FloatRows&, Layout, uint8_t* out);

  // The first in rank. Its id is -1 if any logit is NaN.
  Ranked (*best)(const float* logits, int size);
  // The first id from `from` on whose logit exceeds `floor`, or `size`.
  int (*next_above)(const float* logits, int size, int from, float floor);
  // These two see only the tokens that rank before `bound`.
  double (*mass)(const Distribution&, Ranked bound);
  int32_t (*race)(const Distribution&, Ranked bound, float min_weight, uint64_t key);
  double (*log)(double);

  // For measuring the hardware. Each returns something that depends on all of its work.
  float (*stream)(const uint8_t* data, size_t bytes, ReadPattern);
  float (*multiply_add)(int bits, int64_t count);
};

}  // namespace firstword

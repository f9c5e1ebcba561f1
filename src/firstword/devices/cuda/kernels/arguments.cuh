// The structs that Python fills in for the kernels. structs.py reads this file to learn their
// fields, so each field is declared as `type name;`, `type first, second;` or `type name[count];`.
#pragma once

#include "intrinsics.cuh"

namespace firstword::cuda {

// These three are the CPU's, and so are the enums.
constexpr int kLanes = 16;
constexpr int kGroup = 32;
constexpr int kSpanTokens = 256;

// clang-format off
enum class Layout { f32, f16, bf16, q8, q6k, q5, q4, q4_offset, q4k,
                    q5_offset, q5k, q3k, q2k, iq4_nl, iq4_xs, mxfp4, table };
// clang-format on
enum class KVFormat { f16, q8, turbo4, turbo3 };
enum class Activation { silu, gelu_tanh, gelu, sigmoid, relu, relu2, identity };
enum class EmbedIndex { token, position, token_type };
enum class PoolingMode { mean, max, mean_sqrt_len_tokens };

// A product takes its input in slices: 32 floats, or the codes of four groups. A quantized row is
// all of its slices, and then their factors: four scales and four times scale * sum(codes).
constexpr int kSliceBytes = 128;
constexpr int kFactorBytes = 32;

// Rows and vectors are padded to whole slices, so a kernel may touch what lies past their width.
struct Rows {
  float* data;
  int width, stride;  // both in floats; the width of a quantized row is its number of codes
};

struct Matrix {
  const uint8_t* data;
  Layout layout;
  int columns, panel_bytes;
};

// One layer's KV cache: for each block, for each head, a page of keys and a page of values. In
// latent attention the keys are also the values, and then head_bytes equals key_bytes.
struct Pages {
  uint8_t* data;
  int64_t block_stride;
  KVFormat key_format, value_format;
  int kv_heads, head_dim, key_bytes, head_bytes, window, cache_group;
};

// ---- A step, as step_data.py lays it out. A field that ends in _at is an index into its words.

struct TaskList {
  int tasks_at, count;
};

struct StepHeader {
  int rows, padding;
  TaskList lists[31];
};

// One follows the header for each row of the body.
struct StepRow {
  int token, position;
  int tables_at, group_stride;  // the sequence's block table, and those of later cache groups
  int first_partial;            // where attention leaves its spans' results, or -1 if unsplit
  int first_row;                // its sequence's first row in this step
  int token_type, length;       // the length counts its sequence's positions up to this step's end
  int adapter;
  int rows_ahead;  // how many later rows it sees, where the rows of an image see each other
};

// Some queries against some spans. With g query heads to a KV head, query i is head i % g of row
// i / g. A task of a recurrent layer has a sequence's rows as its queries.
struct Task {
  int first_query, end_query, first_span, end_span;
};

// One follows the header for each row of the head. firstword/step.py describes the settings.
struct Draw {
  double top_p;
  uint64_t key;
  int row;        // of the body
  int result_at;  // in the results: the token, its log-probability, a count, and that many pairs
  float temperature, min_p;
  int top_k, vocab_size;
  int top_logprobs, given_token;  // -1 for none
  int edits_at;                   // 0 for none
  int end_row;                    // of the body: where the rows of its sequence end
  int adapter, padding;
};

// Each list of ids is followed by its floats, if it has any.
struct Edits {
  float repetition_penalty, frequency_penalty, presence_penalty;
  int biased_at, biased, seen_at, seen, mask_at, mask_words, banned_at, banned, ends_at, ends;
};

// Every kernel's arguments start with this.
struct Launch {
  const int* step;
  // The nanoseconds spent in this kernel's stage, and in that of the kernel before it, if any.
  uint64_t* clock;
  uint64_t* previous_clock;
};

// ---- Row operations. Each has the name of its class in Python. Its Rows are the call's inputs in
// order and then `out`, and every other field is the attribute of that name.

struct Embed {
  Matrix table;
  EmbedIndex index;
  Rows out;
};

struct Constant {
  Rows out;
  const float* values;
};

struct Add {
  Rows a, b, out;
};

struct Scale {
  Rows x, out;
  float gain;
};

struct SoftCap {
  Rows x, out;
  float limit;
};

struct Clamp {
  Rows x, out;
  float low, high;
};

struct Columns {
  Rows x, out;
  int first, count, period;
};

struct Repeat {
  Rows x, out;
  int times;
};

struct Concatenate {
  Rows a, b, out;
  int heads;
};

struct Norm {
  Rows x, out;
  const float* weight;
  const float* bias;
  int head_dim, centre;
  float epsilon;
};

struct Activate {
  Rows x, factor, out;
  Activation function;
};

struct ClampedGLU {
  Rows gate, up, out;
  float alpha, limit;
};

struct PositionGain {
  Rows out;
  float strength;
  int period;
};

struct Angles {
  Rows shifts, out;
  const float* axes;
  const float* frequencies;
  float gain;
};

struct Rotate {
  Rows x, angles, out;
  int pairs, head_dim;
};

struct MixHeads {
  Rows x, out;
  const float* centres;
  const float* gains;
  const float* matrix;
  int from_dim, to_dim;
};

struct AdapterSlots {
  Rows routes, out;
  int num_experts;
};

// `down` and `up` hold f16, and their rows are padded to whole vectors.
struct Adapt {
  Rows y, x, expert_slots, out;
  const uint16_t* down;
  const uint16_t* up;
  const float* gains;
  const int* starts;
  int slots, rows_per_input;
};

struct Quantize {
  Rows x, out;
};

struct Route {
  Rows logits, out;
  const float* gains;
  int choices, normalize;
};

struct SigmoidRoute {
  Rows logits, out;
  const float* biases;
  int choices, normalize, groups, kept_groups;
  float epsilon, gain;
};

struct SplitHeads {
  Rows x, out;
};

struct JoinHeads {
  Rows x, out;
};

struct Select {
  Rows x, out;
};

struct Pooling {
  Rows x, out;
  PoolingMode mode;
};

struct Combine {
  Rows x, routes, out;
};

struct StoreKV {
  Rows keys, values;
  Pages cache;
};

struct MergeSpans {
  Rows x, out;
  int head_dim, window;
  const float* sinks;
};

// ---- The kernels' own arguments.

struct RowCall {
  uint64_t op[13];
};

struct RowChain {
  Launch launch;
  const float* partials;
  int fanout, has_step_rows;
  RowCall calls[8];
};

struct Product {
  const uint8_t* weights;  // for experts, an array with the address of each one's
  const float* bias;       // for experts, one after another
  Rows out;
  int first_tile;  // the blockIdx.y of its first outputs
};

// Rows that chose the same expert, as a range of the sorted rows.
struct ExpertTile {
  int expert, first, count;
};

struct Products {
  Launch launch;
  Rows x;
  int panel_bytes, count;
  Product products[4];
  const ExpertTile* tiles;  // null unless these are experts
  const int* sorted_rows;
  int rows_per_input;  // how many of the experts' rows share a row of x
};

struct Sorting {
  Launch launch;
  Rows routes;
  ExpertTile* tiles;
  int* sorted_rows;
  int experts, tile_rows, most_tiles;
};

struct Attention {
  Launch launch;
  Rows queries, out;
  Pages cache;
  float* partials;
  const float* sinks;
  const float* distance_biases;  // [head][reach + key's position - query's position], or null
  float scale, soft_cap;
  int task_list, reach;
};

// A recurrent layer's part of the states, and the list that has a task for each sequence.
struct States {
  float* data;
  int64_t slot_stride;
  int cache_group, task_list;
};

struct Convolve {
  Launch launch;
  Rows x, out;
  const float* filter;  // [channel][tap]
  const float* bias;
  States states;
  int taps, silu;
};

struct Scan {
  Launch launch;
  Rows xbc, steps, out;
  const float* rates;
  const float* biases;
  const float* skips;
  States states;
  int groups;
};

struct DeltaNet {
  Launch launch;
  Rows qkv, forgetting, writing, out;
  Rows tokens;          // for each value head: query, key, value, decay, strength and overlap
  const float* filter;  // [channel][tap]
  const float* rates;
  const float* biases;
  States states;
  int head_stride, key_heads, value_heads, taps, tiled;
};

struct Sampling {
  Launch launch;
  Rows logits, edited, candidates;
  int* results;
};

struct Reading {
  Launch launch;
  uint32_t* data;
};

}  // namespace firstword::cuda

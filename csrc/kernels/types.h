// The constants, buffers and formats that all kernels share.
#pragma once

#include <cstddef>
#include <cstdint>

namespace firstword {

// Changing any of these three changes the bits of every result.
constexpr int kLanes = 16;        // of a vector; also rows of a panel and tokens of a KV block
constexpr int kGroup = 32;        // inputs that share a quantization scale
constexpr int kSpanTokens = 256;  // positions that attention takes through one softmax

constexpr int kMaxHeadDim = 576;
constexpr int kTaskQueries = 48;
constexpr int kMaxExperts = 1024;
constexpr int kMaxStateDim = 256;
constexpr int kMaxTaps = 8;
constexpr int kConvolvedChannels = 256;  // in one task
constexpr int kMaxRank = 1024;           // of a LoRA adapter
constexpr int kRankGroup = 4;            // every rank is padded to a multiple of this

// Declares an enum and an array of its names. The bindings look Python's strings up in that array
// and the self-check loops over it, so neither has to be told of a new value.
#define FW_ENUM_VALUE(name) name,
#define FW_ENUM_NAME(name) #name,
#define FW_NAMED_ENUM(Type, LIST)          \
  enum class Type { LIST(FW_ENUM_VALUE) }; \
  constexpr const char* k##Type##Names[] = {LIST(FW_ENUM_NAME)}

// The float layouts must come first, with bf16 as their last.
// clang-format off
#define FW_LAYOUTS(X)                                                \
  X(f32) X(f16) X(bf16) X(q8) X(q6k) X(q5) X(q4) X(q4_offset) X(q4k) \
  X(q5_offset) X(q5k) X(q3k) X(q2k) X(iq4_nl) X(iq4_xs) X(mxfp4) X(table)
// clang-format on
#define FW_KV_FORMATS(X) X(f16) X(q8) X(turbo4) X(turbo3)
#define FW_ACTIVATIONS(X) X(silu) X(gelu_tanh) X(gelu) X(sigmoid) X(relu) X(relu2) X(identity)
#define FW_EMBED_INDICES(X) X(token) X(position) X(token_type)
#define FW_POOLING_MODES(X) X(mean) X(max) X(mean_sqrt_len_tokens)

FW_NAMED_ENUM(Layout, FW_LAYOUTS);
FW_NAMED_ENUM(KVFormat, FW_KV_FORMATS);
FW_NAMED_ENUM(Activation, FW_ACTIVATIONS);
FW_NAMED_ENUM(EmbedIndex, FW_EMBED_INDICES);
FW_NAMED_ENUM(PoolingMode, FW_POOLING_MODES);

// One step's integers, which the bindings have already checked.
struct Step {
  const int32_t* tokens;                // by row
  const int32_t* positions;             // by row
  const int32_t* token_types;           // by row
  const int32_t* adapters;              // by row
  const int32_t* rows_ahead;            // by row: the later positions of its image, if it sees them
  const int32_t* end_rows;              // by row: where the rows of its sequence end
  const int32_t* const* const* tables;  // [cache group][row]: the block table of the row's sequence
  const int32_t* logit_rows;
};

struct Range {
  int begin, end;
};

struct Rows {
  float* data;
  int width;
  size_t stride;
};

// Thirty-two activations as int8, with the sums that products need of them. It fills a cache line.
struct Group {
  int8_t codes[kGroup];
  float scale;
  float sum;           // scale * sum(codes)
  int32_t bias;        // -128 * sum(codes)
  int32_t first_bias;  // the same for the first sixteen
  // Some dot products keep two int16 sums: of the first two codes in every four, and of the last
  // two. These are minus those sums: for the first sixteen codes, the last sixteen, and all.
  int16_t word_biases[3][2];
  int32_t neighbour_products;  // codes[0] * codes[1] + codes[2] * codes[3] + ...
};
static_assert(sizeof(Group) == 64);

struct GroupRows {
  Group* data;
  int width;  // in groups, like the stride
  size_t stride;
};

// Panels of sixteen output rows; kernels/layouts.h has the bytes of each layout.
struct Matrix {
  Layout layout;
  int rows, columns;
  const uint8_t* data;
  size_t panel_bytes;
};

// One layer's KV cache: for each block, for each head, a page of keys and a page of values. In
// latent attention the keys are also the values, and then head_bytes equals key_bytes.
struct Pages {
  uint8_t* data;
  KVFormat key_format, value_format;
  int kv_heads, head_dim;
  size_t key_bytes, head_bytes, block_stride;
  int window;                  // positions that a query sees, its own included; 0 for all
  int cache_group;             // whose block tables number these blocks
  bool bidirectional = false;  // a query also sees ahead in the step, as far as it sees back
  bool sees_images = false;    // a query also sees its row's `rows_ahead` later positions
};

}  // namespace firstword

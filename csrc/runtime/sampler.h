// From a row of logits to a token, and to log-probabilities.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernels/api.h"

namespace firstword {

struct Filters {
  float temperature;  // 0 is greedy
  int top_k;          // 0 is off
  double top_p;
  float min_p;
};

// The changes that are made to a copy of the logits before a token is drawn, in this order. An id
// outside the row is passed over. firstword/step.py describes each field.
struct LogitEdits {
  std::span<const int32_t> bias_ids;
  std::span<const float> biases;
  std::span<const int32_t> seen_ids;
  std::span<const float> seen_counts;
  float repetition_penalty, frequency_penalty, presence_penalty;
  std::span<const uint8_t> mask;  // empty, or a bit for each logit
  std::span<const int32_t> banned_ids, early_end_ids;
};

// What is wanted of one row of logits.
struct Draw {
  Filters filters;
  uint64_t key;  // the noise depends on it and on a token's id alone
  std::optional<int> top_logprobs;
  std::optional<int32_t> given_token;  // nothing is drawn, and this one is reported
  int vocab_size;                      // later logits are ignored
  std::optional<LogitEdits> edits;
};

struct Sample {
  int32_t token;  // -1 if the logits hold NaN or their largest is not finite
  float logprob;  // under the unedited logits, if `top_logprobs` asked for it
  std::vector<std::pair<int32_t, float>> top;
};

Sample sample(const Kernels& kernels, const float* logits, const Draw& draw);

}  // namespace firstword

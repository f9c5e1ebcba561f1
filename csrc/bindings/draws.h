// Checks the draws that Python hands over, which are the named tuples of firstword/step.py.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "runtime/sampler.h"

namespace firstword {

using Ids = Dense<const int32_t, 1>;
using PythonEdits =
    std::tuple<Ids, Vector, Ids, Vector, float, float, float, Dense<const uint8_t, 1>, Ids, Ids>;
using PythonDraw =
    std::tuple<float, int, double, float, uint64_t, std::optional<int>, std::optional<int32_t>,
               std::optional<int>, std::optional<PythonEdits>>;
using PythonSample = std::tuple<int32_t, float, std::vector<std::pair<int32_t, float>>>;

template <class T>
std::span<const T> span_of(const Dense<const T, 1>& array) {
  if (sizeof(T) > 1 && array.size() > 0) require_aligned(array.data());
  return {array.data(), array.size()};
}

inline LogitEdits checked_edits(const PythonEdits& edits, size_t vocab_size) {
  const auto& [bias_ids, biases, seen_ids, counts, repetition, frequency, presence, mask,
               banned_ids, early_end_ids] = edits;
  require(bias_ids.size() == biases.size() && seen_ids.size() == counts.size(),
          "each id needs a bias or a count");
  require(mask.size() == 0 || 8 * mask.size() >= vocab_size, "the mask is too short");
  return {span_of(bias_ids),
          span_of(biases),
          span_of(seen_ids),
          span_of(counts),
          repetition,
          frequency,
          presence,
          span_of(mask),
          span_of(banned_ids),
          span_of(early_end_ids)};
}

// The result points into the arrays of `draw`. `width` is that of a row of logits.
inline Draw checked_draw(const PythonDraw& draw, int width) {
  const auto& [temperature, top_k, top_p, min_p, key, top_logprobs, given_token, limit, edits] =
      draw;
  require(temperature >= 0 && temperature <= 1e30f && top_k >= 0 && top_p >= 0 && top_p <= 1 &&
              min_p >= 0 && min_p <= 1,
          "a sampling setting is out of range");
  require(top_logprobs.value_or(0) >= 0, "the count of log-probabilities is negative");
  const int vocab_size = std::min(width, limit.value_or(width));
  require(given_token.value_or(0) >= 0 && given_token.value_or(0) < vocab_size,
          "a token is out of range");
  Draw checked{{temperature, top_k, top_p, min_p}, key, top_logprobs, given_token, vocab_size, {}};
  if (edits) checked.edits = checked_edits(*edits, vocab_size);
  return checked;
}

inline PythonSample to_python(Sample sample) {
  return {sample.token, sample.logprob, std::move(sample.top)};
}

}  // namespace firstword

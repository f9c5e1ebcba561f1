// From a row of logits to a token, and to log-probabilities.
#pragma once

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

// The noise depends on `key` and the token's id alone. -1 if the logits hold NaN or their
// largest is not finite.
int32_t sample(const Kernels& kernels, std::span<const float> logits, Filters filters,
               uint64_t key);

// The first `count` tokens in rank, in no order. Tokens at -infinity are left out.
std::vector<Ranked> first_ranked(const Kernels& kernels, std::span<const float> logits, int count);
bool ranks_before(Ranked a, Ranked b);

// log(sum(exp(logits))); NaN where `sample` gives -1.
double log_total(const Kernels& kernels, std::span<const float> logits);

}  // namespace firstword

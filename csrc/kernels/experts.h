// A mixture of experts: choosing them, and moving rows to them and back.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

inline void route(const Route& op, const Step&, int row) {
  const float* logits = row_of(op.logits, row);
  const int experts = op.logits.width, choices = op.out.width / 2;
  float *numbers = row_of(op.out, row), *weights = numbers + choices;

  // An insertion sort that keeps the best few. A tie goes to the lower number.
  int best[kMaxExperts + 1] = {};
  for (int expert = 0; expert < experts; ++expert) {
    int at = lesser(expert, choices);
    for (; at > 0 && logits[expert] > logits[best[at - 1]]; --at) best[at] = best[at - 1];
    best[at] = expert;
  }

  float shares[kMaxExperts];
  F32 totals = splat(0.0f);
  for_lanes(experts, [&](int i, int count) FW_LAMBDA {
    const F32 share = exp(load(logits + i, count, -kInfinity) - logits[best[0]]);
    store(shares + i, share);
    totals = totals + share;
  });
  float total = sum_of(totals);
  if (op.normalize) {
    total *= 0;  // a NaN stays
    for (int i = 0; i < choices; ++i) total += shares[best[i]];
  }
  for (int i = 0; i < choices; ++i) {
    numbers[i] = static_cast<float>(best[i]);
    weights[i] = shares[best[i]] / total * (op.gains ? op.gains[best[i]] : 1);
  }
}

inline void scatter(const Scatter& op, const Step&, int row) {
  for (int i = 0; i < op.choices; ++i) {
    std::memcpy(op.out + op.places[row * op.choices + i] * op.row_bytes, op.x + row * op.row_bytes,
                op.row_bytes);
  }
}

// Sums in the order of the token's own ranking, which no other token can change.
inline void combine(const Combine& op, const Step&, int row) {
  const int choices = op.routes.width / 2;
  const float* weights = row_of(op.routes, row) + choices;
  const int32_t* places = op.places + row * choices;
  float* out = row_of(op.out, row);
  for_lanes(op.out.width, [&](int i, int count) FW_LAMBDA {
    F32 sum = splat(0.0f);
    for (int choice = 0; choice < choices; ++choice) {
      sum = fma(load(row_of(op.x, places[choice]) + i, count), splat(weights[choice]), sum);
    }
    store(out + i, sum, count);
  });
}

}  // namespace firstword::FW_ISA

// A mixture of experts: choosing them, and moving rows to them and back.
#pragma once

#include "kernels/layouts.h"
#include "kernels/math.h"

namespace firstword::FW_ISA {

// An insertion sort that keeps the numbers of the best few. A tie goes to the lower number. `best`
// needs room for one more.
FW_INLINE void find_best(const float* scores, int count, int wanted, int* best) {
  for (int index = 0; index < count; ++index) {
    int at = lesser(index, wanted);
    for (; at > 0 && scores[index] > scores[best[at - 1]]; --at) best[at] = best[at - 1];
    best[at] = index;
  }
}

inline void route(const Route& op, const Step&, int row) {
  const float* logits = row_of(op.logits, row);
  const int experts = op.logits.width, choices = op.out.width / 2;
  float *numbers = row_of(op.out, row), *weights = numbers + choices;
  int best[kMaxExperts + 1] = {};
  find_best(logits, experts, choices, best);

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

// Sets the scores of all but the best groups to minus infinity. A group's two best speak for it.
inline void keep_best_groups(const SigmoidRoute& op, float* scores) {
  const int size = op.logits.width / op.groups;
  float totals[kMaxExperts];
  int best[kMaxExperts + 1] = {};
  for (int group = 0; group < op.groups; ++group) {
    const float* own = scores + group * size;
    find_best(own, size, 2, best);
    totals[group] = own[best[0]] + own[best[1]];
  }
  find_best(totals, op.groups, op.groups, best);
  for (int rank = op.kept_groups; rank < op.groups; ++rank) {
    for (int i = 0; i < size; ++i) scores[best[rank] * size + i] = -kInfinity;
  }
}

inline void sigmoid_route(const SigmoidRoute& op, const Step&, int row) {
  const int experts = op.logits.width, choices = op.out.width / 2;
  float shares[kMaxExperts], scores[kMaxExperts];
  F32 spoiled = splat(0.0f);  // A NaN among the logits makes every weight NaN.
  for_lanes(experts, [&](int i, int count) FW_LAMBDA {
    const F32 share = times_sigmoid(splat(1.0f), load(row_of(op.logits, row) + i, count));
    store(shares + i, share);
    store(scores + i, op.biases ? share + load(op.biases + i, count) : share);
    spoiled = spoiled + share * 0.0f;
  });
  if (op.kept_groups < op.groups) keep_best_groups(op, scores);
  int best[kMaxExperts + 1] = {};
  find_best(scores, experts, choices, best);
  float total = sum_of(spoiled) + (op.normalize ? op.epsilon : 1);
  for (int i = 0; op.normalize && i < choices; ++i) total += shares[best[i]];
  float* out = row_of(op.out, row);
  for (int i = 0; i < choices; ++i) {
    out[i] = static_cast<float>(best[i]);
    out[choices + i] = shares[best[i]] / total * op.gain;
  }
}

inline void move_heads(const MoveHeads& op, const Step&, int row) {
  const int dim = op.narrow.width, heads = op.wide.width / dim;
  for (int head = 0; head < heads; ++head) {
    float* wide = row_of(op.wide, row) + head * dim;
    float* narrow = row_of(op.narrow, op.places[row * heads + head]);
    std::memcpy(op.joins ? wide : narrow, op.joins ? narrow : wide, dim * sizeof(float));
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

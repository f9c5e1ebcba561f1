// The row operations that choose experts, and that move rows to them and back. A token's choices
// have neighbouring rows.
#pragma once

#include "row_ops.cuh"

namespace firstword::cuda {

// Fills `best` with the scores' indices, from the highest score down. It has barriers at both ends.
FW_INLINE void sort_by_score(const float* scores, int count, int* best) {
  for (int i = thread(); i < count; i += THREADS) best[i] = 0;
  __syncthreads();
  // A score's rank is the number of those that beat it. A NaN has none, and spoils the weights.
  for (int i = thread(); i < count; i += THREADS) {
    int rank = 0;
    for (int other = 0; other < count; ++other) {
      rank += scores[other] > scores[i] || (scores[other] == scores[i] && other < i);
    }
    if (scores[i] == scores[i]) best[rank] = i;
  }
  __syncthreads();
}

FW_INLINE void run(const Route& op, const auto& piece) {
  const int experts = op.logits.width;
  float* logits = shared_floats();
  int* best = reinterpret_cast<int*>(logits + experts);
  for (int e = thread(); e < experts; e += THREADS) logits[e] = row_of(op.logits, piece.row)[e];
  sort_by_score(logits, experts, best);
  if (thread() >= kLanes) return;
  const auto share = [&](int expert) { return exp(logits[expert] - logits[best[0]]); };
  float total = 0;
  for (int e = thread(); e < experts; e += kLanes) total += share(e);
  total = sum_of(total);
  if (op.normalize) {
    total *= 0;  // a NaN stays
    for (int i = 0; i < op.choices; ++i) total += share(best[i]);
  }
  float* out = row_of(op.out, piece.row);
  for (int i = thread(); i < op.choices; i += kLanes) {
    out[i] = static_cast<float>(best[i]);
    out[op.choices + i] = share(best[i]) / total * (op.gains ? op.gains[best[i]] : 1);
  }
}

FW_INLINE void keep_best_groups(const SigmoidRoute& op, float* scores, float* totals, int* best) {
  const int size = op.logits.width / op.groups;
  __syncthreads();
  for (int group = thread(); group < op.groups; group += THREADS) {
    float first = -kInfinity, second = first;
    for (int e = group * size; e < (group + 1) * size; ++e) {
      second = max(second, min(first, scores[e]));
      first = max(first, scores[e]);
    }
    totals[group] = first + second;
  }
  sort_by_score(totals, op.groups, best);
  for (int e = thread(); e < op.logits.width; e += THREADS) {
    bool is_kept = false;
    for (int rank = 0; rank < op.kept_groups; ++rank) is_kept |= best[rank] == e / size;
    if (!is_kept) scores[e] = -kInfinity;
  }
  __syncthreads();
}

FW_INLINE void run(const SigmoidRoute& op, const auto& piece) {
  const int experts = op.logits.width;
  float *shares = shared_floats(), *scores = shares + experts, *totals = scores + experts;
  int* best = reinterpret_cast<int*>(totals + experts);
  for (int e = thread(); e < experts; e += THREADS) {
    shares[e] = times_sigmoid(1.0f, row_of(op.logits, piece.row)[e]);
    scores[e] = op.biases ? shares[e] + op.biases[e] : shares[e];
  }
  if (op.kept_groups < op.groups) keep_best_groups(op, scores, totals, best);
  sort_by_score(scores, experts, best);
  if (thread() >= kLanes) return;
  float spoiled = 0;
  for (int e = thread(); e < experts; e += kLanes) spoiled += shares[e] * 0.0f;
  float total = sum_of(spoiled) + (op.normalize ? op.epsilon : 1);
  for (int i = 0; op.normalize && i < op.choices; ++i) total += shares[best[i]];
  float* out = row_of(op.out, piece.row);
  for (int i = thread(); i < op.choices; i += kLanes) {
    out[i] = static_cast<float>(best[i]);
    out[op.choices + i] = shares[best[i]] / total * op.gain;
  }
}

FW_INLINE void run(const Combine& op, const auto& piece) {
  const int choices = op.routes.width / 2;
  const float* weights = row_of(op.routes, piece.row) + choices;
  piece.each_column(op.out.width, [&](int i) {
    float sum = 0;
#pragma unroll 8
    for (int c = 0; c < choices; ++c) {
      sum = fma(row_of(op.x, piece.row * choices + c)[i], weights[c], sum);
    }
    row_of(op.out, piece.row)[i] = sum;
  });
}

FW_INLINE void run(const SplitHeads& op, const auto& piece) {
  const int dim = op.out.width, heads = op.x.width / dim;
  const float* x = row_of(op.x, piece.row / heads) + piece.row % heads * dim;
  piece.each_column(dim, [&](int i) { row_of(op.out, piece.row)[i] = x[i]; });
}

FW_INLINE void run(const JoinHeads& op, const auto& piece) {
  const int dim = op.x.width, heads = op.out.width / dim;
  piece.each_column(op.out.width, [&](int i) {
    row_of(op.out, piece.row)[i] = row_of(op.x, piece.row * heads + i / dim)[i % dim];
  });
}

}  // namespace firstword::cuda

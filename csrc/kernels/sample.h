// The vectorized passes over a row of logits, from which runtime/sampler.cpp samples a token. api.h
// states what each returns.
#pragma once

#include "kernels/math.h"

namespace firstword::FW_ISA {

inline int next_above(const float* logits, int size, int from, float floor) {
  for (; from < size; from += kLanes) {
    const uint32_t found = greater_bits(load(logits + from, size - from, -kInfinity), splat(floor));
    if (found) return from + __builtin_ctz(found);
  }
  return size;
}

inline Ranked best(const float* logits, int size) {
  F32 top = splat(-kInfinity);
  I32 magnitudes{};
  for_lanes(size, [&](int i, int count) FW_LAMBDA {
    const F32 x = load(logits + i, count, -kInfinity);
    top = max(top, x);
    magnitudes = max(magnitudes, as<I32>(abs(x)));
  });
  // Read as an integer, only a NaN's magnitude is greater than infinity's.
  if (max_of(magnitudes) > 0x7f800000) return {0, -1};
  const float largest = max_of(top);
  for (int i = 0;; i += kLanes) {
    const F32 x = load(logits + i, size - i, -kInfinity);
    const uint32_t equal = ~greater_bits(splat(largest), x) & 0xffffu;
    if (equal) return {largest, i + __builtin_ctz(equal)};
  }
}

// Returns the unnormalized probabilities of sixteen tokens, with 0 for those that do not rank
// before `bound`.
FW_INLINE F32 weights_before(const Distribution& of, Ranked bound, int first, int count) {
  const F32 x = load(of.logits + first, count, -kInfinity), edge = splat(bound.logit);
  const F32 weights = exp((x - of.top) * of.inverse_temperature), zero = splat(0.0f);
  const F32 lower_ids = splat(static_cast<float>(bound.id - first));
  const F32 if_tied = where_greater(lower_ids, lane_numbers(), weights, zero);
  return where_greater(x, edge, weights, where_greater(edge, x, zero, if_tied));
}

inline double mass(const Distribution& of, Ranked bound) {
  // Short fp32 sums are added up in a double, because top-p needs the mass to better than 1e-6.
  constexpr int kRun = 8 * kLanes;
  double total = 0;
  for (int first = 0; first < of.size; first += kRun) {
    F32 sum = splat(0.0f);
    for_lanes(lesser(kRun, of.size - first), [&](int i, int count) FW_LAMBDA {
      sum = sum + weights_before(of, bound, first + i, count);
    });
    total += sum_of(sum);
  }
  return total;
}

FW_INLINE U32 scramble(U32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Samples a token by the Gumbel-max trick, written as a race. Each token hashes (key, id) to a
// uniform u and takes the time -log(1 - u), and the greatest weight / time wins. In this form most
// tokens are ruled out without computing a logarithm.
inline int32_t race(const Distribution& of, Ranked bound, float min_weight, uint64_t key) {
  const U32 lanes = as<U32>(round_to_int(lane_numbers()));
  const auto low_key = static_cast<uint32_t>(key), high_key = static_cast<uint32_t>(key >> 32);
  int32_t winner = -1;
  double record = 0;
  for_lanes(of.size, [&](int first, int count) FW_LAMBDA {
    const F32 weights = weights_before(of, bound, first, count);
    const U32 bits =
        scramble(scramble(lanes + (low_key + static_cast<uint32_t>(first))) ^ high_key);
    const I32 draws = as<I32>(bits >> 1);
    // A token's time is at least u, so it can beat the record only if weight > u * record. The
    // factor 0.999 leaves a margin for fp32 rounding.
    const F32 needed = to_float(draws) * static_cast<float>(record * (0.999 * 0x1p-31));
    uint32_t hopeful = greater_bits(weights, needed) & ~greater_bits(splat(min_weight), weights);
    if (!hopeful) return;
    float weight[kLanes];
    int32_t draw[kLanes];
    store(weight, weights);
    std::memcpy(draw, &draws, sizeof draw);
    for (; hopeful; hopeful &= hopeful - 1) {
      const int lane = __builtin_ctz(hopeful);
      const double speed = weight[lane] / -log(1 - (draw[lane] + 0.5) * 0x1p-31);
      if (speed > record) record = speed, winner = first + lane;
    }
  });
  return winner;
}

}  // namespace firstword::FW_ISA

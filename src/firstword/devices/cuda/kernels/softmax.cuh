// Joins the results of attention's spans, from first to last, as the CPU does.
#pragma once

#include "common.cuh"

namespace firstword::cuda {

// The state of a softmax over some positions: their largest score, and the sum of their weights.
struct alignas(8) Softmax {
  float max, sum;

  // Gives the factor that finishes a head's outputs. `sinks` may be null.
  FW_INLINE float gain(const float* sinks, int head) const {
    return 1 / (sinks ? sum + exp(sinks[head] - max * 0.69314718f) : sum);
  }
};

// Adds the next span to a running softmax, and then to each of its outputs.
struct Merger {
  float keep, take;

  FW_INLINE Merger(Softmax& running, Softmax next) {
    const float largest = max(running.max, next.max);
    keep = exp2_of_negative(running.max - largest);
    take = exp2_of_negative(next.max - largest);
    running = {largest, fma(running.sum, keep, take * next.sum)};
  }
  FW_INLINE float operator()(float running, float next) const {
    return fma(running, keep, next * take);
  }
};

// Where blocks that share a query's spans leave their results: a Softmax, and then the outputs.
constexpr int kPartialHeader = 4;
template <class Float>
FW_INLINE Float* partial_of(Float* partials, int index, int heads, int head, int dim) {
  return partials +
         (static_cast<int64_t>(index) * heads + head) * round_up(kPartialHeader + dim, 4);
}

}  // namespace firstword::cuda

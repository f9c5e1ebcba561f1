#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace firstword {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Ranked kAfterAll{-kInfinity, 0};
constexpr double kTopPSlack = 1e-6;
// 1 / temperature must stay finite. Far above this, sampling is already greedy.
constexpr float kColdest = 1e-30f;

bool usable(Ranked best) { return best.id >= 0 && std::isfinite(best.logit); }

}  // namespace

bool ranks_before(Ranked a, Ranked b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

std::vector<Ranked> first_ranked(const Kernels& kernels, std::span<const float> logits, int count) {
  const int size = static_cast<int>(logits.size());
  const auto wanted = static_cast<size_t>(count);
  std::vector<Ranked> kept;
  if (count == 0) return kept;
  float floor = -kInfinity;
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end(), ranks_before);
    kept.resize(wanted);
    floor = kept.back().logit;
  };
  for (int id = 0; (id = kernels.next_above(logits.data(), size, id, floor)) < size; ++id) {
    kept.push_back({logits[id], id});
    if (kept.size() == 2 * wanted + 32) trim();
  }
  if (kept.size() > wanted) trim();
  return kept;
}

int32_t sample(const Kernels& kernels, std::span<const float> logits, Filters filters,
               uint64_t key) {
  const int size = static_cast<int>(logits.size());
  const Ranked best = kernels.best(logits.data(), size);
  if (!usable(best)) return -1;
  if (filters.temperature < kColdest || filters.top_k == 1) return best.id;

  const Distribution distribution{logits.data(), size, best.logit, 1 / filters.temperature};
  Ranked bound = kAfterAll;
  if (filters.top_k > 0 && filters.top_k < size) {
    const auto kept = first_ranked(kernels, logits, filters.top_k);
    bound = *std::max_element(kept.begin(), kept.end(), ranks_before);
    ++bound.id;
  }
  if (filters.top_p >= 1) return kernels.race(distribution, bound, filters.min_p, key);

  // Top-p without a sort. If the winner lies outside the nucleus, so does every token that ranks
  // after it: run the same race among those before it. Each round halves the mass on average.
  const double nucleus = (filters.top_p - kTopPSlack) * kernels.mass(distribution, bound);
  if (nucleus <= 1) return best.id;  // its weight is 1
  for (;;) {
    const int32_t winner = kernels.race(distribution, bound, filters.min_p, key);
    bound = {logits[winner], winner};
    if (winner == best.id || kernels.mass(distribution, bound) < nucleus) return winner;
  }
}

double log_total(const Kernels& kernels, std::span<const float> logits) {
  const int size = static_cast<int>(logits.size());
  const Ranked best = kernels.best(logits.data(), size);
  if (!usable(best)) return std::numeric_limits<double>::quiet_NaN();
  return best.logit + kernels.log(kernels.mass({logits.data(), size, best.logit, 1}, kAfterAll));
}

}  // namespace firstword

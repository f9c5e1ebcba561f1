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

bool ranks_before(Ranked a, Ranked b) {
  return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

// Gives the first `count` tokens in rank, in no order. Tokens at -infinity are left out.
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

int32_t draw_token(const Kernels& kernels, std::span<const float> logits, Filters filters,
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

// Gives log(sum(exp(logits))), or NaN where no token could be drawn.
double log_total(const Kernels& kernels, std::span<const float> logits) {
  const int size = static_cast<int>(logits.size());
  const Ranked best = kernels.best(logits.data(), size);
  if (!usable(best)) return std::numeric_limits<double>::quiet_NaN();
  return best.logit + kernels.log(kernels.mass({logits.data(), size, best.logit, 1}, kAfterAll));
}

template <class Change>
void for_each_id(std::span<const int32_t> ids, std::vector<float>& logits, Change change) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (static_cast<size_t>(ids[i]) < logits.size()) change(logits[ids[i]], i);
  }
}

void apply_mask(std::span<const uint8_t> mask, std::vector<float>& logits) {
  for (size_t first = 0; !mask.empty() && first < logits.size(); first += 8) {
    const unsigned allowed = mask[first / 8];
    if (allowed == 0xff) continue;
    if (allowed == 0 && first + 8 <= logits.size()) {  // a grammar mostly allows few tokens
      std::fill_n(&logits[first], 8, -kInfinity);
      continue;
    }
    for (size_t bit = 0; bit < std::min<size_t>(8, logits.size() - first); ++bit) {
      logits[first + bit] = allowed >> bit & 1 ? logits[first + bit] : -kInfinity;
    }
  }
}

int32_t draw_edited(const Kernels& kernels, std::span<const float> raw, const Draw& draw) {
  const LogitEdits& edits = *draw.edits;
  // An edit could hide a NaN.
  if (kernels.best(raw.data(), draw.vocab_size).id < 0) return -1;
  std::vector<float> logits(raw.begin(), raw.end());
  for_each_id(edits.bias_ids, logits, [&](float& logit, size_t i) { logit += edits.biases[i]; });
  for_each_id(edits.seen_ids, logits, [&](float& logit, size_t i) {
    const float count = edits.seen_counts[i];
    logit = logit > 0 ? logit / edits.repetition_penalty : logit * edits.repetition_penalty;
    logit -= count * edits.frequency_penalty;
    logit -= (count > 0 ? 1.0f : 0.0f) * edits.presence_penalty;
  });
  apply_mask(edits.mask, logits);
  for_each_id(edits.banned_ids, logits, [](float& logit, size_t) { logit = -kInfinity; });

  std::vector<float> ends(edits.early_end_ids.size());
  for_each_id(edits.early_end_ids, logits, [&](float& logit, size_t i) { ends[i] = logit; });
  for_each_id(edits.early_end_ids, logits, [](float& logit, size_t) { logit = -kInfinity; });
  if (kernels.next_above(logits.data(), draw.vocab_size, 0, -kInfinity) == draw.vocab_size) {
    for_each_id(edits.early_end_ids, logits, [&](float& logit, size_t i) { logit = ends[i]; });
  }
  return draw_token(kernels, logits, draw.filters, draw.key);
}

}  // namespace

Sample sample(const Kernels& kernels, const float* row, const Draw& draw) {
  const std::span<const float> logits(row, draw.vocab_size);
  Sample result{};
  if (draw.given_token) {
    result.token = *draw.given_token;
  } else if (draw.edits) {
    result.token = draw_edited(kernels, logits, draw);
  } else {
    result.token = draw_token(kernels, logits, draw.filters, draw.key);
  }
  if (result.token < 0 || !draw.top_logprobs) return result;

  const double total = log_total(kernels, logits);
  result.logprob = static_cast<float>(logits[result.token] - total);
  auto ranked = first_ranked(kernels, logits, *draw.top_logprobs);
  std::sort(ranked.begin(), ranked.end(), ranks_before);
  for (const Ranked& entry : ranked) {
    result.top.emplace_back(entry.id, static_cast<float>(entry.logit - total));
  }
  return result;
}

}  // namespace firstword

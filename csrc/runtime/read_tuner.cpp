#include "runtime/read_tuner.h"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace firstword {
namespace {

// A pattern counts with the least of its times, since other processes can only add to them.
constexpr size_t kTrialSteps = 3 * kReadPatterns.size();
constexpr size_t kStepsBetweenTrials = 1024;

// One stage in five tries patterns, which keeps trials cheap. Steps of the golden ratio reach each
// kind of product in a layer, however many kinds there are.
bool tries_patterns(uint32_t stage_number) { return stage_number * 0x9e3779b9u < UINT32_MAX / 5; }

}  // namespace

ReadPattern ReadTuner::choose(int rows, double stage_seconds) {
  if (is_trying_) end_trial(stage_seconds);
  if (rows == 1 && tries_patterns(number_)) {
    const size_t step = steps_++ % kStepsBetweenTrials;
    if (step == 0) least_.fill(std::numeric_limits<double>::infinity());
    if (step < kTrialSteps) {
      // Stages go through the patterns out of step, so a slow moment harms no pattern by itself.
      pattern_ = (step + number_) % kReadPatterns.size();
      is_trying_ = true;
      seconds_before_ = stage_seconds;
      return kReadPatterns[pattern_];
    }
  }
  const auto& seconds = scores_.seconds;
  return kReadPatterns[std::min_element(seconds.begin(), seconds.end()) - seconds.begin()];
}

void ReadTuner::end_trial(double stage_seconds) {
  is_trying_ = false;
  least_[pattern_] = std::min(least_[pattern_], stage_seconds - seconds_before_);
  if (steps_ % kStepsBetweenTrials != kTrialSteps) return;
  const double best = *std::min_element(least_.begin(), least_.end());
  for (size_t i = 0; i < least_.size(); ++i) {
    // No pattern is twice as slow as another, unless all its runs were interrupted. Earlier trials
    // count half as much after each new one.
    const double change = std::min(least_[i], 2 * best) - scored_[i] / 2;
    scored_[i] += change;
    scores_.seconds[i] += change;
  }
}

}  // namespace firstword

#include "runtime/read_tuner.h"

#include <algorithm>
#include <limits>

namespace firstword {
namespace {

// A pattern counts with the least of its times, since other processes can only add to them.
constexpr size_t kTrialSteps = 3 * kReadPatterns.size();
constexpr size_t kStepsBetweenTrials = 1024;
// The other stages always use the best pattern, which keeps trials cheap. The number is odd so that
// each kind of product in a layer gets its turn.
constexpr int kStagesForEachThatTries = 5;

}  // namespace

ReadPattern ReadTuner::choose(int rows, double stage_seconds) {
  if (is_trying_) end_trial(stage_seconds);
  if (rows == 1 && number_ % kStagesForEachThatTries == 0) {
    const size_t step = steps_++ % kStepsBetweenTrials;
    if (step == 0) least_.fill(std::numeric_limits<double>::infinity());
    if (step < kTrialSteps) {
      // Stages go through the patterns out of step, so a slow moment harms no pattern by itself.
      pattern_ = (step + number_ / kStagesForEachThatTries) % kReadPatterns.size();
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
  for (size_t i = 0; i < least_.size(); ++i) scores_.seconds[i] += least_[i];
}

}  // namespace firstword

// Runs the tuners of 100 stages on made-up times, in which one pattern is a little faster than the
// others and some runs are interrupted. For each such pattern, it prints the one that they settle
// on, the share of all runs that used another, and how many of a layer's five stages made trials.
#include "runtime/read_tuner.h"

#include <bitset>
#include <cstdio>
#include <random>
#include <vector>

using namespace firstword;

size_t number_of(ReadPattern pattern) {
  size_t number = 0;
  while (kReadPatterns[number].streams != pattern.streams ||
         kReadPatterns[number].prefetch_bytes != pattern.prefetch_bytes) {
    ++number;
  }
  return number;
}

int main() {
  constexpr int kStages = 100, kKinds = 5, kSteps = 3000;
  for (size_t fastest = 0; fastest < kReadPatterns.size(); ++fastest) {
    std::mt19937 random(1);
    ReadScores scores;
    std::vector<ReadTuner> tuners;
    for (int stage = 0; stage < kStages; ++stage) tuners.emplace_back(scores);
    std::vector<double> seconds(kStages);
    int others = 0;
    std::bitset<kKinds> has_tried;
    for (int step = 0; step < kSteps; ++step) {
      const int rows = step % 7 == 3 ? 100 : 1;
      for (int stage = 0; stage < kStages; ++stage) {
        const bool is_fastest = number_of(tuners[stage].choose(rows, seconds[stage])) == fastest;
        const bool is_interrupted = step == 0 || random() % 20 == 0;
        seconds[stage] +=
            rows * (1 + stage % kKinds) * (is_fastest ? 1 : 1.05) + 50 * is_interrupted;
        others += !is_fastest;
        if (step > 100 && !is_fastest) has_tried[stage % kKinds] = true;
      }
    }
    std::printf("%zu %f %zu\n", number_of(tuners[1].choose(1, seconds[1])),
                static_cast<double>(others) / kStages / kSteps, has_tried.count());
  }
}

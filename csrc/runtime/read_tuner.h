// Finds the way of reading weights that is fastest on this machine.
//
// CPUs differ too much for one choice. Zen 2 reads up to half again as fast in four streams with a
// short prefetch as in one, while Zen 5 likes one stream with a long prefetch. So some of a
// program's products try each pattern in their first steps of one row, and again from time to time.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/api.h"

namespace firstword {

constexpr std::array<ReadPattern, 6> kReadPatterns = {
    {{4, 2560}, {4, 8192}, {2, 2048}, {2, 6144}, {1, 3072}, {1, 8192}}};

using SecondsByPattern = std::array<double, kReadPatterns.size()>;

// What all the products of a program have found.
struct ReadScores {
  SecondsByPattern seconds{};
  int stages = 0;
};

// Chooses the patterns of one stage.
class ReadTuner {
 public:
  explicit ReadTuner(ReadScores& scores) : scores_(scores), number_(scores.stages++) {}

  // Call it before each run, with the time that the stage has taken in all its runs so far.
  ReadPattern choose(int rows, double stage_seconds);

 private:
  void end_trial(double stage_seconds);

  ReadScores& scores_;
  const int number_;
  size_t steps_ = 0;  // of one row
  bool is_trying_ = false;
  size_t pattern_ = 0;
  double seconds_before_ = 0;
  SecondsByPattern least_{};   // in the current trial
  SecondsByPattern scored_{};  // this stage's part of the scores
};

}  // namespace firstword

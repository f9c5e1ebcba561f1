#include "runtime/probe.h"

#include <algorithm>
#include <functional>

#include "runtime/pool.h"
#include "runtime/read_tuner.h"

namespace firstword {
namespace {

double time_tiles(int threads, std::function<float(size_t tile, size_t tiles)> work) {
  struct Timed final : Stage {
    void run(Range claimed) override {
      for (int tile = claimed.begin; tile < claimed.end; ++tile) result = work(tile, tiles);
    }
    std::function<float(size_t, size_t)> work;
    std::atomic<float> result;
  } stage;
  stage.work = std::move(work);
  stage.tiles = 64 * threads;
  Stage* const stages[] = {&stage};
  Pool(threads).run(stages);
  return stage.seconds;
}

double pass_seconds(const Kernels& kernels, std::span<const uint8_t> data, ReadPattern pattern,
                    int threads) {
  return time_tiles(threads, [&](size_t tile, size_t tiles) {
    const size_t share = data.size() / tiles / 64 * 64;
    return kernels.stream(data.data() + tile * share, share, pattern);
  });
}

}  // namespace

double read_seconds(const Kernels& kernels, std::span<const uint8_t> data, int threads) {
  // With no arithmetic to overlap, the hardware's own prefetching can be the fastest of all.
  double least = pass_seconds(kernels, data, {4, 0}, threads);
  for (const ReadPattern pattern : kReadPatterns) {
    least = std::min(least, pass_seconds(kernels, data, pattern, threads));
  }
  return least;
}

double multiply_adds_per_second(const Kernels& kernels, int bits, int threads) {
  for (int64_t count = int64_t{threads} << 26;; count *= 2) {
    const double seconds = time_tiles(threads, [&](size_t, size_t tiles) {
      return kernels.multiply_add(bits, count / static_cast<int64_t>(tiles));
    });
    // Long enough for the system to spread the new threads over its cores.
    if (seconds > 0.1) return static_cast<double>(count) / seconds;
  }
}

}  // namespace firstword

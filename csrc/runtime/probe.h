// Measures this machine's limits, on the pool that steps run on.
#pragma once

#include <span>

#include "kernels/api.h"

namespace firstword {

// Reads `data` in each pattern that products may use, and once with no prefetching ahead. It
// returns the least of the times.
double read_seconds(const Kernels& kernels, std::span<const uint8_t> data, int threads);

double multiply_adds_per_second(const Kernels& kernels, int bits, int threads);

}  // namespace firstword

// Tells whether two instruction sets give the same bits.
#pragma once

#include "kernels/api.h"

namespace firstword {

// Hashes what every kernel makes of fixed inputs. It takes milliseconds, or, if `thorough`,
// long enough to reach every tile shape.
uint64_t exercise(const Kernels& kernels, bool thorough);

}  // namespace firstword

// Prints the thorough self-check of the one instruction set that it is linked with.
#include <cstdio>

#include "runtime/self_check.h"

namespace firstword::tested {
extern const Kernels kKernels;
}

int main() {
  const unsigned long long digest = firstword::exercise(firstword::tested::kKernels, true);
  std::printf("%016llx\n", digest);
}

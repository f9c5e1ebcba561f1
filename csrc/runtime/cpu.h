// What this CPU can run, and the floating-point mode that kernels run in.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/api.h"

namespace firstword {

// Fastest first; the scalar path is always last.
std::vector<const Kernels*> runnable_kernels();

// Round to nearest and keep subnormals, whatever mode another library left the thread in.
// Flushing to zero is defined differently on x86 and Arm, so it cannot give the same bits.
class IeeeMode {
 public:
  IeeeMode();
  ~IeeeMode();
  IeeeMode(const IeeeMode&) = delete;
  IeeeMode& operator=(const IeeeMode&) = delete;

 private:
  uint64_t previous_;
};

// One turn of a spin loop.
void relax();

}  // namespace firstword

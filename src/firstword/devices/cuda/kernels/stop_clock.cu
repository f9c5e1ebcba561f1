// Ends a run of kernels, so that the profile learns when the last of them finished.
#include "common.cuh"

namespace firstword::cuda {

extern "C" __global__ void __launch_bounds__(THREADS)
    stop_clock(const __grid_constant__ Launch launch) {
  begin(launch);
}

}  // namespace firstword::cuda

// Reads some memory once, to measure the bandwidth that a decode step is bound by.
#include "common.cuh"

namespace firstword::cuda {

extern "C" __global__ void __launch_bounds__(THREADS)
    read_memory(const __grid_constant__ Reading op) {
  begin(op.launch);
  const auto* from =
      reinterpret_cast<const Run<uint32_t, 4>*>(op.data) + blockIdx.x * LOADS * THREADS;
  uint32_t bits = 0;
  FW_UNROLL for (int i = 0; i < LOADS; ++i) {
    const auto words = from[i * THREADS + thread()];
    bits += words.at[0] ^ words.at[1] ^ words.at[2] ^ words.at[3];
  }
  if (bits == 0x9e3779b9u) *op.data = bits;  // This keeps the compiler from dropping the loads.
}

}  // namespace firstword::cuda

// Small kernels for testing the emulator. Most of them are faulty on purpose.
#include "intrinsics.cuh"

namespace firstword::cuda {

struct Sample {
  int* data;  // 1,024 numbers
  int which;
};

struct alignas(16) Four {
  int values[4];
};

// test_emulator.py reads the names from here.
enum Case {
  kCopyThroughShared,
  kCollectives,
  kMma,
  kAtomics,
  kOrder,
  kFreshShared,
  kEarlyCopyRead,
  kIncrement,
  kPastGlobalEnd,
  kPastSharedEnd,
  kPastArrayEnd,
  kMisalignedLoad,
  kMisalignedCopy,
  kMissingBarrier,
  kMissingSecondBarrier,
  kMissingWarpBarrier,
  kMissingBarrierAfterCopy,
  kReadFromOtherBlock,
  kDivergentBarrier,
  kDivergentShuffle,
  kShuffleOutsideMask,
  kPartialMma,
  kWideShift,
  kEarlyWrite,
  kEarlyRead,
  kNoWait,
};

extern "C" __global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ Sample x) {
  const int t = threadIdx.x, lane = t % 32;
  int* const data = x.data;
  int* const shared = reinterpret_cast<int*>(shared_memory());
  if (x.which == kNoWait) return;
  if (x.which == kEarlyWrite) data[t] = 1;
  if (x.which == kEarlyRead) shared[t] = data[t];
  wait_for_previous_kernel();
  switch (x.which) {
    case kCopyThroughShared:
    case kMissingBarrierAfterCopy:
      copy_async(shared + 4 * t, data + 4 * t);
      commit_copies();
      wait_for_copies<0>();
      if (x.which == kCopyThroughShared) __syncthreads();
      reinterpret_cast<Four*>(data)[t] = reinterpret_cast<Four*>(shared)[THREADS - 1 - t];
      break;
    case kCollectives: {
      data[t] = __syncthreads_count(t % 3 == 0) + 100 * __syncthreads_or(t == 5);
      double sum = t;
      const unsigned half = 0xffffu << (lane & 16);
      if (lane < 16) sum += __shfl_sync(half, 1000, 3);
      for (int flip = 8; flip; flip /= 2) sum += __shfl_xor_sync(half, sum, flip);
      data[64 + t] = sum;
      data[128 + t] = __shfl_sync(~0u, t, 18, 16);
      shared[t] = t;
      __syncwarp(half);
      data[192 + t] = shared[t ^ 1];
      if (t < 40) __syncthreads();
      break;
    }
    case kMma:
    case kPartialMma: {
      if (t >= (x.which == kMma ? 32 : 31)) return;
      // A's 16 rows and B's 8 columns each have 32 bytes.
      const uint32_t* words = reinterpret_cast<uint32_t*>(data) + lane / 4 * 8 + lane % 4;
      int d[4];
      mma(d, {words[0], words[64], words[4], words[68]}, {words[128], words[132]}, 7);
      for (int i = 0; i < 4; ++i) data[256 + i / 2 * 64 + 2 * lane + i % 2] = d[i];
      break;
    }
    case kAtomics:
      if (t == 0) shared[0] = 0;
      __syncthreads();
      atomicAdd(shared, t);
      __syncthreads();
      if (t == 0) atomicAdd(data, shared[0]);
      atomicMax(data + 1, t), atomicMin(data + 2, -t);
      break;
    case kOrder: data[1 + atomicAdd(data, 1)] = blockIdx.x * THREADS + t; break;
    case kFreshShared: data[t] = shared[t], shared[t] = 0; break;
    case kEarlyCopyRead:
      for (int group = 0; group < 2; ++group) {
        copy_async(shared + 8 * t + 4 * group, data + 512);
        commit_copies();
      }
      wait_for_copies<1>();
      data[2 * t] = shared[8 * t], data[2 * t + 1] = shared[8 * t + 4];
      break;
    case kIncrement: ++data[t]; break;
    case kPastGlobalEnd: shared[t] = data[961 + t]; break;
    case kPastSharedEnd: shared[SHARED_BYTES / 4 - 63 + t] = 0; break;
    case kPastArrayEnd: data[t] = reinterpret_cast<Four*>(data)->values[t / 13]; break;
    case kMisalignedLoad: {
      const Four four = *reinterpret_cast<Four*>(data + 2);
      shared[t] = four.values[1];
      break;
    }
    case kMisalignedCopy: copy_async(shared + 4 * t, data + 2); break;
    case kMissingBarrier:
      shared[t] = t;
      __syncwarp();
      data[t] = shared[t ^ 32];
      break;
    case kMissingSecondBarrier:
      shared[t] = t;
      __syncthreads();
      data[t] = shared[t ^ 32];
      shared[t] = 0;
      break;
    case kMissingWarpBarrier:
      shared[t] = t;
      __syncwarp(0xffffu << (lane & 16));
      data[t] = shared[t ^ 16];
      break;
    case kReadFromOtherBlock: data[blockIdx.x * 64 + t] = data[(1 - blockIdx.x) * 64 + t]; break;
    case kDivergentBarrier:
      if (t < 32) {
        __syncthreads();
      } else {
        __syncthreads();
      }
      break;
    case kDivergentShuffle:
      if (lane < 16) data[t] = __shfl_xor_sync(~0u, t, 1);
      __syncthreads();
      break;
    case kShuffleOutsideMask: data[t] = __shfl_xor_sync(0xffffu << (lane & 16), t, 16); break;
    case kWideShift: data[t] = 1u << t; break;
  }
}

}  // namespace firstword::cuda

// Runs a block, with a fiber for each thread. A warp runs until all of its lanes wait at a barrier,
// so warps are as far out of step as a GPU may let them be.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "fibers.h"
#include "runtime.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALLER __builtin_return_address(0)

namespace emulator {

extern "C" {
__attribute__((visibility("default"))) Dim threadIdx, blockIdx, blockDim, gridDim;
}

constexpr int kMostThreads = 1024;
// The odd size keeps the tops of the stacks in different cache sets.
constexpr size_t kStackBytes = (64 << 10) + 576;

enum Order { kForward, kReverse, kShuffled };
enum Fault { kNoFault, kIllegalAddress, kMisaligned, kIllegalInstruction, kHazard };
enum Collective { kWarpBarrier, kShuffle, kMma };

// build.py mirrors these two structs.
struct Launch {
  const Entry* entry;
  const void* parameter;
  int grid_x, grid_y, threads, shared_bytes;
  int overlaps;  // whether it may start before the previous kernel ends
  int order, seed;
};
struct Report {
  int fault;
  long code_offset;  // of the faulty instruction in the kernel's library, or 0
  char message[400];
};

struct Warp {
  uint32_t alive, ready, waiting;  // sets of lanes; `waiting` is for a collective of the warp
  uint64_t calls[32];              // what each waiting lane called, with which mask and where
  uint64_t values[32], results[32];
  int sources[32];
  // The clock when all lanes, or two of them, last met in __syncwarp.
  uint32_t all_met, met[32][32];
  alignas(32) int8_t a[16][32], b[8][32];
  int32_t d[16][8];
};

struct Copy {
  void* to;
  int group;
  char bytes[16];
};

struct Thread {
  void* fiber;
  bool may_write;  // whether the previous kernel is known to have ended
  int copy_groups;
  std::vector<Copy> copies;
};

inline Launch launch;
inline Report* report;
inline Warp warps[kMostThreads / 32], *warp;
inline Thread threads[kMostThreads], *thread;
alignas(64) inline char stacks[kMostThreads][kStackBytes];
inline void* scheduler;
inline std::minstd_rand random;
inline int first_lane;
// The clock advances at each barrier. Accesses from before `block_met` race with nothing.
inline uint32_t clock, block_met;
inline struct {
  int arrived, line, votes, result;
  Vote vote;
} barrier;

inline int lane() { return threadIdx.x % 32; }

#define FOR_LANES(name, set) \
  for (uint32_t rest = set, name; rest && (name = __builtin_ctz(rest), true); rest &= rest - 1)

// Ends the launch. Only a fiber may call it.
[[noreturn]] __attribute__((format(printf, 3, 4), cold)) inline void fail(Fault fault,
                                                                          const void* code,
                                                                          const char* format, ...) {
  const int used =
      sprintf(report->message, "thread %u of block (%u, %u) ", threadIdx.x, blockIdx.x, blockIdx.y);
  va_list values;
  va_start(values, format);
  vsnprintf(report->message + used, sizeof report->message - used, format, values);
  va_end(values);
  report->fault = fault;
  report->code_offset = code ? static_cast<const char*>(code) - 1 - launch.entry->image : 0;
  switch_fiber(&thread->fiber, scheduler);
  __builtin_unreachable();
}

// Makes one of the warp's ready lanes the current thread.
inline void choose_lane() {
  const int next = launch.order == kReverse
                       ? 31 - __builtin_clz(warp->ready)
                       : (__builtin_ctz(std::rotr(warp->ready, first_lane)) + first_lane) % 32;
  warp->ready &= ~(1u << next);
  threadIdx.x = (threadIdx.x & ~31u) + next;
  thread = &threads[threadIdx.x];
}

inline void yield() {
  Thread* const self = thread;
  if (!warp->ready) return switch_fiber(&self->fiber, scheduler);
  choose_lane();
  if (thread != self) switch_fiber(&self->fiber, thread->fiber);
}

inline void multiply(Warp& w) {
  int16_t a[16][32], b[8][32];
  std::copy_n(&w.a[0][0], 16 * 32, &a[0][0]);
  std::copy_n(&w.b[0][0], 8 * 32, &b[0][0]);
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < 8; ++column) {
      int32_t sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
      w.d[row][column] = sum;
    }
  }
}

// Completes a collective if every living lane of its mask has made the same call.
inline void try_to_complete(uint64_t call, const void* code) {
  Warp& w = *warp;
  const uint32_t lanes = static_cast<uint32_t>(call) & w.alive;
  if (lanes & ~w.waiting) return;
  uint32_t same = 0;
  for (int i = 0; i < 32; ++i) same |= uint32_t{w.calls[i] == call} << i;
  if (lanes & ~same) return;
  switch (call >> 32 & 3) {
    case kShuffle:
      FOR_LANES(i, lanes) {
        if (!(lanes >> w.sources[i] & 1)) {
          fail(kIllegalInstruction, code,
               "is in a shuffle in which lane %u reads lane %d, which takes no part", i,
               w.sources[i]);
        }
        w.results[i] = w.values[w.sources[i]];
      }
      break;
    case kMma:
      if (~lanes) fail(kIllegalInstruction, code, "is in an mma that some lanes have left");
      multiply(w);
      break;
    default:
      ++clock;
      if (lanes == w.alive) {
        w.all_met = clock;
      } else {
        FOR_LANES(i, lanes) FOR_LANES(j, lanes) w.met[i][j] = clock;
      }
  }
  w.waiting &= ~lanes;
  w.ready |= lanes;
}

inline void join(Collective kind, uint32_t mask, int line, const void* code) {
  if (!(mask >> lane() & 1)) fail(kIllegalInstruction, code, "is not in its own mask %#x", mask);
  const uint64_t call = uint64_t(line) << 34 | uint64_t(kind) << 32 | mask;
  warp->calls[lane()] = call;
  warp->waiting |= 1u << lane();
  if (!(mask & warp->alive & ~warp->waiting)) try_to_complete(call, code);
  yield();
}

EXPORT void warp_barrier(unsigned mask, int line) { join(kWarpBarrier, mask, line, CALLER); }

EXPORT unsigned long long warp_shuffle(unsigned mask, unsigned long long value, int source,
                                       int line) {
  warp->values[lane()] = value;
  warp->sources[lane()] = source;
  join(kShuffle, mask, line, CALLER);
  return warp->results[lane()];
}

// The fragments are those of "Matrix Fragments for mma.m16n8k32" in the PTX manual, for .s8.
EXPORT void warp_mma(int* d, const unsigned* a, const unsigned* b, int start, int line) {
  const int group = lane() >> 2, in_group = lane() % 4;
  for (int i = 0; i < 16; i += 4) {
    const int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
    memcpy(&warp->a[row][in_group * 4 + (i >= 8 ? 16 : 0)], &a[i / 4], 4);
  }
  for (int i = 0; i < 8; i += 4) {
    memcpy(&warp->b[group][in_group * 4 + (i >= 4 ? 16 : 0)], &b[i / 4], 4);
  }
  join(kMma, ~0u, line, CALLER);
  for (int i = 0; i < 4; ++i) {
    d[i] = start + warp->d[i < 2 ? group : group + 8][in_group * 2 + (i & 1)];
  }
}

// As on a GPU, a barrier does not wait for threads that have returned.
EXPORT int block_barrier(Vote vote, bool predicate, int line) {
  if (barrier.arrived++ && (barrier.line != line || barrier.vote != vote)) {
    fail(kIllegalInstruction, CALLER, "is at a divergent barrier: others wait at line %d",
         barrier.line);
  }
  barrier.line = line, barrier.vote = vote, barrier.votes += predicate;
  yield();
  return barrier.result;
}

inline void run_thread() {
  launch.entry->run(launch.parameter);
  warp->alive &= ~(1u << lane());
  FOR_LANES(i, warp->waiting) {
    if (warp->waiting >> i & 1) try_to_complete(warp->calls[i], nullptr);
  }
  yield();
}

inline void arrange(std::vector<int>& order, int count) {
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  if (launch.order == kReverse) std::reverse(order.begin(), order.end());
  if (launch.order == kShuffled) std::shuffle(order.begin(), order.end(), random);
}

// Runs a warp until each lane has returned or reached a barrier of the block.
inline void run_warp(int index) {
  warp = &warps[index];
  warp->ready = warp->alive;
  if (!warp->ready) return;
  threadIdx.x = index * 32;
  first_lane = launch.order == kShuffled ? random() % 32 : 0;
  choose_lane();
  switch_fiber(&scheduler, thread->fiber);
  if (report->fault || !warp->waiting) return;
  const int stuck = __builtin_ctz(warp->waiting);
  report->fault = kIllegalInstruction;
  sprintf(report->message,
          "thread %d of block (%u, %u) is in a divergent shuffle, mma or __syncwarp at line %d: "
          "some lanes of the mask %#x never make the same call",
          index * 32 + stuck, blockIdx.x, blockIdx.y, int(warp->calls[stuck] >> 34),
          uint32_t(warp->calls[stuck]));
}

inline void run_block() {
  static std::vector<int> order;
  for (int i = 0; i < launch.threads; ++i) {
    threads[i].fiber = new_fiber(stacks[i] + kStackBytes, run_thread);
    threads[i].may_write = !launch.overlaps;
    threads[i].copies.clear();
    threads[i].copy_groups = 0;
  }
  for (int i = 0; i < launch.threads / 32; ++i) warps[i].alive = ~0u, warps[i].waiting = 0;
  bool may_write = !launch.overlaps;
  while (true) {
    block_met = ++clock;
    barrier.arrived = barrier.votes = 0;
    arrange(order, launch.threads / 32);
    for (int index : order) {
      run_warp(index);
      if (report->fault) return;
    }
    if (!barrier.arrived) return;
    barrier.result = barrier.vote == kAny ? barrier.votes > 0 : barrier.votes;
    // After a barrier, all threads know what one of them knew.
    if (!may_write) {
      for (int i = 0; i < launch.threads; ++i) may_write |= threads[i].may_write;
      for (int i = 0; i < launch.threads; ++i) threads[i].may_write = may_write;
    }
  }
}

}  // namespace emulator

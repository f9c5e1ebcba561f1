// Global and shared memory, and the checks that run before each of a kernel's loads and stores.
#pragma once

#include <sys/mman.h>

#include "threads.h"

namespace emulator {

enum Access { kRead, kWrite, kAtomic };
constexpr const char* kVerbs[] = {"reads", "writes", "updates"};

// This is a NaN as an f16, bf16, float or double, and far out of bounds as an index.
inline void poison(void* start, size_t bytes) {
  std::fill_n(static_cast<uint16_t*>(start), (bytes + 1) / 2, 0x7ff7);
}

// Shared memory remembers who last read and wrote each byte, and when. So a missing barrier is
// found even if the threads happen to run in a harmless order.

constexpr size_t kMostShared = 256 << 10;
constexpr uint32_t kAtomicBit = 1 << 10, kClockShift = 11;  // a stamp's low bits are the thread
alignas(128) inline uint8_t shared_space[3 * kMostShared];  // the middle third is used
inline uint32_t read_stamps[kMostShared], write_stamps[kMostShared];
extern "C" {
__attribute__((visibility("default"))) uint8_t* shared_start = shared_space + kMostShared;
}

inline void forget_stamps() {
  std::fill_n(read_stamps, kMostShared, 0);
  std::fill_n(write_stamps, kMostShared, 0);
  for (Warp& w : warps) w = {};
  clock = 0;
}

inline bool races_with(uint32_t stamp) {
  const uint32_t time = stamp >> kClockShift, other = stamp % kMostThreads;
  if (time < block_met || other == threadIdx.x) return false;
  if (other / 32 != threadIdx.x / 32) return true;
  return time >= warp->all_met && time >= warp->met[lane()][other % 32];
}

__attribute__((noinline)) inline void find_race(const uint32_t* stamps, size_t at, size_t size,
                                                Access access, const void* code) {
  for (size_t i = at; i < at + size; ++i) {
    if (i > at && stamps[i] == stamps[i - 1]) continue;
    if (!races_with(stamps[i]) || (access == kAtomic && stamps[i] & kAtomicBit)) continue;
    fail(kHazard, code, "%s byte %zu of shared memory, which thread %u %s with no barrier between",
         kVerbs[access], i, stamps[i] % kMostThreads, stamps == read_stamps ? "read" : "wrote");
  }
}

// Threads may write the same byte, since they may agree on its value. Other orders show if not.
__attribute__((always_inline)) inline void check_shared(size_t at, size_t size, Access access,
                                                        const void* code) {
  if (at >= kMostShared || at + size > size_t(launch.shared_bytes)) {
    fail(kIllegalAddress, code, "%s %zu bytes at offset %ld of shared memory, which has %d bytes",
         kVerbs[access], size, long(at), launch.shared_bytes);
  }
  const auto check = [&](const uint32_t* stamps) __attribute__((always_inline)) {
    uint32_t latest = 0;
    for (size_t i = 0; i < size; ++i) latest = std::max(latest, stamps[at + i]);
    if (latest >> kClockShift >= block_met) find_race(stamps, at, size, access, code);
  };
  if (access != kWrite) check(write_stamps);
  if (access != kRead) check(read_stamps);
  const uint32_t stamp = clock << kClockShift | (access == kAtomic ? kAtomicBit : 0) | threadIdx.x;
  for (size_t i = 0; i < size; ++i) (access == kRead ? read_stamps : write_stamps)[at + i] = stamp;
}

// Global memory is one range of addresses, which are never used twice. The host can touch it only
// while the emulator copies or runs kernels.

constexpr size_t kGlobalBytes = size_t{1} << 40, kPageBytes = 4096, kGapBytes = 64 << 10;

struct Page {
  uint16_t bytes;  // how many belong to an allocation
  bool poisoned;   // it is done at the first touch, so that a large KV pool costs nothing
  bool written;    // by a kernel
};

inline void* reserve(size_t bytes, int protection, void* at = nullptr) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return mmap(at, bytes, protection, flags, -1, 0);
}

// An allocation has whole page tables, so that freeing it leaves none for mprotect to walk.
constexpr size_t kTableBytes = 2 << 20;
inline char* const global_start = static_cast<char*>(reserve(kGlobalBytes, PROT_NONE));
inline size_t global_used = kTableBytes + -reinterpret_cast<uintptr_t>(global_start) % kTableBytes;
inline Page* const pages =
    static_cast<Page*>(reserve(kGlobalBytes / kPageBytes * sizeof(Page), PROT_READ | PROT_WRITE));
// For each word, twice the number of the block that last wrote it, plus one if only in part or
// atomically. Blocks are numbered through all launches.
inline uint32_t* const writers =
    static_cast<uint32_t*>(reserve(kGlobalBytes, PROT_READ | PROT_WRITE));
// A chain is a run of kernels with no copy or wait between them, which may therefore overlap.
inline uint32_t block_number, launch_first_block, chain_first_block;

inline size_t global_offset(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(global_start);
}

// Returns whether all of the bytes are allocated, and poisons their pages if they are new.
inline bool touch(size_t at, size_t size) {
  if (at >= global_used || size > global_used - at) return false;
  for (size_t page = at / kPageBytes; page * kPageBytes < at + size; ++page) {
    if (pages[page].bytes < std::min(kPageBytes, at + size - page * kPageBytes)) return false;
    if (!pages[page].poisoned) poison(global_start + page * kPageBytes, kPageBytes);
    pages[page].poisoned = true;
  }
  return true;
}

[[noreturn]] inline void fail_outside(size_t at, size_t size, Access access, const void* code) {
  size_t last = at / kPageBytes;
  while (last && !pages[last].bytes && at - last * kPageBytes < kGapBytes) --last;
  if (!pages[last].bytes) {
    fail(kIllegalAddress, code,
         "%s %zu bytes of global memory that is freed or was never allocated", kVerbs[access],
         size);
  }
  size_t first = last;
  while (pages[first - 1].bytes) --first;
  while (pages[last + 1].bytes) ++last;
  fail(kIllegalAddress, code, "%s %zu bytes at offset %zu of an allocation of %zu bytes",
       kVerbs[access], size, at - first * kPageBytes,
       (last - first) * kPageBytes + pages[last].bytes);
}

__attribute__((noinline)) inline void check_global(size_t at, size_t size, Access access,
                                                   const void* code) {
  if (!touch(at, size)) fail_outside(at, size, access, code);
  if (access != kRead && !thread->may_write) {
    fail(kHazard, code, "writes global memory before wait_for_previous_kernel");
  }
  for (size_t word = at / 4; word * 4 < at + size; ++word) {
    if (access != kRead) {
      pages[word * 4 / kPageBytes].written = true;
      writers[word] = 2 * block_number + (size < 4 || access == kAtomic);
      continue;
    }
    const uint32_t writer = writers[word] / 2;
    if (!thread->may_write && writer >= chain_first_block) {
      fail(kHazard, code, "reads what an earlier kernel wrote before wait_for_previous_kernel");
    }
    if (writer >= launch_first_block && writer != block_number && writers[word] % 2 == 0) {
      fail(kHazard, code, "reads global memory that another block of the same launch wrote");
    }
  }
}

__attribute__((always_inline)) inline void check_access(const void* address, size_t size,
                                                        Access access, const void* code) {
  const auto offset_in = [&](const void* start) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
  };
  if (offset_in(stacks) < sizeof stacks) return;
  if (offset_in(shared_space) < sizeof shared_space) {
    return check_shared(offset_in(shared_space + kMostShared), size, access, code);
  }
  if (const size_t at = global_offset(address); at < kGlobalBytes) {
    const Page page = pages[at / kPageBytes];
    const bool plain = access == kRead && page.poisoned && !page.written;
    if (!plain || at % kPageBytes + size > page.bytes) check_global(at, size, access, code);
    return;
  }
  const Entry& entry = *launch.entry;
  if (access == kRead && offset_in(entry.image) < size_t(entry.image_end - entry.image)) return;
  fail(kIllegalAddress, code, "%s %zu bytes at %p, which is a null or host pointer", kVerbs[access],
       size, address);
}

}  // namespace emulator

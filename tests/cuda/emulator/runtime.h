// What a kernel that was compiled for the CPU needs from the emulator's runtime.
#pragma once

namespace emulator {

struct Dim {
  unsigned x, y, z;
};

enum Vote { kNoVote, kCount, kAny };

extern "C" {
// Each `line` tells one call from another, which is how divergence is found.
int block_barrier(Vote vote, bool predicate, int line);
void warp_barrier(unsigned mask, int line);
unsigned long long warp_shuffle(unsigned mask, unsigned long long value, int source, int line);
void warp_mma(int* d, const unsigned* a, const unsigned* b, int start, int line);
void start_copy(void* to, const void* from);
void commit_copy_group();
void finish_copy_groups(int pending);
void wait_for_grid();
void check_atomic(void* address, int size);
unsigned long long clock_nanoseconds();
}

// Each compiled kernel exports one of these under the name `entry`.
struct Entry {
  void (*run)(const void* parameter);
  unsigned long parameter_bytes;
  const char *image, *image_end;  // its code and constants
};

}  // namespace emulator

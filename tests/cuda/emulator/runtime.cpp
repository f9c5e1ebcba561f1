// The emulated GPU. Kernels are compiled with the instrumentation of ThreadSanitizer and UBSan, but
// linked with this file in place of those libraries. One host thread at a time may call it.
#include <signal.h>
#include <unistd.h>

#include <chrono>
#include <tuple>

#include "memory.h"

namespace emulator {

// What kernels call.

#define ACCESS_HOOKS(size)                                                           \
  EXPORT void __tsan_read##size(void* at) { check_access(at, size, kRead, CALLER); } \
  EXPORT void __tsan_write##size(void* at) { check_access(at, size, kWrite, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
EXPORT void __tsan_read_range(void* at, size_t size) { check_access(at, size, kRead, CALLER); }
EXPORT void __tsan_write_range(void* at, size_t size) { check_access(at, size, kWrite, CALLER); }
EXPORT void __tsan_init() {}

// For all but the first of these, a GPU would go on with another result than the CPU's.
#define UNDEFINED(name, fault, message) \
  EXPORT void __ubsan_handle_##name##_abort() { fail(fault, CALLER, message); }
UNDEFINED(type_mismatch_v1, kMisaligned, "uses an address that is misaligned for its type")
UNDEFINED(out_of_bounds, kIllegalAddress, "indexes an array out of bounds")
UNDEFINED(shift_out_of_bounds, kHazard, "shifts by a negative count or by too many bits")
UNDEFINED(divrem_overflow, kHazard, "divides an integer by zero")
UNDEFINED(float_cast_overflow, kHazard, "converts a float to an integer that cannot hold it")

EXPORT void check_atomic(void* address, int size) { check_access(address, size, kAtomic, CALLER); }

EXPORT void start_copy(void* to, const void* from) {
  const size_t at = static_cast<uint8_t*>(to) - shared_start;
  if (at % 16 || global_offset(from) % 16) fail(kMisaligned, CALLER, "starts a misaligned copy");
  if (global_offset(from) >= kGlobalBytes) {
    fail(kIllegalAddress, CALLER, "starts a copy from %p, which is not in global memory", from);
  }
  check_access(from, 16, kRead, CALLER);
  check_shared(at, 16, kWrite, CALLER);
  memcpy(thread->copies.emplace_back(to, thread->copy_groups).bytes, from, 16);
  poison(to, 16);
}

EXPORT void commit_copy_group() { ++thread->copy_groups; }

EXPORT void finish_copy_groups(int pending) {
  auto copy = thread->copies.begin();
  for (; copy != thread->copies.end() && copy->group < thread->copy_groups - pending; ++copy) {
    check_shared(static_cast<uint8_t*>(copy->to) - shared_start, 16, kWrite, CALLER);
    memcpy(copy->to, copy->bytes, 16);
  }
  thread->copies.erase(thread->copies.begin(), copy);
}

static bool some_thread_waited;

EXPORT void wait_for_grid() { some_thread_waited = thread->may_write = true; }

EXPORT unsigned long long clock_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// What the driver calls.

static size_t whole_pages(size_t bytes) { return (bytes + kPageBytes - 1) & -kPageBytes; }
static size_t with_gap(size_t bytes) { return (bytes + kGapBytes + kTableBytes) & -kTableBytes; }

EXPORT char* allocate(size_t bytes) {
  const size_t at = global_used;
  if (at + with_gap(bytes) > kGlobalBytes) return nullptr;
  global_used += with_gap(bytes);
  for (size_t done = 0; done < bytes; done += kPageBytes) {
    pages[(at + done) / kPageBytes].bytes = std::min(kPageBytes, bytes - done);
  }
  return global_start + at;
}

EXPORT void release(char* start, size_t bytes) {
  const size_t at = global_offset(start);
  std::fill_n(pages + at / kPageBytes, whole_pages(bytes) / kPageBytes, Page{});
  reserve(with_gap(bytes), PROT_NONE, start);
  madvise(writers + at / 4, with_gap(bytes), MADV_DONTNEED);
}

EXPORT bool is_global(const void* address) { return global_offset(address) < kGlobalBytes; }

// Copies and launches need global memory to be open.
EXPORT void open_memory(bool open) {
  mprotect(global_start, global_used, open ? PROT_READ | PROT_WRITE : PROT_NONE);
  chain_first_block = block_number + 1;
}

EXPORT bool copy(void* to, const void* from, size_t bytes) {
  if (!touch(global_offset(is_global(to) ? to : from), bytes)) return false;
  memcpy(to, from, bytes);
  chain_first_block = block_number + 1;
  return true;
}

EXPORT void run_grid(const Launch* what, Report* result) {
  static std::vector<int> order;
  launch = *what, report = result;
  random.seed(launch.seed);
  gridDim = {unsigned(launch.grid_x), unsigned(launch.grid_y), 1};
  blockDim = {unsigned(launch.threads), 1, 1};
  launch_first_block = block_number + 1;
  if (!launch.overlaps) chain_first_block = launch_first_block;
  some_thread_waited = false;
  arrange(order, launch.grid_x * launch.grid_y);
  for (int index : order) {
    blockIdx = {index % gridDim.x, index / gridDim.x, 0};
    ++block_number;
    if (clock >> (31 - kClockShift)) forget_stamps();
    poison(shared_start, launch.shared_bytes);
    run_block();
    if (report->fault) return;
  }
  if (launch.overlaps && !some_thread_waited) {
    report->fault = kHazard;
    strcpy(report->message, "no block calls wait_for_previous_kernel");
  }
}

// The host cannot go on after it touches global memory, but it can say why it crashes.
static struct sigaction earlier_handler;

static void explain_crash(int, siginfo_t* info, void*) {
  constexpr char kMessage[] = "Emulated GPU: the host used a device pointer as its own.\n";
  if (is_global(info->si_addr)) std::ignore = write(2, kMessage, sizeof kMessage - 1);
  sigaction(SIGSEGV, &earlier_handler, nullptr);
}

__attribute__((constructor)) static void watch_host() {
  struct sigaction handler = {};
  handler.sa_sigaction = explain_crash;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &handler, &earlier_handler);
}

}  // namespace emulator

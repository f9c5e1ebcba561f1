// Runs stages in order, sharing each one's tiles among threads.
//
// There is no barrier. Threads claim tiles from a counter, and whichever finishes a stage's last
// tile opens the next. A thread that holds no tile can be descheduled without stalling anybody.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "kernels/api.h"

namespace firstword {

class Stage {
 public:
  virtual ~Stage() = default;
  // Runs on one thread, after the stage before has ended. It may still change `tiles`.
  virtual void open() {}
  // Tiles write disjoint outputs. Must not throw.
  virtual void run(Range tiles) = 0;

  int tiles = 0;
  // Claim one tile at a time. Otherwise a thread takes a share of what is left, which keeps its
  // reads in long runs and still lets all threads end together.
  bool uneven = false;
  double seconds = 0;  // summed over all runs
};

// Grants the lock in the order of asking. With std::mutex, a model whose steps follow each other
// closely could take it again and again before the thread of another model has woken.
class FairMutex {
 public:
  void lock() {
    std::unique_lock guard(mutex_);
    const uint64_t ticket = next_ticket_++;
    changed_.wait(guard, [&] { return served_ == ticket; });
  }
  void unlock() {
    const std::lock_guard guard(mutex_);
    ++served_;
    changed_.notify_all();
  }
  bool is_taken() {
    const std::lock_guard guard(mutex_);
    return served_ != next_ticket_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t next_ticket_ = 0, served_ = 0;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // Hands the stages to the other threads, which set `done` after the last. Several callers take
  // turns. Stages that are not shared among threads may run before this returns.
  void start(std::span<Stage* const> stages, std::atomic<bool>& done);
  // The caller works too, and counts as one of the threads.
  void work_until(const std::atomic<bool>& done);
  void run(std::span<Stage* const> stages);
  int threads() const { return threads_; }
  // Whether `start` would have to wait for another caller's stages.
  bool is_taken() { return turn_.is_taken(); }

 private:
  using Clock = std::chrono::steady_clock;

  bool run_some_tiles();
  void open_next_stage();
  void wake();
  void stop();

  const int threads_;
  std::vector<std::thread> workers_;
  FairMutex turn_;  // whichever thread ends a run unlocks it

  // Written only while no tile is on offer or claimed.
  std::span<Stage* const> remaining_;
  Stage* stage_ = nullptr;
  std::atomic<bool>* done_ = nullptr;
  Clock::time_point opened_;
  int claims_ = 0;  // how many the open stage's tiles make

  // Each has a cache line of its own, so that threads which finish do not disturb those that wait.
  alignas(128) std::atomic<int> unclaimed_{0};   // claims; it may fall below zero
  alignas(128) std::atomic<int> unfinished_{0};  // tiles
  alignas(128) std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  std::mutex sleep_;
  std::condition_variable alarm_;
};

}  // namespace firstword

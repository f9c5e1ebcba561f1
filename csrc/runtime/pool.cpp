#include "runtime/pool.h"

#include <algorithm>

#include "runtime/cpu.h"

namespace firstword {
namespace {

using namespace std::chrono_literals;

// An idle thread spins through the gaps between stages, then offers its core to other threads
// through the gap between steps, then sleeps.
constexpr auto kSpinFor = 20us;
constexpr auto kYieldFor = 1ms;

// Gives the tiles of a claim. In each round, the threads share half of the tiles that are left,
// until they take them one by one. So a claim is one atomic decrement, which never has to be
// retried.
Range tiles_of(int claim, const Stage& stage, int threads) {
  for (int first = 0;; claim -= threads) {
    const int size = stage.uneven ? 1 : std::max(1, (stage.tiles - first) / (2 * threads));
    if (size == 1 || claim < threads) return {first + claim * size, first + (claim + 1) * size};
    first += threads * size;
  }
}

int count_claims(const Stage& stage, int threads) {
  int claims = 0, left = stage.tiles;
  for (; !stage.uneven && left / (2 * threads) > 1; claims += threads) {
    left -= threads * (left / (2 * threads));
  }
  return claims + left;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { work_until(stopping_); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  wake();
  for (auto& worker : workers_) worker.join();
}

void Pool::start(std::span<Stage* const> stages, std::atomic<bool>& done) {
  turn_.lock();
  const IeeeMode mode;
  remaining_ = stages;
  stage_ = nullptr;
  done_ = &done;
  done = false;
  open_next_stage();
}

void Pool::run(std::span<Stage* const> stages) {
  std::atomic<bool> done;
  start(stages, done);
  work_until(done);
}

void Pool::open_next_stage() {
  for (;;) {
    const auto now = Clock::now();
    if (stage_) stage_->seconds += std::chrono::duration<double>(now - opened_).count();
    if (remaining_.empty()) {
      *done_ = true;
      turn_.unlock();
      break;
    }
    stage_ = remaining_.front();
    remaining_ = remaining_.subspan(1);
    opened_ = now;
    stage_->open();
    if (stage_->tiles > 1 && threads_ > 1) {
      unfinished_.store(stage_->tiles, std::memory_order_relaxed);
      claims_ = count_claims(*stage_, threads_);
      unclaimed_ = claims_;
      break;
    }
    if (stage_->tiles > 0) stage_->run({0, stage_->tiles});
  }
  wake();
}

bool Pool::run_some_tiles() {
  int finished = 0;
  while (unclaimed_.load(std::memory_order_relaxed) > 0) {
    const int left = unclaimed_--;
    if (left <= 0) break;
    // The stage cannot end while we hold its tiles, so only now is it safe to look at it.
    const Range tiles = tiles_of(claims_ - left, *stage_, threads_);
    stage_->run(tiles);
    finished += tiles.end - tiles.begin;
  }
  if (finished && unfinished_.fetch_sub(finished) == finished) open_next_stage();
  return finished > 0;
}

void Pool::work_until(const std::atomic<bool>& done) {
  const IeeeMode mode;
  const auto ready = [&] { return unclaimed_ > 0 || done; };
  while (!done) {
    if (run_some_tiles()) continue;
    for (const auto since = Clock::now(); !ready();) {
      const auto idle = Clock::now() - since;
      if (idle < kSpinFor) {
        relax();
      } else if (idle < kYieldFor) {
        std::this_thread::yield();
      } else {
        std::unique_lock lock(sleep_);
        ++sleepers_;
        alarm_.wait(lock, ready);
        --sleepers_;
        break;
      }
    }
  }
}

void Pool::wake() {
  if (sleepers_ == 0) return;
  {
    const std::lock_guard wait_until_asleep(sleep_);
  }
  alarm_.notify_all();
}

}  // namespace firstword

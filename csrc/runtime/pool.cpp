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

void Pool::run(std::span<Stage* const> stages) {
  const std::lock_guard lock(caller_);
  const IeeeMode mode;
  remaining_ = stages;
  stage_ = nullptr;
  finished_ = false;
  open_next_stage();
  work_until(finished_);
}

void Pool::open_next_stage() {
  for (;;) {
    const auto now = Clock::now();
    if (stage_) stage_->seconds += std::chrono::duration<double>(now - opened_).count();
    if (remaining_.empty()) {
      finished_ = true;
      break;
    }
    stage_ = remaining_.front();
    remaining_ = remaining_.subspan(1);
    opened_ = now;
    stage_->open();
    if (stage_->tiles > 1 && threads_ > 1) {
      unfinished_.store(stage_->tiles, std::memory_order_relaxed);
      offer_ = 2 * static_cast<uint32_t>(stage_->tiles) + stage_->uneven;
      break;
    }
    if (stage_->tiles > 0) stage_->run({0, stage_->tiles});
  }
  wake();
}

bool Pool::run_some_tiles() {
  uint32_t offer = offer_.load(std::memory_order_relaxed);
  int left, count;
  do {
    left = static_cast<int>(offer / 2);
    if (left == 0) return false;
    count = offer % 2 ? 1 : std::max(1, left / (2 * threads_));
  } while (!offer_.compare_exchange_weak(offer, offer - 2 * static_cast<uint32_t>(count)));

  // The stage cannot end while we hold its tiles, so only now is it safe to look at it.
  const int first = stage_->tiles - left;
  stage_->run({first, first + count});
  if (unfinished_.fetch_sub(count) == count) open_next_stage();
  return true;
}

void Pool::work_until(const std::atomic<bool>& done) {
  const IeeeMode mode;
  const auto ready = [&] { return offer_ > 1 || done; };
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
  { const std::lock_guard wait_until_asleep(sleep_); }
  alarm_.notify_all();
}

}  // namespace firstword

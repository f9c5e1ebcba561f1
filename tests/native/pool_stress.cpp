// Runs many short programs on the thread pool, for ThreadSanitizer. Stages pass data on through
// plain memory, so a missing ordering between them shows as a race.
#include <random>

#include "runtime/pool.h"

namespace {

struct Relay final : firstword::Stage {
  void open() override { total = before ? before->sum() : 1; }
  void run(firstword::Range claimed) override {
    for (int tile = claimed.begin; tile < claimed.end; ++tile) out[tile] += total;
  }
  uint64_t sum() const {
    uint64_t all = total;
    for (uint64_t each : out) all += each;
    return all;
  }

  const Relay* before = nullptr;
  uint64_t total = 0;
  std::vector<uint64_t> out;
};

bool run_one(firstword::Pool& pool, std::mt19937& random) {
  std::vector<Relay> relays(1 + random() % 12);
  std::vector<firstword::Stage*> stages;
  uint64_t expected = 1;
  for (Relay& relay : relays) {
    relay.tiles = static_cast<int>(random() % 2 ? random() % 3 : random() % 100);
    relay.uneven = random() % 2;
    relay.out.assign(relay.tiles, 0);
    relay.before = stages.empty() ? nullptr : &relay - 1;
    expected *= 1 + relay.tiles;
    stages.push_back(&relay);
  }
  // Long enough, now and then, for the workers to fall asleep.
  if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  std::atomic<bool> done;
  pool.start(stages, done);
  if (random() % 4 == 0) std::this_thread::yield();  // the others may end the run without us
  pool.work_until(done);
  return relays.back().sum() == expected;
}

}  // namespace

int main() {
  std::atomic<bool> right = true;
  for (int threads : {1, 2, 3, 8}) {
    firstword::Pool pool(threads);
    const auto call = [&](unsigned seed) {
      std::mt19937 random(seed);
      for (int round = 0; round < 1500; ++round) {
        if (!run_one(pool, random)) right = false;
      }
    };
    std::thread other(call, 1);
    call(2);
    other.join();
  }
  return !right;
}

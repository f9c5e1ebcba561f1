// Carries out one draw on one row of logits. It gives what csrc/runtime/sampler.cpp gives, whose
// comments explain the method. All the threads of a block call each function, and get its result.
#include "common.cuh"

namespace firstword::cuda {

constexpr int kRun = 8 * kLanes;  // the weights that are summed in fp32
constexpr int kBatchRuns = 2048;

struct Shared {
  uint64_t by_warp[32];
  float run_sums[kBatchRuns];
  double total;
  int candidates;
};

struct Ranked {
  float logit;
  int id;
};
constexpr Ranked kAfterAll{-kInfinity, 0};

// Gives a greater number to the token that ranks first: a greater logit, and then a lower id.
FW_INLINE uint64_t rank_key(float logit, int id) {
  const uint32_t bits = as<uint32_t>(logit + 0.0f);  // the two zeros rank alike
  return uint64_t{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~as<uint32_t>(id);
}
FW_INLINE int id_of(uint64_t key) { return as<int>(~static_cast<uint32_t>(key)); }

template <class Combine>
FW_INLINE uint64_t fold_block(uint64_t x, Combine combine) {
  uint64_t* by_warp = shared_as<Shared>().by_warp;
  x = fold<32>(x, combine);
  __syncthreads();
  if (thread() % 32 == 0) by_warp[thread() / 32] = x;
  __syncthreads();
  return fold<32>(thread() % 32 < THREADS / 32 ? by_warp[thread() % 32] : 0, combine);
}
FW_INLINE uint64_t block_max(uint64_t x) {
  return fold_block(x, [](uint64_t a, uint64_t b) { return max(a, b); });
}

struct Logits {
  const float* at;
  int size;

  // Calls body(logit, id) for this thread's tokens by rising id, with kLoads loads in flight.
  template <int kLoads = 4, class Body>
  FW_INLINE void each(Body body) const {
    for (int first = 4 * thread(); first < size; first += 4 * THREADS * kLoads) {
      Quad quads[kLoads];
      FW_UNROLL for (int i = 0; i < kLoads; ++i) {
        if (first + 4 * THREADS * i < size) quads[i] = load<Quad>(at + first + 4 * THREADS * i);
      }
      FW_UNROLL for (int i = 0; i < 4 * kLoads; ++i) {
        const int id = first + i / 4 * 4 * THREADS + i % 4;
        if (id < size) body(quads[i / 4].at[i % 4], id);
      }
    }
  }

  FW_INLINE Ranked own_best(bool& has_nan) const {
    Ranked own = kAfterAll;
    each([&](float logit, int id) {
      has_nan |= logit != logit;
      if (logit > own.logit) own = {logit, id};
    });
    return own;
  }

  // Finds the likeliest token. Its id is -1 if any logit is NaN.
  __noinline__ Ranked best() const {
    bool has_nan = false;
    const Ranked own = own_best(has_nan);
    const int id = id_of(block_max(has_nan ? ~0ull << 32 : rank_key(own.logit, own.id)));
    return {id < 0 ? 0 : at[id], id};
  }
};

FW_INLINE bool is_usable(Ranked best) { return best.id >= 0 && abs(best.logit) < kInfinity; }

// Some tokens, among which are the first `count` in rank. Tokens at -infinity are left out.
struct Candidates {
  Logits logits;
  int* ids;
  int size;

  __noinline__ Candidates(Logits logits, int* ids, int count) : logits(logits), ids(ids) {
    // Each thread finds its best logit. The count-th greatest of those is a floor that `count`
    // tokens reach, and usually few more. It is found bit by bit, from the top.
    bool has_nan = false;
    const uint64_t own = rank_key(logits.own_best(has_nan).logit, 0);
    uint64_t floor = 0;
    for (int bit = 63; bit >= 32; --bit) {
      if (__syncthreads_count(own >= (floor | 1ull << bit)) >= count) floor |= 1ull << bit;
    }
    int& found = shared_as<Shared>().candidates;
    if (thread() == 0) found = 0;
    __syncthreads();
    logits.each([&](float logit, int id) {
      if (logit > -kInfinity && rank_key(logit, id) >= floor) ids[atomicAdd(&found, 1)] = id;
    });
    __syncthreads();
    size = found;
  }

  FW_INLINE uint64_t key(int index) const { return rank_key(logits.at[ids[index]], ids[index]); }

  // Finds the key of the count-th in rank, bit by bit. `count` must be from 1 to `size`.
  __noinline__ uint64_t last_of(int count) const {
    const uint64_t first = thread() < size ? key(thread()) : 0;
    uint64_t last = 0;
    for (int bit = 63; bit >= 0; --bit) {
      const uint64_t trial = last | 1ull << bit;
      int above = __syncthreads_count(first >= trial);
      if (size > THREADS) {
        uint64_t own = 0;
        for (int i = THREADS + thread(); i < size; i += THREADS) own += key(i) >= trial;
        above += static_cast<int>(fold_block(own, [](uint64_t a, uint64_t b) { return a + b; }));
      }
      if (above >= count) last = trial;
    }
    return last;
  }
};

FW_INLINE uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

struct Distribution {
  Logits logits;
  Ranked best;
  float inverse_temperature;

  FW_INLINE float weight(float logit, int id, Ranked bound) const {
    const bool is_before = logit > bound.logit || (logit == bound.logit && id < bound.id);
    return is_before ? exp((logit - best.logit) * inverse_temperature) : 0;
  }

  __noinline__ double mass(Ranked bound) const {
    Shared& shared = shared_as<Shared>();
    double total = 0;
    for (int start = 0; start < logits.size; start += kBatchRuns * kRun) {
      const int runs = min(kBatchRuns, divide_up(logits.size - start, kRun));
      for (int run = thread() / kLanes; run < runs; run += THREADS / kLanes) {
        const int first = start + run * kRun + thread() % kLanes;
        float sum = 0;
        FW_UNROLL for (int id = first; id < first + kRun; id += kLanes) {
          sum += weight(id < logits.size ? logits.at[id] : -kInfinity, id, bound);
        }
        sum = sum_of(sum);
        if (thread() % kLanes == 0) shared.run_sums[run] = sum;
      }
      __syncthreads();
      if (thread() == 0) {
#pragma unroll 8
        for (int run = 0; run < runs; ++run) total += shared.run_sums[run];
        shared.total = total;
      }
      __syncthreads();
    }
    return shared.total;
  }

  // The CPU's race gives the greatest speed, and the lowest id among equals. The likeliest token's
  // speed is where each thread's record starts, so that few tokens need a logarithm.
  __noinline__ int race(Ranked bound, float min_weight, uint64_t key) const {
    const auto draw = [&](int id) {
      const uint32_t low = static_cast<uint32_t>(key), high = static_cast<uint32_t>(key >> 32);
      return as<int>(scramble(scramble(low + as<uint32_t>(id)) ^ high) >> 1);
    };
    double record = speed(1, draw(best.id));
    int winner = best.id;
    float margin = static_cast<float>(record * (0.999 * 0x1p-31));
    logits.each<1>([&](float logit, int id) {
      const float own = weight(logit, id, bound);
      if (!(own > static_cast<float>(draw(id)) * margin) || min_weight > own) return;
      const double found = speed(own, draw(id));
      if (found > record || (found == record && id < winner)) record = found, winner = id;
      margin = static_cast<float>(record * (0.999 * 0x1p-31));
    });
    const bool leads = block_max(as<uint64_t>(record)) == as<uint64_t>(record);
    return id_of(block_max(leads ? ~as<uint32_t>(winner) : 0));
  }

  __noinline__ static double speed(float weight, int draw) {
    return weight / -log(1 - (draw + 0.5) * 0x1p-31);
  }
};

FW_INLINE int draw_token(Logits logits, const Draw& draw, int* candidate_ids) {
  const Ranked best = logits.best();
  if (!is_usable(best)) return -1;
  if (draw.temperature < 1e-30f || draw.top_k == 1) return best.id;

  const Distribution distribution{logits, best, 1 / draw.temperature};
  Ranked bound = kAfterAll;
  if (draw.top_k > 0 && draw.top_k < logits.size) {
    const Candidates candidates(logits, candidate_ids, draw.top_k);
    const int last = id_of(candidates.last_of(min(draw.top_k, candidates.size)));
    bound = {logits.at[last], last + 1};
  }
  if (draw.top_p >= 1) return distribution.race(bound, draw.min_p, draw.key);
  const double nucleus = (draw.top_p - 1e-6) * distribution.mass(bound);
  if (nucleus <= 1) return best.id;
  for (;;) {
    const int winner = distribution.race(bound, draw.min_p, draw.key);
    bound = {logits.at[winner], winner};
    if (winner == best.id || distribution.mass(bound) < nucleus) return winner;
  }
}

// Fills `edited`. No id occurs twice among the biased ones, nor among those seen.
FW_INLINE void edit(Logits raw, const int* step, const Edits& edits, float* edited, float* spare) {
  const auto each_id = [&](int at, int count, auto change) {
    __syncthreads();
    for (int i = thread(); i < count; i += THREADS) {
      if (const int id = step[at + i]; id >= 0 && id < raw.size)
        change(edited[id], id, at + count + i);
    }
  };
  raw.each([&](float logit, int id) { edited[id] = logit; });
  each_id(edits.biased_at, edits.biased,
          [&](float& logit, int, int at) { logit += as<float>(step[at]); });
  each_id(edits.seen_at, edits.seen, [&](float& logit, int, int at) {
    const float count = as<float>(step[at]), penalty = edits.repetition_penalty;
    logit = logit > 0 ? logit / penalty : logit * penalty;
    logit -= count * edits.frequency_penalty;
    logit -= (count > 0 ? 1.0f : 0.0f) * edits.presence_penalty;
  });
  __syncthreads();
  for (int id = thread(); edits.mask_words && id < raw.size; id += THREADS) {
    if (!(step[edits.mask_at + id / 32] >> id % 32 & 1)) edited[id] = -kInfinity;
  }
  const auto ban = [](float& logit, int, int) { logit = -kInfinity; };
  each_id(edits.banned_at, edits.banned, ban);
  if (edits.ends) {
    each_id(edits.ends_at, edits.ends, [&](float& logit, int id, int) { spare[id] = logit; });
    each_id(edits.ends_at, edits.ends, ban);
    __syncthreads();
    bool any_is_left = false;
    Logits{edited, raw.size}.each([&](float logit, int) { any_is_left |= logit > -kInfinity; });
    if (!__syncthreads_or(any_is_left)) {
      each_id(edits.ends_at, edits.ends, [&](float& logit, int id, int) { logit = spare[id]; });
    }
  }
  __syncthreads();
}

FW_INLINE void report_logprobs(Logits logits, int token, int wanted, int* ids, int* result) {
  const Ranked best = logits.best();
  double total = as<double>(0x7ff8ull << 48);  // NaN
  if (is_usable(best)) total = best.logit + log(Distribution{logits, best, 1}.mass(kAfterAll));
  const auto logprob = [&](int id) { return as<int>(static_cast<float>(logits.at[id] - total)); };
  if (thread() == 0) result[1] = logprob(token);
  if (wanted == 0) return;
  const Candidates candidates(logits, ids, wanted);
  const int count = min(wanted, candidates.size);
  if (count == 0) return;
  if (thread() == 0) result[2] = count;
  const uint64_t last = candidates.last_of(count);
  for (int i = thread(); i < candidates.size; i += THREADS) {
    const uint64_t key = candidates.key(i);
    if (key < last) continue;
    int rank = 0;
    for (int other = 0; other < candidates.size; ++other) rank += candidates.key(other) > key;
    result[3 + 2 * rank] = id_of(key);
    result[4 + 2 * rank] = logprob(id_of(key));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ Sampling op) {
  const int *step = op.launch.step, row = blockIdx.x;
  if (row >= header_of(step).rows) return sit_out(op.launch);
  const Draw draw = record_of<Draw>(step, row);
  begin(op.launch);
  let_next_kernel_start();
  const Logits raw{row_of(op.logits, row), draw.vocab_size};
  float* spare = row_of(op.candidates, row);
  int token = draw.given_token;
  if (token < 0 && (!draw.edits_at || raw.best().id >= 0)) {  // An edit could hide a NaN.
    float* edited = row_of(op.edited, row);
    if (draw.edits_at) edit(raw, step, load<Edits>(step + draw.edits_at), edited, spare);
    token = draw_token({draw.edits_at ? edited : raw.at, raw.size}, draw,
                       reinterpret_cast<int*>(spare));
  }
  int* result = op.results + draw.result_at;
  if (thread() == 0) result[0] = token, result[1] = 0, result[2] = 0;
  if (token >= 0 && draw.top_logprobs >= 0) {
    report_logprobs(raw, token, draw.top_logprobs, reinterpret_cast<int*>(spare), result);
  }
}

}  // namespace firstword::cuda

// The kinds of stage, and how each cuts a step's work into tiles.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/api.h"
#include "runtime/pool.h"
#include "runtime/read_tuner.h"
#include "runtime/sampler.h"

namespace firstword {

// The current step, as the stages see it.
struct StepContext {
  Step step;
  std::vector<int32_t> row_offsets;  // sequence i has rows [row_offsets[i], row_offsets[i + 1])
  std::vector<Draw> draws;           // one for each logit row, or none
  int threads;
};

class ProgramStage : public Stage {
 public:
  ProgramStage(const Kernels& kernels, const StepContext& current)
      : kernels_(kernels), current_(current) {}
  virtual void plan(int rows) = 0;

 protected:
  const Kernels& kernels_;
  const StepContext& current_;
};

// A step's (token, choice) pairs, sorted by expert.
class Routing {
 public:
  Routing(Rows routes, int experts, int max_rows)
      : places(max_rows * (routes.width / 2)), starts(experts + 2), routes_(routes) {}
  void sort(int rows);
  bool operator==(const Routing& other) const {
    return routes_.data == other.routes_.data && places == other.places && starts == other.starts;
  }

  std::vector<int32_t> places;  // as in Scatter
  std::vector<int32_t> starts;  // expert i has rows [starts[i], starts[i + 1])

 private:
  const Rows routes_;
};

// A chain of operations on each row, or one for each piece of its columns. A tile is such a piece.
class RowStage final : public ProgramStage {
 public:
  using ProgramStage::ProgramStage;
  void plan(int rows) override { tiles = rows * fanout * static_cast<int>(chains.size()); }
  void open() override {
    if (routing) routing->sort(tiles);
  }
  void run(Range tiles) override;

  int fanout = 1;                    // rows for each token
  std::unique_ptr<Routing> routing;  // if the chain starts with scatter or combine

  using Chain = std::vector<std::function<void(const Step&, int row)>>;
  std::vector<Chain> chains{Chain{}};
};

// What the two stages of products below have in common.
class ProductStage : public ProgramStage {
 public:
  ProductStage(const Kernels& kernels, const StepContext& current, ReadScores& scores)
      : ProgramStage(kernels, current), tuner_(scores) {}
  void plan(int rows) override { rows_ = rows, pattern_ = tuner_.choose(rows, seconds); }

 protected:
  // Chooses how many panels make a tile, given how many the stage has in all.
  void choose_strips(const Matmul& any, int panels);

  int rows_ = 0, strip_panels_ = 0, strips_ = 0;
  ReadPattern pattern_{};

 private:
  ReadTuner tuner_;
};

// Products that do not depend on each other, such as Q, K and V. A tile is a few panels of one
// matrix against a band of rows.
class MatmulStage final : public ProductStage {
 public:
  using ProductStage::ProductStage;
  void plan(int rows) override;
  void run(Range tiles) override;

  std::vector<Matmul> products;

 private:
  int strips_of(const Matmul& product) const;

  int band_rows_ = 0;
};

// Independent products of experts, each on its own rows. A tile is a few panels of a chosen expert.
class ExpertStage final : public ProductStage {
 public:
  using ProductStage::ProductStage;
  void open() override;
  void run(Range tiles) override;

  std::unique_ptr<Routing> routing;
  std::vector<std::vector<Matmul>> products;  // [projection][expert], all of one shape

 private:
  std::vector<int> chosen_;
};

// A tile is a KV head of a few rows. The pages are cold, so even one row is worth sharing out.
class StoreStage final : public ProgramStage {
 public:
  StoreStage(const Kernels& kernels, const StepContext& current, StoreKV op)
      : ProgramStage(kernels, current), op_(op) {}
  void plan(int rows) override;
  void run(Range tiles) override;

 private:
  const StoreKV op_;
  int rows_ = 0;
};

// A recurrent layer. A tile is a head of a sequence. The sequence's table in the cache group has
// two blocks: the state to read and the state to write.
class StateStage final : public ProgramStage {
 public:
  using Kernel = std::function<void(const Step&, const StateTask&)>;

  StateStage(const Kernels& kernels, const StepContext& current, Kernel kernel, int heads,
             int cache_group)
      : ProgramStage(kernels, current), kernel_(kernel), heads_(heads), cache_group_(cache_group) {
    uneven = true;
  }
  void plan(int) override { tiles = static_cast<int>(current_.row_offsets.size() - 1) * heads_; }
  void run(Range tiles) override;

 private:
  const Kernel kernel_;
  const int heads_, cache_group_;
};

// Turns rows of logits into tokens and log-probabilities. A tile is a row.
class SamplingStage final : public ProgramStage {
 public:
  SamplingStage(const Kernels& kernels, const StepContext& current, Rows logits)
      : ProgramStage(kernels, current), logits_(logits) {
    uneven = true;
  }
  void plan(int) override;
  void run(Range rows) override;

  std::vector<Sample> samples;
  std::atomic<bool> out_of_memory = false;  // a stage must not throw

 private:
  const Rows logits_;
};

// A step's attention tasks. Layers of one shape share them.
class AttentionPlan {
 public:
  struct Item {
    AttentionTask task;
    int64_t cost;
    int split;  // index into `pending`, or -1
    int pieces;
  };

  struct Shape {
    int heads, kv_heads, head_dim, window;
    bool bidirectional, sees_images;
    bool operator==(const Shape&) const = default;
  };

  explicit AttentionPlan(Shape shape) : shape(shape) {}
  void update(const StepContext& current);

  const Shape shape;
  std::vector<Item> items;
  std::vector<std::atomic<int>> pending;  // pieces of each split task that have finished

 private:
  void split_long_tasks(int threads);

  std::vector<float> partials_;
};

// A tile is a task of the plan.
class AttentionStage final : public ProgramStage {
 public:
  AttentionStage(const Kernels& kernels, const StepContext& current, Attention op,
                 AttentionPlan& plan)
      : ProgramStage(kernels, current), op_(op), plan_(plan) {
    uneven = true;
  }
  void plan(int) override { tiles = static_cast<int>(plan_.items.size()); }
  void run(Range tiles) override;

 private:
  const Attention op_;
  AttentionPlan& plan_;
};

}  // namespace firstword

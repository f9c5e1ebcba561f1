// The three kinds of stage, and how each cuts a step's work into tiles.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/api.h"
#include "runtime/pool.h"

namespace firstword {

// A step as the stages see it.
struct Batch {
  Step step;
  std::vector<int32_t> row_offsets;  // sequence i has rows [row_offsets[i], row_offsets[i + 1])
  int threads;
};

class ProgramStage : public Stage {
 public:
  ProgramStage(const Kernels& kernels, const Batch& batch) : kernels_(kernels), batch_(batch) {}
  virtual void plan(int rows) = 0;

 protected:
  const Kernels& kernels_;
  const Batch& batch_;
};

// A chain of operations on each row. A tile is a row.
class RowStage final : public ProgramStage {
 public:
  using ProgramStage::ProgramStage;
  void plan(int rows) override { tiles = rows; }
  void run(Range rows) override;

  std::vector<std::function<void(const Step&, int row)>> chain;
};

// Products that do not depend on each other, such as Q, K and V. A tile is a few panels of one
// matrix against a band of rows.
class MatmulStage final : public ProgramStage {
 public:
  using ProgramStage::ProgramStage;
  void plan(int rows) override;
  void run(Range tiles) override;

  std::vector<Matmul> products;

 private:
  int strips_of(const Matmul& product) const;

  int rows_ = 0, band_rows_ = 0, strip_panels_ = 0, strips_ = 0;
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

  AttentionPlan(int heads, int kv_heads, int head_dim)
      : heads(heads), kv_heads(kv_heads), head_dim(head_dim) {}
  void update(const Batch& batch);

  const int heads, kv_heads, head_dim;
  std::vector<Item> items;
  std::vector<std::atomic<int>> pending;  // pieces of each split task that have finished

 private:
  void split_long_tasks(int threads);

  std::vector<float> partials_;
};

// A tile is a task of the plan.
class AttentionStage final : public ProgramStage {
 public:
  AttentionStage(const Kernels& kernels, const Batch& batch, Attention op, AttentionPlan& plan)
      : ProgramStage(kernels, batch), op_(op), plan_(plan) {
    uneven = true;
  }
  void plan(int) override { tiles = static_cast<int>(plan_.items.size()); }
  void run(Range tiles) override;

 private:
  const Attention op_;
  AttentionPlan& plan_;
};

}  // namespace firstword

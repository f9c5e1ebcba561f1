// A forward pass as a list of stages, recorded once and replayed for each step.
//
// The body has a row for each token of the step. The head starts at `select` and has a row for
// each token that needs logits.
#pragma once

#include <memory>
#include <vector>

#include "runtime/stages.h"

namespace firstword {

struct StepArrays {
  std::vector<int32_t> tokens, positions, token_types, adapters, rows_ahead;
  std::vector<int32_t> row_offsets, logit_rows;
  std::vector<std::vector<std::vector<int32_t>>> tables;  // [cache group][sequence][block]
};

// Which of a program's stages a run goes through: all, those before its narrowing, the rest, or
// none, which leaves the body to `advance`.
enum class Part { whole, wide, narrow, none };

class Program {
 public:
  Program(const Kernels& kernels, Pool& pool);
  Program(const Program&) = delete;
  ~Program() { wait(); }

  // Operations join the open stage if it is of their kind. Whoever records them must start a
  // stage between products that depend on each other.
  template <class Op>
  void add_row_op(void (*Kernels::*kernel)(const Op&, const Step&, int), const Op& op) {
    RowStage& stage = open<RowStage>();
    stage.fanout = fanout_;
    stage.chains.back().emplace_back(
        [run = kernels_.*kernel, op](const Step& step, int row) { run(op, step, row); });
  }
  // The row operations from here on work on other columns than those before them in the open stage,
  // so another thread may run them. It returns false if that stage cannot have such pieces.
  bool start_piece();
  void add_matmul(const Matmul& op) { open<MatmulStage>(read_scores_).products.push_back(op); }
  void add_store(const StoreKV& op);
  void add_attention(const Attention& op);
  void add_experts(std::vector<Matmul> products, Routing routing);
  template <class Op>
  void add_recurrence(void (*Kernels::*kernel)(const Op&, const Step&, const StateTask&),
                      const Op& op, int heads, int cache_group) {
    const auto bound = [run = kernels_.*kernel, op](const Step& step, const StateTask& task) {
      run(op, step, task);
    };
    append(std::make_unique<StateStage>(kernels_, current_, bound, heads, cache_group));
  }
  void add_sampling(Rows logits);
  // Closes the open stage. The next one's row operations get `fanout` rows for each token.
  void start_stage(int fanout = 1) { open_ = nullptr, fanout_ = fanout; }
  // Opens a stage of row operations that first sorts the step's rows by expert. It returns where
  // that stage will write each row's place.
  const int32_t* start_routed_stage(Routing routing);
  int fanout() const { return fanout_; }
  // A run returns here, so that its caller can read or write buffers, and goes on at `resume`.
  void add_pause() { pauses_.push_back(stages_.size()); }
  // The stages from here on can be run by themselves, on a step of fewer rows.
  void mark_narrowing() { start_stage(), narrowing_ = end_so_far(); }
  void start_head();
  bool in_head() const { return in_head_; }

  // `start`, `start_head_again` and `resume` only begin their work. No other call may follow before
  // `wait`, in which the caller joins the pool's threads.
  void start(StepArrays step, std::vector<Draw> draws, Part part = Part::whole);
  void wait() { pool_.work_until(done_); }
  // Goes on with the body for about so long, through any pause. It returns whether that has ended.
  bool advance(double seconds);
  // Runs the head again, on other rows of the step that ran last.
  void start_head_again(std::vector<int32_t> logit_rows, std::vector<Draw> draws);
  // Gives what the latest run's draws came to, once it has ended.
  std::vector<Sample> take_samples();

  void resume() { start_from(pauses_[next_pause_++]); }
  bool is_paused() const { return paused_; }

  int rows_of_last_step() const { return static_cast<int>(arrays_.tokens.size()); }
  std::vector<double> stage_seconds() const;
  std::vector<int> stage_tiles() const;  // in the last step

 private:
  // A place in the program, as the numbers of stages and of pauses before it.
  struct Place {
    size_t stages = 0, pauses = 0;
  };

  // How far `advance` has come: through so many stages, and so many tiles of the next.
  struct Progress {
    size_t stages = 0;
    int tiles = 0;
    double tile_seconds = 0;
  };

  Place end_so_far() const { return {stages_.size(), pauses_.size()}; }
  template <class Kind>
  Kind& open(auto&... more) {
    if (!dynamic_cast<Kind*>(open_)) append(std::make_unique<Kind>(kernels_, current_, more...));
    return static_cast<Kind&>(*open_);
  }
  void append(std::unique_ptr<ProgramStage> stage);
  void start_from(size_t first_stage);

  const Kernels& kernels_;
  Pool& pool_;
  ReadScores read_scores_;
  std::vector<std::unique_ptr<ProgramStage>> stages_;
  std::vector<std::unique_ptr<AttentionPlan>> attention_plans_;
  ProgramStage* open_ = nullptr;
  SamplingStage* sampling_ = nullptr;
  int fanout_ = 1;
  size_t body_stages_ = 0, body_pauses_ = 0, next_pause_ = 0;
  std::vector<size_t> pauses_;  // the stage that each comes before
  Place narrowing_, end_of_run_;
  Progress progress_;
  bool in_head_ = false, paused_ = false;

  std::vector<Stage*> planned_;  // the stages that the pool was last given
  std::atomic<bool> done_{true};
  StepArrays arrays_;
  std::vector<int32_t> end_rows_;
  std::vector<std::vector<const int32_t*>> row_tables_;  // [cache group][row]
  std::vector<const int32_t* const*> group_tables_;      // the starts of those
  StepContext current_{};
};

}  // namespace firstword

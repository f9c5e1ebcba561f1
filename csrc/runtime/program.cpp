#include "runtime/program.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace firstword {
namespace {

// Some neighbouring tiles of a stage that is already open.
class Slice final : public Stage {
 public:
  Slice(Stage& whole, int first, int count) : whole_(whole), first_(first) {
    tiles = count, uneven = whole.uneven;
  }
  void run(Range own) override { whole_.run({first_ + own.begin, first_ + own.end}); }

 private:
  Stage& whole_;
  const int first_;
};

}  // namespace

Program::Program(const Kernels& kernels, Pool& pool) : kernels_(kernels), pool_(pool) {
  current_.threads = pool.threads();
}

void Program::append(std::unique_ptr<ProgramStage> stage) {
  open_ = stage.get();
  stages_.push_back(std::move(stage));
  if (!in_head_) body_stages_ = stages_.size();
}

bool Program::start_piece() {
  auto* stage = dynamic_cast<RowStage*>(open_);
  if (!stage || stage->routing) return false;
  stage->chains.emplace_back();
  return true;
}

void Program::add_store(const StoreKV& op) {
  append(std::make_unique<StoreStage>(kernels_, current_, op));
}

void Program::add_attention(const Attention& op) {
  const Pages& pages = op.pages;
  const AttentionPlan::Shape shape{op.queries.width / pages.head_dim,
                                   pages.kv_heads,
                                   pages.head_dim,
                                   pages.window,
                                   pages.bidirectional,
                                   pages.sees_images};
  auto plan = std::find_if(attention_plans_.begin(), attention_plans_.end(),
                           [&](const auto& other) { return other->shape == shape; });
  if (plan == attention_plans_.end()) {
    plan = attention_plans_.insert(plan, std::make_unique<AttentionPlan>(shape));
  }
  append(std::make_unique<AttentionStage>(kernels_, current_, op, **plan));
}

void Program::add_experts(std::vector<Matmul> products, Routing routing) {
  if (auto* stage = dynamic_cast<ExpertStage*>(open_)) {
    const auto& others = stage->products.front();
    const bool alike =
        *stage->routing == routing && others[0].matrix.rows == products[0].matrix.rows;
    if (!alike) start_stage();
  }
  ExpertStage& stage = open<ExpertStage>(read_scores_);
  stage.routing = std::make_unique<Routing>(std::move(routing));
  stage.products.push_back(std::move(products));
}

void Program::add_sampling(Rows logits) {
  auto stage = std::make_unique<SamplingStage>(kernels_, current_, logits);
  sampling_ = stage.get();
  append(std::move(stage));
}

const int32_t* Program::start_routed_stage(Routing routing) {
  start_stage();
  auto& kept = open<RowStage>().routing = std::make_unique<Routing>(std::move(routing));
  return kept->places.data();
}

void Program::start_head() {
  start_stage();
  in_head_ = true;
  body_pauses_ = pauses_.size();
}

void Program::start(StepArrays step, std::vector<Draw> draws, Part part) {
  current_.draws = std::move(draws);
  arrays_ = std::move(step);
  row_tables_.assign(arrays_.tables.size(), {});
  group_tables_.clear();
  for (size_t group = 0; group < row_tables_.size(); ++group) {
    for (size_t sequence = 0; sequence < arrays_.tables[group].size(); ++sequence) {
      row_tables_[group].resize(arrays_.row_offsets[sequence + 1],
                                arrays_.tables[group][sequence].data());
    }
    group_tables_.push_back(row_tables_[group].data());
  }
  end_rows_.clear();
  for (const int32_t end : arrays_.row_offsets) end_rows_.resize(end, end);
  current_.step = {arrays_.tokens.data(),      arrays_.positions.data(),
                   arrays_.token_types.data(), arrays_.adapters.data(),
                   arrays_.rows_ahead.data(),  end_rows_.data(),
                   group_tables_.data(),       nullptr};
  current_.row_offsets = arrays_.row_offsets;
  for (const auto& plan : attention_plans_) plan->update(current_);
  progress_ = {part == Part::none ? 0 : body_stages_};
  const Place first = part == Part::narrow ? narrowing_ : Place{};
  end_of_run_ = part == Part::none ? Place{} : part == Part::wide ? narrowing_ : end_so_far();
  next_pause_ = first.pauses;
  start_from(first.stages);
}

bool Program::advance(double seconds) {
  const auto began = std::chrono::steady_clock::now();
  for (double left = seconds; progress_.stages < body_stages_;) {
    ProgramStage& stage = *stages_[progress_.stages];
    // A stage's first slice is small, and shows how long its tiles take.
    double count = 2 * pool_.threads();
    if (progress_.tiles == 0) {
      stage.plan(rows_of_last_step());
      stage.open();
    } else {
      count = std::max(count, left / 2 / progress_.tile_seconds);
    }
    const double remaining = stage.tiles - progress_.tiles;
    Slice slice(stage, progress_.tiles, static_cast<int>(std::min(count, remaining)));
    Stage* const only[] = {&slice};
    pool_.run(only);
    stage.seconds += slice.seconds;
    progress_.tiles += slice.tiles;
    progress_.tile_seconds = std::max(1e-9, slice.seconds / std::max(1, slice.tiles));
    if (progress_.tiles == stage.tiles) progress_ = {progress_.stages + 1};
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - began;
    if (!((left = seconds - spent.count()) > 0)) break;
  }
  return progress_.stages == body_stages_;
}

void Program::start_head_again(std::vector<int32_t> logit_rows, std::vector<Draw> draws) {
  current_.draws = std::move(draws);
  arrays_.logit_rows = std::move(logit_rows);
  end_of_run_ = end_so_far();
  next_pause_ = in_head_ ? body_pauses_ : pauses_.size();
  start_from(body_stages_);
}

void Program::start_from(size_t first_stage) {
  current_.step.logit_rows = arrays_.logit_rows.data();
  planned_.clear();
  paused_ = next_pause_ < end_of_run_.pauses;
  const size_t end = paused_ ? pauses_[next_pause_] : end_of_run_.stages;
  for (size_t index = first_stage; index < end; ++index) {
    const auto& rows = index < body_stages_ ? arrays_.tokens : arrays_.logit_rows;
    stages_[index]->plan(static_cast<int>(rows.size()));
    planned_.push_back(stages_[index].get());
  }
  pool_.start(planned_, done_);
}

std::vector<Sample> Program::take_samples() {
  if (!sampling_) return {};
  if (sampling_->out_of_memory) throw std::bad_alloc();
  return std::exchange(sampling_->samples, {});
}

std::vector<int> Program::stage_tiles() const {
  std::vector<int> tiles;
  for (const auto& stage : stages_) tiles.push_back(stage->tiles);
  return tiles;
}

std::vector<double> Program::stage_seconds() const {
  std::vector<double> seconds;
  for (const auto& stage : stages_) seconds.push_back(stage->seconds);
  return seconds;
}

}  // namespace firstword

#include "runtime/program.h"

#include <algorithm>

namespace firstword {

Program::Program(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads) {
  batch_.threads = threads;
}

void Program::append(std::unique_ptr<ProgramStage> stage) {
  open_ = stage.get();
  stages_.push_back(std::move(stage));
  if (!in_head_) body_stages_ = stages_.size();
}

void Program::add_attention(const Attention& op) {
  const int dim = op.pages.head_dim, heads = op.queries.width / dim, kv_heads = op.pages.kv_heads;
  auto plan = std::find_if(attention_plans_.begin(), attention_plans_.end(), [&](const auto& p) {
    return p->heads == heads && p->kv_heads == kv_heads && p->head_dim == dim;
  });
  if (plan == attention_plans_.end()) {
    plan = attention_plans_.insert(plan, std::make_unique<AttentionPlan>(heads, kv_heads, dim));
  }
  append(std::make_unique<AttentionStage>(kernels_, batch_, op, **plan));
}

void Program::start_head() {
  end_stage();
  in_head_ = true;
}

void Program::run(StepArrays step) {
  arrays_ = std::move(step);
  tables_.clear();
  for (size_t sequence = 0; sequence + 1 < arrays_.row_offsets.size(); ++sequence) {
    tables_.resize(arrays_.row_offsets[sequence + 1],
                   arrays_.blocks.data() + arrays_.block_offsets[sequence]);
  }
  batch_.step = {arrays_.tokens.data(), arrays_.positions.data(), tables_.data(), nullptr};
  batch_.row_offsets = arrays_.row_offsets;
  for (const auto& plan : attention_plans_) plan->update(batch_);
  run_from(0);
}

void Program::run_head(std::vector<int32_t> logit_rows) {
  arrays_.logit_rows = std::move(logit_rows);
  run_from(body_stages_);
}

void Program::run_from(size_t first_stage) {
  batch_.step.logit_rows = arrays_.logit_rows.data();
  std::vector<Stage*> planned;
  planned.reserve(stages_.size());
  for (size_t index = first_stage; index < stages_.size(); ++index) {
    const auto& rows = index < body_stages_ ? arrays_.tokens : arrays_.logit_rows;
    stages_[index]->plan(static_cast<int>(rows.size()));
    planned.push_back(stages_[index].get());
  }
  pool_.run(planned);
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

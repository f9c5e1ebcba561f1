#include "runtime/stages.h"

#include <algorithm>
#include <numeric>

namespace firstword {
namespace {

// A band of activations this large stays in L2, or nearly, while the weights stream past it.
constexpr size_t kFloatBandBytes = 384 << 10, kGroupBandBytes = 512 << 10;
// Bands of a multiple of this many rows leave no short tiles of floats.
constexpr int kBandMultiple = 12;
constexpr int kLeastTilesPerThread = 6;

constexpr int kTasksPerThread = 4;
constexpr size_t kMaxPartialFloats = 4 << 20;

template <class T>
T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace

void Routing::sort(int rows) {
  const int choices = routes_.width / 2, experts = static_cast<int>(starts.size()) - 2;
  std::fill(starts.begin(), starts.end(), 0);
  for (int pair = 0; pair < rows * choices; ++pair) {
    const float number = routes_.data[pair / choices * routes_.stride + pair % choices];
    places[pair] =
        number >= 0 && number < static_cast<float>(experts) ? static_cast<int>(number) : 0;
    ++starts[places[pair] + 2];
  }
  // Handing out an expert's rows moves starts[expert + 1] from their beginning to their end.
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int pair = 0; pair < rows * choices; ++pair) places[pair] = starts[places[pair] + 1]++;
}

void RowStage::run(Range claimed) {
  const int pieces = static_cast<int>(chains.size());
  for (int tile = claimed.begin; tile < claimed.end; ++tile) {
    for (const auto& operation : chains[tile % pieces]) operation(current_.step, tile / pieces);
  }
}

void ProductStage::choose_strips(const Matmul& any, int panels) {
  strip_panels_ = any.groups.data ? 2 : 4;  // the widest tile of any kernel
  if (rows_ > 1) return;
  // One row takes a panel for each stream, unless that would leave the threads too few tiles.
  strip_panels_ = pattern_.streams;
  while (strip_panels_ > 1 && panels / strip_panels_ < kLeastTilesPerThread * current_.threads) {
    strip_panels_ /= 2;
  }
}

int MatmulStage::strips_of(const Matmul& product) const {
  return divide_up(product.matrix.rows, kLanes * strip_panels_);
}

void MatmulStage::plan(int rows) {
  ProductStage::plan(rows);
  const Matmul& first = products.front();
  const size_t rows_in_cache = first.groups.data
                                   ? kGroupBandBytes / (first.groups.width * sizeof(Group))
                                   : kFloatBandBytes / (first.x.width * sizeof(float));
  const int fitting = std::max(4 * kBandMultiple, static_cast<int>(rows_in_cache));
  const int bands = std::max(1, divide_up(rows, fitting));
  band_rows_ = std::max(1, divide_up(rows, bands * kBandMultiple)) * kBandMultiple;
  int panels = 0;
  for (const Matmul& product : products) panels += divide_up(product.matrix.rows, kLanes);
  choose_strips(first, panels);
  strips_ = 0;
  for (const Matmul& product : products) strips_ += strips_of(product);
  tiles = divide_up(rows, band_rows_) * strips_;
}

void MatmulStage::run(Range claimed) {
  for (int tile = claimed.begin; tile < claimed.end;) {
    const int row = tile / strips_ * band_rows_;
    int strip = tile % strips_;
    const Matmul* product = products.data();
    while (strip >= strips_of(*product)) strip -= strips_of(*product++);
    const int count = std::min(claimed.end - tile, strips_of(*product) - strip);
    const int end =
        std::min((strip + count) * strip_panels_, divide_up(product->matrix.rows, kLanes));
    kernels_.matmul(*product, {strip * strip_panels_, end},
                    {row, std::min(row + band_rows_, rows_)}, pattern_);
    tile += count;
  }
}

void ExpertStage::open() {
  routing->sort(rows_);
  chosen_.clear();
  for (size_t expert = 0; expert < products.front().size(); ++expert) {
    if (routing->starts[expert] < routing->starts[expert + 1]) {
      chosen_.push_back(static_cast<int>(expert));
    }
  }
  const Matmul& any = products.front().front();
  const int matrices = static_cast<int>(chosen_.size() * products.size());
  choose_strips(any, matrices * divide_up(any.matrix.rows, kLanes));
  strips_ = divide_up(any.matrix.rows, kLanes * strip_panels_);
  tiles = matrices * strips_;
}

void ExpertStage::run(Range claimed) {
  for (int tile = claimed.begin; tile < claimed.end;) {
    const int strip = tile % strips_, count = std::min(claimed.end - tile, strips_ - strip);
    const int expert = chosen_[tile / strips_ % chosen_.size()];
    const Matmul& product = products[tile / strips_ / chosen_.size()][expert];
    const int end =
        std::min((strip + count) * strip_panels_, divide_up(product.matrix.rows, kLanes));
    kernels_.matmul(product, {strip * strip_panels_, end},
                    {routing->starts[expert], routing->starts[expert + 1]}, pattern_);
    tile += count;
  }
}

void StoreStage::plan(int rows) {
  rows_ = rows;
  tiles = divide_up(rows, kLanes) * op_.pages.kv_heads;
}

void StoreStage::run(Range claimed) {
  for (int tile = claimed.begin; tile < claimed.end; ++tile) {
    const int head = tile % op_.pages.kv_heads, row = tile / op_.pages.kv_heads * kLanes;
    kernels_.store_kv(op_, current_.step, head, {row, std::min(row + kLanes, rows_)});
  }
}

void StateStage::run(Range claimed) {
  for (int tile = claimed.begin; tile < claimed.end; ++tile) {
    const int sequence = tile / heads_;
    const Range rows{current_.row_offsets[sequence], current_.row_offsets[sequence + 1]};
    const int32_t* states = current_.step.tables[cache_group_][rows.begin];
    kernel_(current_.step, {rows, tile % heads_, states[0], states[1]});
  }
}

void SamplingStage::plan(int) {
  tiles = static_cast<int>(current_.draws.size());
  samples.assign(tiles, {});
  out_of_memory = false;
}

void SamplingStage::run(Range rows) {
  try {
    for (int row = rows.begin; row < rows.end; ++row) {
      samples[row] = sample(kernels_, logits_.data + row * logits_.stride, current_.draws[row]);
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
}

void AttentionPlan::update(const StepContext& current) {
  const int sharing = shape.heads / shape.kv_heads;
  items.clear();
  for (size_t sequence = 0; sequence + 1 < current.row_offsets.size(); ++sequence) {
    const int end_row = current.row_offsets[sequence + 1], end = end_row * sharing;
    const int length = current.step.positions[end_row - 1] + 1;
    int ahead = 0;  // how many later positions a query may see
    if (shape.bidirectional) ahead = shape.window ? std::min(length, shape.window - 1) : length;
    for (int first = current.row_offsets[sequence] * sharing; first < end; first += kTaskQueries) {
      const Range queries{first, std::min(first + kTaskQueries, end)};
      const int last_row = (queries.end - 1) / sharing;
      const int after_last = current.step.positions[last_row] + 1;
      const int context = shape.sees_images ? after_last + current.step.rows_ahead[last_row]
                                            : std::min(length, after_last + ahead);
      const int after_first = current.step.positions[first / sharing] + 1;
      const int hidden = shape.window ? std::max(0, after_first - shape.window) : 0;
      const Range spans{hidden / kSpanTokens, divide_up(context, kSpanTokens)};
      // Reading a position costs about as much as four queries' arithmetic on it.
      const int64_t cost = int64_t{context - hidden} * (queries.end - queries.begin + 4);
      for (int head = 0; head < shape.kv_heads; ++head) {
        items.push_back({{head, queries, spans, nullptr, spans.begin}, cost, -1, 1});
      }
    }
  }
  if (current.threads == 1) return;
  split_long_tasks(current.threads);
  // Longest first, so that the last to finish are short.
  std::stable_sort(items.begin(), items.end(),
                   [](const Item& a, const Item& b) { return a.cost > b.cost; });
}

// One user's decode has only as many tasks as the model has KV heads: share out their spans.
void AttentionPlan::split_long_tasks(int threads) {
  int64_t total = 0;
  for (const Item& item : items) total += item.cost;
  const int64_t fair = divide_up<int64_t>(total, threads * kTasksPerThread);

  std::vector<std::pair<size_t, size_t>> splits;  // item, offset of its partials
  size_t floats = 0;
  for (size_t index = 0; index < items.size(); ++index) {
    const AttentionTask& task = items[index].task;
    const size_t spans = task.spans.end - task.spans.begin;
    const size_t needed = spans * (task.queries.end - task.queries.begin) * (2 + shape.head_dim);
    if (items[index].cost > fair && spans > 1 && floats + needed <= kMaxPartialFloats) {
      splits.emplace_back(index, floats);
      floats += needed;
    }
  }
  if (partials_.size() < floats) partials_.resize(floats);
  if (pending.size() < splits.size()) pending = std::vector<std::atomic<int>>(splits.size());

  for (size_t split = 0; split < splits.size(); ++split) {
    const auto [index, offset] = splits[split];
    Item piece = items[index];
    const int first = piece.task.first_span, spans = piece.task.spans.end - first;
    piece.pieces = static_cast<int>(std::min<int64_t>(spans, divide_up(piece.cost, fair)));
    piece.cost /= piece.pieces;
    piece.split = static_cast<int>(split);
    piece.task.partials = partials_.data() + offset;
    for (int i = 0; i < piece.pieces; ++i) {
      piece.task.spans = {first + spans * i / piece.pieces, first + spans * (i + 1) / piece.pieces};
      (i == 0 ? items[index] : items.emplace_back()) = piece;
    }
  }
}

void AttentionStage::run(Range claimed) {
  for (int tile = claimed.begin; tile < claimed.end; ++tile) {
    const AttentionPlan::Item& item = plan_.items[tile];
    kernels_.attend(op_, current_.step, item.task);
    if (item.split >= 0 && ++plan_.pending[item.split] == item.pieces) {
      plan_.pending[item.split] = 0;
      kernels_.merge_spans(op_, current_.step, item.task);
    }
  }
}

}  // namespace firstword

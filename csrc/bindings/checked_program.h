// A Program that checks what it is given and keeps those arrays alive.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "bindings/arrays.h"
#include "bindings/draws.h"
#include "runtime/program.h"

namespace firstword {

class CheckedProgram {
 public:
  CheckedProgram(const Isa& isa, Pool& pool, int max_rows, int max_logit_rows)
      : max_rows_(max_rows), max_logit_rows_(max_logit_rows), program_(*isa.kernels, pool) {
    require(
        max_rows > 0 && max_rows <= kMaxRows && max_logit_rows > 0 && max_logit_rows <= kMaxRows,
        "the row limits are out of range");
  }

  // `attribute` is a Python function that gives the operation's attribute of a name.
  void row_op(const std::string& name, std::vector<Buffer> inputs, nb::callable attribute,
              nb::object out);

  void store_kv(Buffer keys, Buffer values, const LayerCache& cache) {
    const Pages to = pages(cache);
    const size_t width = static_cast<size_t>(to.kv_heads) * to.head_dim;
    program_.add_store({rows(keys, width), rows(values, width), to});
  }

  void attend(Buffer queries, const LayerCache& cache, float scale, float soft_cap,
              std::optional<Vector> sinks, std::optional<Dense<const float, 2>> distance_biases,
              Buffer out) {
    const Pages from = pages(cache);
    const size_t width = queries.shape(1),
                 kv_width = static_cast<size_t>(from.kv_heads) * from.head_dim;
    require(width % kv_width == 0 && width / kv_width <= 1024, "the heads do not share evenly");
    const size_t heads = width / from.head_dim;
    Attention op{rows(queries), from, scale, rows(out, width), soft_cap, floats(sinks, heads)};
    if (distance_biases) {
      require(!from.sees_images, "images have no biases");
      require(distance_biases->shape(0) == heads && distance_biases->shape(1) % 2 == 1,
              "the biases have the wrong shape");
      op.distance_biases = keep(*distance_biases);
      op.reach = dimension(distance_biases->shape(1)) / 2;
      limit(EmbedIndex::position, op.reach + 1);
    }
    program_.add_attention(op);
  }

  // X is a Buffer or a GroupBuffer, here and below.
  template <class X>
  void matmul(X x, const PackedMatrix& by, std::optional<Vector> bias, Buffer out) {
    require(program_.fanout() == 1, "a product takes a row for each token");
    program_.add_matmul(product(x, by, floats(bias, by.matrix.rows), out));
  }

  void scatter(Dense<uint8_t, 2> x, Buffer routes, size_t experts, Dense<uint8_t, 2> out) {
    const size_t bytes = x.shape(1);
    require(out.shape(1) == bytes, "a buffer has the wrong width");
    require_height(x.shape(0));
    require_fanned_out(out, routes);
    const int32_t* places = program_.start_routed_stage(routing(routes, experts));
    program_.add_row_op(&Kernels::scatter,
                        {keep(x), bytes, places, dimension(routes.shape(1) / 2), keep(out)});
  }

  template <class X>
  void experts(X x, const std::vector<const PackedMatrix*>& by, const std::vector<Vector>& biases,
               Buffer routes, Buffer out) {
    Routing sorted = routing(routes, by.size());
    require_fanned_out(x, routes);
    require_fanned_out(out, routes);
    require(biases.empty() || biases.size() == by.size(), "each expert needs a bias");
    std::vector<Matmul> products;
    for (const PackedMatrix* expert : by) {
      require(expert, "an expert is missing");
      const float* bias =
          biases.empty() ? nullptr : floats(biases[products.size()], expert->matrix.rows);
      products.push_back(product(x, *expert, bias, out));
    }
    program_.add_experts(std::move(products), std::move(sorted));
  }

  void combine(Buffer x, Buffer routes, size_t experts, Buffer out) {
    require_fanned_out(x, routes);
    Combine op{rows(x), rows(routes), nullptr, rows(out, x.shape(1))};
    op.places = program_.start_routed_stage(routing(routes, experts));
    program_.add_row_op(&Kernels::combine, op);
  }

  void move_heads(Buffer wide, Buffer narrow, Buffer routes, bool joins, size_t experts) {
    const size_t heads = routes.shape(1) / 2;
    require_fanned_out(narrow, routes);
    MoveHeads op{rows(wide, heads * narrow.shape(1)), rows(narrow), nullptr, joins};
    op.places = program_.start_routed_stage(routing(routes, experts ? experts : heads));
    program_.add_row_op(&Kernels::move_heads, op);
  }

  void convolve(Buffer x, Dense<const float, 2> filter, std::optional<Vector> bias, bool silu,
                StateArray states, int cache_group, Buffer out) {
    const int width = dimension(x.shape(1)), taps = dimension(filter.shape(0));
    require(taps > 1 && taps <= kMaxTaps && filter.shape(1) == x.shape(1),
            "the filter has the wrong shape");
    const size_t stride = use_states(states, taps - 1, panels_in(width) * kLanes, cache_group);
    const Convolve op{rows(x),      keep(filter), floats(bias, width), taps, silu,
                      keep(states), stride,       rows(out, width)};
    const int runs = (width + kConvolvedChannels - 1) / kConvolvedChannels;
    program_.add_recurrence(&Kernels::convolve, op, runs, cache_group);
  }

  void scan(Buffer xbc, Buffer steps, Vector rates, Vector biases, Vector skips, size_t groups,
            StateArray states, int cache_group, Buffer out) {
    const int heads = dimension(steps.shape(1)), head_dim = dimension(out.shape(1) / heads);
    const size_t width = static_cast<size_t>(heads) * head_dim;
    const int state_dim = dimension((xbc.shape(1) - width) / 2 / dimension(groups));
    require(heads % groups == 0, "the heads do not share evenly");
    const size_t stride =
        use_states(states, heads, panels_in(head_dim) * kLanes * state_dim, cache_group);
    program_.add_recurrence(
        &Kernels::scan,
        {rows(xbc, width + 2 * groups * state_dim), rows(steps), floats(rates, heads),
         floats(biases, heads), floats(skips, heads), heads, dimension(groups), head_dim, state_dim,
         keep(states), stride, rows(out, width)},
        heads, cache_group);
  }

  void delta_net(Buffer qkv, Buffer forgetting, Buffer writing, Dense<const float, 2> filter,
                 Vector rates, Vector biases, size_t key_heads, bool tiled, StateArray states,
                 int cache_group, Buffer out) {
    const int heads = dimension(states.shape(1)), value_dim = dimension(out.shape(1) / heads);
    const int key_dim = dimension((qkv.shape(1) - out.shape(1)) / 2 / dimension(key_heads));
    const int taps = dimension(filter.shape(0));
    const size_t head_floats = state_floats(key_dim, value_dim, taps);
    const size_t values = static_cast<size_t>(heads) * value_dim;
    require(heads % key_heads == 0, "the heads do not share evenly");
    require(filter.shape(1) == qkv.shape(1), "the filter has the wrong width");
    const size_t stride = use_states(states, heads, head_floats, cache_group);
    program_.add_recurrence(
        &Kernels::delta_net,
        {rows(qkv, 2 * key_heads * key_dim + values), rows(forgetting, heads), rows(writing, heads),
         keep(filter), floats(rates, heads), floats(biases, heads), dimension(key_heads), heads,
         key_dim, value_dim, taps, tiled, keep(states), head_floats, stride, rows(out, values)},
        heads, cache_group);
  }

  void select(Buffer x, Buffer out) {
    require_body();
    const Rows from = rows(x);
    program_.start_head();
    program_.add_row_op(&Kernels::select, {from, rows(out, from.width)});
  }

  void pooling(Buffer x, const std::string& mode_name, Buffer out) {
    require_body();
    const Rows from = rows(x);
    const auto mode = static_cast<PoolingMode>(index_of(mode_name, kPoolingModeNames));
    program_.start_head();
    program_.add_row_op(&Kernels::pooling, {from, rows(out, from.width), mode});
  }

  void sample(Buffer logits) {
    require(program_.in_head() && program_.fanout() == 1 && !logit_width_,
            "sampling comes once, in the head");
    const Rows from = rows(logits);
    logit_width_ = from.width;
    program_.add_sampling(from);
  }

  void start_stage(int fanout) {
    require(!sealed_, "the program has already run");
    require(fanout > 0 && fanout <= kMaxExperts, "the fanout is out of range");
    program_.start_stage(fanout);
  }

  void start_piece() {
    require(!sealed_, "the program has already run");
    require(program_.start_piece(), "only a plain chain of row operations has pieces");
  }

  void pause() {
    start_stage(1);
    program_.add_pause();
  }

  void mark_narrowing() {
    start_stage(1);
    require_body();
    program_.mark_narrowing();
  }

  void run(Ints tokens, Ints positions, Ints row_offsets, std::vector<std::vector<Ints>> tables,
           Ints logit_rows, std::vector<PythonDraw> draws, Ints token_types, Ints adapters,
           Ints rows_ahead, Part part, bool waits) {
    auto checked = checked_draws(draws, logit_rows.size());
    if (token_types.empty()) token_types.resize(tokens.size());
    if (adapters.empty()) adapters.resize(tokens.size());
    if (rows_ahead.empty()) rows_ahead.resize(tokens.size());
    StepArrays step{std::move(tokens),     std::move(positions),  std::move(token_types),
                    std::move(adapters),   std::move(rows_ahead), std::move(row_offsets),
                    std::move(logit_rows), std::move(tables)};
    check(step);
    sealed_ = true;
    const nb::gil_scoped_release unlocked;
    const auto lock = finish_and_lock();
    draws_.swap(draws);
    program_.start(std::move(step), std::move(checked), part);
    if (waits) program_.wait();
  }

  void wait() {
    const nb::gil_scoped_release unlocked;
    finish_and_lock();
  }

  bool advance(double seconds) {
    const nb::gil_scoped_release unlocked;
    const auto lock = finish_and_lock();
    require(program_.rows_of_last_step() > 0, "no step has begun");
    return program_.advance(seconds);
  }

  void run_head(Ints logit_rows, std::vector<PythonDraw> draws) {
    auto checked = checked_draws(draws, logit_rows.size());
    const nb::gil_scoped_release unlocked;
    const auto lock = finish_and_lock();
    check_logit_rows(logit_rows, program_.rows_of_last_step());
    draws_.swap(draws);
    program_.start_head_again(std::move(logit_rows), std::move(checked));
    program_.wait();
  }

  // It keeps the GIL, which another thread would take its time to give back.
  std::vector<PythonSample> take_samples() {
    const auto lock = finish_and_lock();
    require(!program_.is_paused(), "the program is paused");
    std::vector<PythonSample> samples;
    for (Sample& each : program_.take_samples()) samples.push_back(to_python(std::move(each)));
    return samples;
  }

  void resume() {
    const nb::gil_scoped_release unlocked;
    const auto lock = finish_and_lock();
    require(program_.is_paused(), "the program is not paused");
    program_.resume();
    program_.wait();
  }

  std::vector<int> stage_tiles() {
    const nb::gil_scoped_release unlocked;
    const auto lock = finish_and_lock();
    return program_.stage_tiles();
  }

  std::vector<double> stage_seconds() {
    const nb::gil_scoped_release unlocked;
    const auto lock = finish_and_lock();
    return program_.stage_seconds();
  }

 private:
  friend class PythonArguments;

  struct CacheGroup {
    size_t blocks;
    bool is_state;
  };

  // Takes the program for this thread, and sees any step that is under way to its end.
  std::unique_lock<std::mutex> finish_and_lock() {
    std::unique_lock lock(running_);
    program_.wait();
    return lock;
  }

  static bool is_float(const PackedMatrix& packed) { return packed.matrix.layout <= Layout::bf16; }

  // Makes every step keep that kind of index below `end`.
  void limit(EmbedIndex index, size_t end) {
    size_t& least = index == EmbedIndex::token      ? token_limit_
                    : index == EmbedIndex::position ? position_limit_
                                                    : token_type_limit_;
    least = std::min(least, end);
  }

  void require_body() const {
    require(!program_.in_head() && program_.fanout() == 1, "this takes a row for each token");
  }

  Matmul product(const Buffer& x, const PackedMatrix& by, const float* bias, const Buffer& out) {
    require(is_float(by), "a quantized matrix needs quantized activations");
    return {matrix(by), rows(x, by.matrix.columns), {}, bias, rows(out, by.matrix.rows)};
  }

  Matmul product(const GroupBuffer& x, const PackedMatrix& by, const float* bias,
                 const Buffer& out) {
    require(!is_float(by), "a float matrix needs float activations");
    return {matrix(by), {}, groups(x, by.matrix.columns), bias, rows(out, by.matrix.rows)};
  }

  Routing routing(const Buffer& routes, size_t experts) {
    require_body();
    require(experts <= kMaxExperts && routes.shape(1) % 2 == 0 && routes.shape(1) / 2 <= experts,
            "the routes do not fit the experts");
    return {rows(routes), dimension(experts), static_cast<int>(max_rows_)};
  }

  template <class Array>
  void require_fanned_out(const Array& array, const Buffer& routes) const {
    require(array.shape(0) >= max_rows_ * (routes.shape(1) / 2), "a buffer lacks rows");
  }

  template <class Array>
  typename Array::Scalar* keep(const Array& array) {
    require(!sealed_, "the program has already run");
    require_aligned(array.data());
    arrays_.emplace_back(array);
    return array.data();
  }

  void require_height(size_t height) const {
    const size_t tokens = program_.in_head() ? max_logit_rows_ : max_rows_;
    require(height >= tokens * program_.fanout(), "a buffer lacks rows");
  }

  Rows rows(const Buffer& buffer) { return rows(buffer, buffer.shape(1)); }
  Rows rows(const Buffer& buffer, size_t width) {
    require_height(buffer.shape(0));
    require(buffer.shape(1) == width, "a buffer has the wrong width");
    require((buffer.stride(1) == 1 || width == 1) && buffer.stride(0) >= dimension(width),
            "a buffer's rows are not contiguous");
    return {keep(buffer), dimension(width), static_cast<size_t>(buffer.stride(0))};
  }

  GroupRows groups(const GroupBuffer& buffer, size_t width) {
    const int count = (dimension(width) + kGroup - 1) / kGroup;
    require_height(buffer.shape(0));
    require(buffer.shape(1) == count * sizeof(Group), "a buffer has the wrong number of groups");
    const int64_t stride = buffer.stride(0) / int64_t{sizeof(Group)};
    require(buffer.stride(1) == 1 && stride >= count && buffer.stride(0) % sizeof(Group) == 0,
            "a buffer's rows are not contiguous");
    return {reinterpret_cast<Group*>(keep(buffer)), count, static_cast<size_t>(stride)};
  }

  const float* floats(const std::optional<Vector>& vector, size_t width) {
    if (!vector) return nullptr;
    require(vector->shape(0) == width, "a vector has the wrong length");
    return keep(*vector);
  }

  const Matrix& matrix(const PackedMatrix& packed) {
    keep(packed.owner);
    return packed.matrix;
  }

  const Pages& pages(const LayerCache& cache) {
    require_body();
    keep(cache.owner);
    use_cache_group(cache.pages.cache_group, cache.owner.shape(0), false);
    return cache.pages;
  }

  // Checks an array of [state][part][float], and returns the floats from one state to the next.
  size_t use_states(const StateArray& states, size_t parts, size_t part_floats, int cache_group) {
    require_body();
    require(states.shape(1) == parts && states.shape(2) == part_floats && states.stride(2) == 1 &&
                (parts == 1 || states.stride(1) == static_cast<int64_t>(part_floats)) &&
                states.stride(0) >= static_cast<int64_t>(parts * part_floats),
            "the states have the wrong shape");
    use_cache_group(cache_group, states.shape(0), true);
    return states.stride(0);
  }

  void use_cache_group(int index, size_t blocks, bool is_state) {
    require(index >= 0 && index < kMaxCacheGroups, "the cache group is out of range");
    CacheGroup& group =
        cache_groups_.try_emplace(index, CacheGroup{blocks, is_state}).first->second;
    require(group.is_state == is_state, "a cache group holds both KV and recurrent state");
    group.blocks = std::min(group.blocks, blocks);
  }

  std::vector<Draw> checked_draws(const std::vector<PythonDraw>& draws, size_t logit_rows) const {
    require(draws.empty() || (logit_width_ && draws.size() == logit_rows),
            "each logit row needs a draw, and the program a sampling stage");
    std::vector<Draw> checked;
    for (const PythonDraw& draw : draws) checked.push_back(checked_draw(draw, logit_width_));
    return checked;
  }

  void check_logit_rows(const Ints& logit_rows, size_t rows) const {
    require(logit_rows.size() <= max_logit_rows_, "too many rows need logits");
    require(all_below(logit_rows, rows), "a logit row is out of range");
  }

  void check(const StepArrays& step) const {
    const size_t rows = step.tokens.size();
    require(rows > 0 && rows <= max_rows_, "the step has no rows or too many");
    require(step.positions.size() == rows, "each token needs a position");
    require(all_below(step.tokens, token_limit_), "a token is out of range");
    require(all_below(step.positions, position_limit_), "a position is out of range");
    require(step.token_types.size() == rows && all_below(step.token_types, token_type_limit_),
            "a token type is missing or out of range");
    require(step.adapters.size() == rows && all_below(step.adapters, kMaxDimension),
            "an adapter is missing or out of range");
    require(step.rows_ahead.size() == rows && all_below(step.rows_ahead, kMaxRows),
            "a count of rows ahead is missing or out of range");
    check_logit_rows(step.logit_rows, rows);

    const Ints& starts = step.row_offsets;
    require(starts.size() > 1 && all_below(starts, rows + 1) && starts.front() == 0 &&
                static_cast<size_t>(starts.back()) == rows,
            "the offsets do not cover the step");
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      require(starts[i] < starts[i + 1], "a sequence has no rows");
      for (int row = starts[i] + 1; row < starts[i + 1]; ++row) {
        require(step.positions[row] == step.positions[row - 1] + 1,
                "positions are not consecutive");
        require(step.rows_ahead[row] + 1 >= step.rows_ahead[row - 1],
                "a row sees less far than the one before it");
      }
    }
    check_tables(step);
  }

  void check_tables(const StepArrays& step) const {
    const size_t sequences = step.row_offsets.size() - 1;
    for (const auto& tables : step.tables) {
      require(tables.size() == sequences, "each sequence needs a table in each cache group");
    }
    for (const auto& [index, group] : cache_groups_) {
      require(index < step.tables.size(), "a cache group has no block tables");
      for (size_t sequence = 0; sequence < sequences; ++sequence) {
        const Ints& table = step.tables[index][sequence];
        const int last_row = step.row_offsets[sequence + 1] - 1;
        const size_t last_position = step.positions[last_row] + step.rows_ahead[last_row];
        require(group.is_state ? table.size() == 2 : last_position / kLanes < table.size(),
                "a block table has the wrong length");
        require(all_below(table, group.blocks), "a block is out of range");
      }
    }
  }

  const size_t max_rows_, max_logit_rows_;
  size_t token_limit_ = kMaxDimension, position_limit_ = kMaxDimension;
  size_t token_type_limit_ = kMaxDimension;
  std::map<size_t, CacheGroup> cache_groups_;  // only those that this program's layers use
  int logit_width_ = 0;                        // 0 without a sampling stage
  std::vector<PythonDraw> draws_;              // their arrays must outlive any pause
  bool sealed_ = false;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  std::deque<std::vector<float>> padded_copies_;
  std::deque<Ints> rank_starts_;
  std::mutex running_;
  Program program_;
};

}  // namespace firstword

#include "runtime/self_check.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/read_tuner.h"
#include "runtime/sampler.h"

namespace firstword {
namespace {

// Random inputs that are the same on every machine. They live as long as this object.
class RandomData {
 public:
  Rows rows(int width, int count) {
    auto& floats = floats_.emplace_back(width * count);
    for (float& x : floats) x = static_cast<float>(static_cast<int32_t>(next())) * 0x1p-28f;
    return {floats.data(), width, static_cast<size_t>(width)};
  }

  // The bytes are finite and below 2, whether they are read as f16, bf16 or f32.
  uint8_t* bytes(size_t count) {
    auto& halves = halves_.emplace_back(count / 2);
    for (uint16_t& half : halves) half = static_cast<uint16_t>(next() & 0xbfff);
    return reinterpret_cast<uint8_t*>(halves.data());
  }

  Matrix matrix(const Kernels& kernels, Layout layout, int rows, int columns) {
    const size_t panel_bytes = kernels.panel_bytes(layout, columns);
    const size_t size = (rows + kLanes - 1) / kLanes * panel_bytes;
    uint8_t* data = bytes(size);
    // MXFP4 reads single bytes as exponents, and those from 128 on could overflow.
    for (size_t i = 0; layout == Layout::mxfp4 && i < size; ++i) data[i] &= 0x7f;
    return {layout, rows, columns, data, panel_bytes};
  }

 private:
  uint32_t next() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return static_cast<uint32_t>(state_ >> 32);
  }

  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<uint16_t>> halves_;
  uint64_t state_ = 1;
};

// The source of a row operation's arguments (see kernels/row_ops.h) that makes them up. Wherever
// an argument has several variants, it takes one. Calling `next_variant` between the operation's
// `read`s goes through every combination, as an odometer does.
class SampleArguments {
 public:
  SampleArguments(const Kernels& kernels, RandomData& data, int rows, int width)
      : kernels_(kernels), data_(data), rows_(rows), width_(width) {}

  Rows input() { return input(width_); }
  Rows input(int width) { return data_.rows(width, rows_); }
  bool has_input() { return pick(2); }
  Rows output(int64_t width) { return written = data_.rows(static_cast<int>(width), rows_); }
  GroupRows quantized_output(int width) {
    const int groups = (width + kGroup - 1) / kGroup;
    const Rows rows = output(groups * sizeof(Group) / sizeof(float));
    return {reinterpret_cast<Group*>(rows.data), groups, static_cast<size_t>(groups)};
  }

  float number(const char*) { return 1.3f; }
  bool flag(const char*) { return pick(2); }
  int choice(const char*, std::span<const char* const> names) { return pick(names.size()); }
  int size(const char*, std::initializer_list<int> samples) {
    return samples.begin()[pick(samples.size())];
  }

  const float* floats(const char*, int count) { return data_.rows(count, 1).data; }
  const float* optional_floats(const char* name, int count) {
    return pick(2) ? floats(name, count) : nullptr;
  }
  const float* padded_floats(const char* name, int rows, int, int stride) {
    return floats(name, rows * stride);
  }
  const uint16_t* halves(const char*, int rows, int columns) {
    return reinterpret_cast<uint16_t*>(data_.bytes(2 * rows * (columns + kLanes)));
  }
  const int32_t* rank_starts(const char*, int) {
    static constexpr int32_t kStarts[] = {0, kRankGroup, kRankGroup, 3 * kRankGroup};
    return kStarts;
  }
  bool in_head() { return pick(2); }
  Matrix embedding_table(const char* name, EmbedIndex) {
    return data_.matrix(kernels_, static_cast<Layout>(choice(name, kLayoutNames)), rows_, width_);
  }

  void uses_positions() {}
  void require(bool condition, const char* message) {
    if (!condition) throw std::logic_error(message);
  }

  bool next_variant() {
    while (!digits_.empty() && ++digits_.back().value == digits_.back().count) digits_.pop_back();
    next_digit_ = 0;
    return !digits_.empty();
  }

  Rows written{};  // the output of the latest variant

 private:
  struct Digit {
    int value, count;
  };

  int pick(size_t count) {
    if (next_digit_ == digits_.size()) digits_.push_back({0, static_cast<int>(count)});
    return digits_[next_digit_++].value;
  }

  const Kernels& kernels_;
  RandomData& data_;
  const int rows_, width_;
  std::vector<Digit> digits_;
  size_t next_digit_ = 0;
};

// Runs kernels on one sequence of `rows` tokens, and hashes everything that they write.
class Exercise {
 public:
  Exercise(const Kernels& kernels, int rows)
      : kernels_(kernels), rows_(rows), numbers_(rows), end_rows_(rows, rows) {
    std::iota(numbers_.begin(), numbers_.end(), 0);
    rows_ahead_.assign(numbers_.rbegin(), numbers_.rend());
    tables_.assign(rows, numbers_.data());
    only_group_ = tables_.data();
    const int32_t* numbers = numbers_.data();
    step_ = {numbers,          numbers,      numbers, numbers, rows_ahead_.data(),
             end_rows_.data(), &only_group_, numbers};
  }

  void row_operations(int width) {
#define FW_EXERCISE(Op, kernel) every_variant(kernels_.kernel, width);
    FW_ROW_OPS(FW_EXERCISE)
#undef FW_EXERCISE
  }

  void moves_between_rows(int width) {
    const Rows x = random(width), out = random(width);
    each_row(kernels_.select, {x, out}, out);
    for (int mode = 0; mode < std::ssize(kPoolingModeNames); ++mode) {
      each_row(kernels_.pooling, {x, out, static_cast<PoolingMode>(mode)}, out);
    }
    const std::vector<int32_t> places(3 * rows_, rows_ - 1);
    each_row(kernels_.combine, {x, random(6), places.data(), out}, out);
    const auto bytes = [](Rows rows) { return reinterpret_cast<uint8_t*>(rows.data); };
    each_row(kernels_.scatter, {bytes(x), width * sizeof(float), places.data(), 3, bytes(out)},
             out);
    const Rows wide = random(3 * width);
    each_row(kernels_.move_heads, {wide, out, places.data(), false}, out);
    each_row(kernels_.move_heads, {wide, x, places.data(), true}, wide);
  }

  void products(int outputs, int columns) {
    const Rows x = random(columns), out = random(outputs), embedded = random(columns);
    const int width = (columns + kGroup - 1) / kGroup;
    std::vector<Group> groups(rows_ * width);
    const GroupRows quantized{groups.data(), width, static_cast<size_t>(width)};
    for (int row = 0; row < rows_; ++row) kernels_.quantize({x, quantized}, step_, row);
    const int panels = (outputs + kLanes - 1) / kLanes;
    for (size_t layout = 0; layout < std::size(kLayoutNames); ++layout) {
      const Matrix matrix = data_.matrix(kernels_, static_cast<Layout>(layout), outputs, columns);
      kernels_.matmul({matrix, x, quantized, random(outputs).data, out}, {0, panels}, {0, rows_},
                      kReadPatterns[0]);
      absorb(out);
      kernels_.embed({matrix, EmbedIndex::token, embedded}, step_, 0);
      absorb(embedded);
    }
  }

  void packing(int columns) {
    const Rows weights = random(columns, 3), importance = random(columns, 1);
    for (int i = 0; i < columns; ++i) importance.data[i] *= importance.data[i];
    const auto* data = reinterpret_cast<const uint8_t*>(weights.data);
    for (const Layout layout : {Layout::q8, Layout::q4_offset}) {
      std::vector<uint16_t> panel(kernels_.panel_bytes(layout, columns) / 2);
      kernels_.pack_panel({data, Layout::f32, 3, columns, importance.data}, layout,
                          reinterpret_cast<uint8_t*>(panel.data()));
      for (const uint16_t half : panel) absorb(half);
    }
  }

  void recurrence(int key_dim, int value_dim) {
    const int width = 2 * key_dim + value_dim, taps = 4;
    const size_t floats = (value_dim + kGroup) * key_dim + taps * width;
    const Rows gates = random(1), out = random(value_dim);
    const float rate = -0.05f, bias = 0.5f;
    const DeltaNet op{random(width),
                      gates,
                      random(1),
                      random(width, taps).data,
                      &rate,
                      &bias,
                      1,
                      1,
                      key_dim,
                      value_dim,
                      taps,
                      false,
                      random(static_cast<int>(floats), 2).data,
                      floats,
                      floats,
                      out};
    in_two_steps(kernels_.delta_net, op);

    const Rows x = op.qkv;
    in_two_steps(kernels_.convolve,
                 {x, op.filter, x.data, taps, true, op.states, floats, random(width)});
    in_two_steps(kernels_.scan,
                 {x, gates, &rate, &bias, &bias, 1, 1, value_dim, key_dim, op.states, floats, out});
  }

  void attention(int dim, int queries_a_task, int window) {
    const Rows queries = random(dim), keys = random(dim), values = random(dim), out = random(dim);
    for (int index = 0; index < std::ssize(kKVFormatNames); ++index) {
      const auto format = static_cast<KVFormat>(index);
      if (format != KVFormat::f16 && dim % kGroup) continue;
      const size_t bytes = kernels_.page_bytes(format, dim);
      uint8_t* memory = data_.bytes((rows_ / kLanes + 1) * 2 * bytes);
      const Pages pages{memory, format, format, 1, dim, bytes, 2 * bytes, 2 * bytes, window, 0};
      for (int head = 0; head < pages.kv_heads; ++head) {
        kernels_.store_kv({keys, values, pages}, step_, head, {0, rows_});
      }
      for (int first = 0; first < rows_; first += queries_a_task) {
        const int end = std::min(rows_, first + queries_a_task),
                  spans = (end - 1) / kSpanTokens + 1;
        kernels_.attend({queries, pages, 0.02f, out}, step_,
                        {0, {first, end}, {0, spans}, nullptr, 0});
      }
      absorb(out);
      // The last query again, as when threads share its spans and then merge them.
      const int spans = (rows_ - 1) / kSpanTokens + 1;
      const AttentionTask shared{
          0, {rows_ - 1, rows_}, {0, spans}, random(spans * (2 + dim), 1).data, 0};
      kernels_.attend({queries, pages, 0.03f, out}, step_, shared);
      kernels_.merge_spans({queries, pages, 0.03f, out}, step_, shared);
      absorb(out);
      // Latent attention, with capped scores and a sink.
      const Pages latent{memory, format, format, 1, dim, bytes, bytes, 2 * bytes, 0, 0};
      kernels_.attend({queries, latent, 0.02f, out, 1.5f, values.data}, step_,
                      {0, {std::max(0, rows_ - queries_a_task), rows_}, {0, spans}, nullptr, 0});
      absorb(out);
      // An encoder's attention, with biases.
      Attention both_ways{queries, pages, 0.02f, out, 0, nullptr, random(2).data, rows_ - 1};
      both_ways.pages.bidirectional = true;
      kernels_.attend(
          both_ways, step_,
          {0, {0, std::min(rows_, queries_a_task)}, {0, window ? 1 : spans}, nullptr, 0});
      absorb(out);
    }
  }

  void sampling(int size, int draws) {
    const float* logits = random(size, 1).data;
    for (int key = 0; key < draws; ++key) {
      const Sample drawn =
          sample(kernels_, logits, {{2, 50, 0.8, 0}, uint64_t(key), 0, {}, size, {}});
      absorb(drawn.token);
      absorb(__builtin_bit_cast(uint32_t, drawn.logprob));
    }
  }

  uint64_t digest = 0;

 private:
  Rows random(int width) { return data_.rows(width, rows_); }
  Rows random(int width, int rows) { return data_.rows(width, rows); }

  template <class Op>
  void every_variant(void (*kernel)(const Op&, const Step&, int), int width) {
    SampleArguments samples(kernels_, data_, rows_, width);
    do {
      Op op{};
      op.read(samples);
      each_row(kernel, op, samples.written);
    } while (samples.next_variant());
  }

  template <class Op>
  void each_row(void (*kernel)(const Op&, const Step&, int), const Op& op, Rows out) {
    for (int row = 0; row < rows_; ++row) kernel(op, step_, row);
    absorb(out);
  }

  template <class Op>
  void in_two_steps(void (*kernel)(const Op&, const Step&, const StateTask&), const Op& op) {
    kernel(op, step_, {{0, 1}, 0, 0, 0});
    if (rows_ > 1) kernel(op, step_, {{1, rows_}, 0, 0, 1});
    absorb(op.out);
  }

  void absorb(uint64_t value) {
    digest = (digest ^ value) * 0x9e3779b97f4a7c15u;
    digest ^= digest >> 29;
  }
  void absorb(Rows rows) {
    for (int i = 0; i < rows_ * rows.width; ++i) absorb(__builtin_bit_cast(uint32_t, rows.data[i]));
  }

  const Kernels& kernels_;
  const int rows_;
  std::vector<int32_t> numbers_;  // tokens, positions and blocks alike
  std::vector<int32_t> rows_ahead_, end_rows_;
  std::vector<const int32_t*> tables_;
  const int32_t* const* only_group_;
  Step step_;
  RandomData data_;
};

}  // namespace

uint64_t exercise(const Kernels& kernels, bool thorough) {
  const IeeeMode mode;
  uint64_t digest = 0;
  for (const int rows : thorough ? std::vector{1, 2, 3, 4, 5, 6, 13, 275} : std::vector{7}) {
    Exercise test(kernels, rows);
    test.row_operations(thorough ? 150 : 22);
    test.moves_between_rows(thorough ? 150 : 22);
    test.products(thorough ? 75 : 33, thorough ? 333 : 40);
    test.packing(thorough ? 333 : 32);
    test.attention(32, 7, 5);
    test.recurrence(thorough ? 40 : 20, thorough ? 75 : 20);
    test.sampling(thorough ? 5003 : 100, thorough ? 20 : 2);
    for (int queries = 1; thorough && queries <= 6; ++queries) {
      test.attention(queries == 5 ? 20 : 96, queries, queries % 2 ? 0 : 41);
    }
    digest = digest * 31 + test.digest;
  }
  Exercise many_rows(kernels, 37);  // enough for every instruction set to unpack its weights
  many_rows.products(32, thorough ? 1100 : 32);
  digest = digest * 31 + many_rows.digest;
  for (const int rows : {1, 2}) {
    Exercise in_streams(kernels, rows);
    // The last panel is short, and falls to a tile of one stream, of two and of four.
    for (const int outputs : {107, 83, 113}) in_streams.products(outputs, thorough ? 333 : 32);
    digest = digest * 31 + in_streams.digest;
  }
  return digest;
}

}  // namespace firstword

#include "runtime/self_check.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <vector>

#include "runtime/cpu.h"
#include "runtime/sampler.h"

namespace firstword {
namespace {

class Exercise {
 public:
  Exercise(const Kernels& kernels, int rows) : kernels_(kernels), rows_(rows), numbers_(rows) {
    std::iota(numbers_.begin(), numbers_.end(), 0);
    tables_.assign(rows, numbers_.data());
    step_ = {numbers_.data(), numbers_.data(), tables_.data(), tables_.data(), numbers_.data()};
  }

  void row_operations(int width) {
    const Rows x = random(width), y = random(width), out = random(width), angles = random(width);
    each_row(kernels_.add, {x, y, out}, out);
    each_row(kernels_.scale, {x, 0.3f, out}, out);
    each_row(kernels_.soft_cap, {x, 3, out}, out);
    each_row(kernels_.norm, {x, width, y.data, x.data, 1e-5f, true, out}, out);
    each_row(kernels_.norm, {x, width / 2, nullptr, nullptr, 1e-5f, false, out}, out);
    const Rows routes = random(6);
    each_row(kernels_.route, {x, false, y.data, routes}, routes);
    const std::vector<int32_t> places(3 * rows_, rows_ - 1);
    each_row(kernels_.combine, {x, routes, places.data(), out}, out);
    for (int function = 0; function <= static_cast<int>(Activation::relu); ++function) {
      each_row(kernels_.activate, {static_cast<Activation>(function), x, y, out}, out);
    }
    each_row(kernels_.angles, {y.data, 1.5f, angles}, angles);
    each_row(kernels_.rotate, {x, angles, width, out}, out);
    const float* matrix = random(width * (width + kGroup), 1).data;
    each_row(kernels_.mix_heads, {x, width, width, y.data, angles.data, matrix, out}, out);
  }

  void products(int outputs, int columns) {
    const Rows x = random(columns), out = random(outputs), embedded = random(columns);
    std::vector<Group> groups(rows_ * ((columns + kGroup - 1) / kGroup));
    const GroupRows quantized{groups.data(), static_cast<int>(groups.size()) / rows_};
    for (int row = 0; row < rows_; ++row) kernels_.quantize({x, quantized}, step_, row);
    const int panels = (outputs + kLanes - 1) / kLanes;
    for (int layout = 0; layout <= static_cast<int>(Layout::q4k); ++layout) {
      const size_t bytes = kernels_.panel_bytes(static_cast<Layout>(layout), columns);
      auto halves = random_halves(panels * bytes / 2);
      const Matrix matrix{static_cast<Layout>(layout), outputs, columns, as_bytes(halves), bytes};
      kernels_.matmul({matrix, x, quantized, random(outputs).data, out}, {0, panels}, {0, rows_});
      absorb(out);
      kernels_.embed({matrix, false, embedded}, step_, 0);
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
                          as_bytes(panel));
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
    kernels_.delta_net(op, step_, {{0, 1}, 0, 0, 0});
    if (rows_ > 1) kernels_.delta_net(op, step_, {{1, rows_}, 0, 0, 1});
    absorb(out);
  }

  void attention(int dim, int queries_a_task, int window) {
    const Rows queries = random(dim), keys = random(dim), values = random(dim), out = random(dim);
    for (int index = 0; index <= static_cast<int>(KVFormat::turbo3); ++index) {
      const auto format = static_cast<KVFormat>(index);
      if (format != KVFormat::f16 && dim % kGroup) continue;
      const size_t bytes = kernels_.page_bytes(format, dim);
      auto memory = random_halves((rows_ / kLanes + 1) * bytes);
      const Pages pages{as_bytes(memory), format,    format, 1, dim, bytes,
                        2 * bytes,        2 * bytes, window};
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
    }
  }

  void sampling(size_t size, int draws) {
    const std::span<const float> logits(random(static_cast<int>(size), 1).data, size);
    for (int key = 0; key < draws; ++key) absorb(sample(kernels_, logits, {2, 50, 0.8, 0}, key));
    absorb(__builtin_bit_cast(uint64_t, log_total(kernels_, logits)));
  }

  uint64_t digest = 0;

 private:
  uint32_t next() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return static_cast<uint32_t>(state_ >> 32);
  }

  Rows random(int width) { return random(width, rows_); }
  Rows random(int width, int rows) {
    auto& floats = arrays_.emplace_back(width * rows);
    for (float& x : floats) x = static_cast<float>(static_cast<int32_t>(next())) * 0x1p-28f;
    return {floats.data(), width, static_cast<size_t>(width)};
  }

  // Finite and below 2 as f16, as bf16 and in pairs as f32.
  std::vector<uint16_t> random_halves(size_t count) {
    std::vector<uint16_t> halves(count);
    for (uint16_t& half : halves) half = static_cast<uint16_t>(next() & 0xbfff);
    return halves;
  }
  static uint8_t* as_bytes(std::vector<uint16_t>& halves) {
    return reinterpret_cast<uint8_t*>(halves.data());
  }

  template <class Op>
  void each_row(void (*kernel)(const Op&, const Step&, int), const Op& op, Rows out) {
    for (int row = 0; row < rows_; ++row) kernel(op, step_, row);
    absorb(out);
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
  std::vector<const int32_t*> tables_;
  Step step_;
  std::deque<std::vector<float>> arrays_;
  uint64_t state_ = 1;
};

}  // namespace

uint64_t exercise(const Kernels& kernels, bool thorough) {
  const IeeeMode mode;
  uint64_t digest = 0;
  for (const int rows : thorough ? std::vector{1, 2, 3, 4, 5, 6, 13, 275} : std::vector{7}) {
    Exercise test(kernels, rows);
    test.row_operations(thorough ? 150 : 22);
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
  return digest;
}

}  // namespace firstword

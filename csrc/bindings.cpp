// The only file that knows Python. Kernels trust their arguments, so every shape, type and index
// is checked here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <stdexcept>

#include "runtime/cpu.h"
#include "runtime/probe.h"
#include "runtime/program.h"
#include "runtime/sampler.h"
#include "runtime/self_check.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstword {
namespace {

template <class T, int kDims>
using Dense = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using Vector = Dense<const float, 1>;
using GroupBuffer = Dense<uint8_t, 2>;
using PageArray = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;
using Ints = std::vector<int32_t>;

// Keeps every index computation within int.
constexpr size_t kMaxDimension = 1 << 24;
constexpr int kMaxRows = 4096;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int dimension(size_t size) {
  require(size > 0 && size <= kMaxDimension, "a dimension is empty or too large");
  return static_cast<int>(size);
}

void require_aligned(const void* data) {
  require(reinterpret_cast<uintptr_t>(data) % 4 == 0, "an array is not aligned to four bytes");
}

bool all_below(const Ints& values, size_t limit) {
  return std::all_of(values.begin(), values.end(), [&](int32_t value) {
    return value >= 0 && static_cast<size_t>(value) < limit;
  });
}

size_t panels_in(size_t rows) { return (rows + kLanes - 1) / kLanes; }

struct Isa {
  const Kernels* kernels;
};

const Kernels& any_kernels() {
  static const Kernels* const scalar = runnable_kernels().back();
  return *scalar;
}

size_t panel_bytes(Layout layout, size_t columns) {
  return any_kernels().panel_bytes(layout, dimension(columns));
}

size_t page_bytes(KVFormat format, int head_dim) {
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "the head size is out of range");
  require(format == KVFormat::f16 || head_dim % kGroup == 0,
          "the head size does not fit the format");
  return any_kernels().page_bytes(format, head_dim);
}

struct LayerCache {
  LayerCache(PageArray array, int head_dim, KVFormat keys, KVFormat values) : owner(array) {
    const size_t key_bytes = page_bytes(keys, head_dim), head_bytes = array.shape(2);
    const size_t stride = array.stride(0);
    require(head_bytes == key_bytes + page_bytes(values, head_dim),
            "the pages have the wrong size");
    require(array.stride(2) == 1 && array.stride(0) > 0 && stride % 4 == 0 &&
                (array.shape(1) == 1 || array.stride(1) == static_cast<int64_t>(head_bytes)),
            "a block's pages are not contiguous");
    pages = {array.data(), keys,      values,     dimension(array.shape(1)),
             head_dim,     key_bytes, head_bytes, stride};
  }

  Pages pages;
  PageArray owner;
};

struct PackedMatrix {
  PackedMatrix(Layout layout, size_t rows, size_t columns, Dense<const uint8_t, 2> panels)
      : matrix{layout, dimension(rows), dimension(columns), panels.data(), panels.shape(1)},
        owner(panels) {
    require(panels.shape(0) == panels_in(rows) && panels.shape(1) == panel_bytes(layout, columns),
            "the panels do not have the matrix's shape");
    require_aligned(panels.data());
  }

  Matrix matrix;
  Dense<const uint8_t, 2> owner;
};

bool pack(const Isa& isa, Dense<const uint8_t, 2> rows, Layout type, Layout layout,
          std::optional<Vector> importance, Dense<uint8_t, 2> panels) {
  require(type == Layout::f32 || type == Layout::f16 || type == Layout::bf16,
          "rows must be floats");
  require(layout == type || layout == Layout::q8 || (layout == Layout::q4_offset && importance),
          "floats pack as their own type, as q8, or with importances as q4_offset");
  const size_t item_bytes = type == Layout::f32 ? 4 : 2;
  require(rows.shape(1) % item_bytes == 0, "a row ends inside a number");
  require(reinterpret_cast<uintptr_t>(rows.data()) % item_bytes == 0, "the rows are not aligned");
  const int count = dimension(rows.shape(0)), columns = dimension(rows.shape(1) / item_bytes);
  require(panels.shape(0) == panels_in(count) && panels.shape(1) == panel_bytes(layout, columns),
          "the panels do not have the rows' shape");
  require(!importance || dimension(importance->shape(0)) == columns,
          "each column needs an importance");
  require_aligned(panels.data());
  const nb::gil_scoped_release unlocked;
  const IeeeMode mode;
  for (int row = 0; row < count; row += kLanes) {
    const FloatRows some{rows.data() + row * rows.shape(1), type, std::min(kLanes, count - row),
                         columns, importance ? importance->data() : nullptr};
    if (!isa.kernels->pack_panel(some, layout, panels.data() + row / kLanes * panels.shape(1))) {
      return false;
    }
  }
  return true;
}

std::span<const float> logits_of(const Vector& logits) {
  return {logits.data(), static_cast<size_t>(dimension(logits.shape(0)))};
}

int32_t sample_token(const Isa& isa, Vector logits, float temperature, int top_k, double top_p,
                     float min_p, uint64_t key) {
  require(temperature >= 0 && temperature <= 1e30f && top_k >= 0 && top_p >= 0 && top_p <= 1 &&
              min_p >= 0 && min_p <= 1,
          "a sampling setting is out of range");
  const IeeeMode mode;
  return sample(*isa.kernels, logits_of(logits), {temperature, top_k, top_p, min_p}, key);
}

using Logprobs = std::pair<float, std::vector<std::pair<int32_t, float>>>;

Logprobs logprobs(const Isa& isa, Vector array, int token, int count) {
  const auto logits = logits_of(array);
  require(token >= 0 && static_cast<size_t>(token) < logits.size(), "the token is out of range");
  require(count >= 0, "the count is negative");
  const IeeeMode mode;
  const double total = log_total(*isa.kernels, logits);
  auto ranked = first_ranked(*isa.kernels, logits, count);
  std::sort(ranked.begin(), ranked.end(), ranks_before);
  Logprobs out{static_cast<float>(logits[token] - total), {}};
  for (const Ranked& entry : ranked) {
    out.second.emplace_back(entry.id, static_cast<float>(entry.logit - total));
  }
  return out;
}

int thread_count(int threads) {
  require(threads > 0 && threads <= 1024, "the thread count is out of range");
  return threads;
}

double timed_read(const Isa& isa, Dense<const uint8_t, 1> data, int streams, int threads) {
  require(streams == 1 || streams == 2 || streams == 4, "streams must be 1, 2 or 4");
  const nb::gil_scoped_release unlocked;
  return read_seconds(*isa.kernels, {data.data(), data.size()}, streams, thread_count(threads));
}

double multiply_add_rate(const Isa& isa, bool int8, int threads) {
  const nb::gil_scoped_release unlocked;
  return multiply_adds_per_second(*isa.kernels, int8, thread_count(threads));
}

// A Program that checks what it is given and keeps those arrays alive.
class CheckedProgram {
 public:
  CheckedProgram(const Isa& isa, int threads, int max_rows, int max_logit_rows)
      : max_rows_(max_rows),
        max_logit_rows_(max_logit_rows),
        program_(*isa.kernels, thread_count(threads)) {
    require(
        max_rows > 0 && max_rows <= kMaxRows && max_logit_rows > 0 && max_logit_rows <= kMaxRows,
        "the row limits are out of range");
  }

  void embed(const PackedMatrix& table, bool by_position, Buffer out) {
    require_body();
    size_t& limit = by_position ? position_limit_ : token_limit_;
    limit = std::min<size_t>(limit, table.matrix.rows);
    program_.add_row_op(&Kernels::embed,
                        {matrix(table), by_position, rows(out, table.matrix.columns)});
  }

  void add(Buffer a, Buffer b, Buffer out) {
    program_.add_row_op(&Kernels::add, {rows(a), rows(b, a.shape(1)), rows(out, a.shape(1))});
  }

  void norm(Buffer x, Vector weight, std::optional<Vector> bias, float epsilon, bool centre,
            Buffer out) {
    const size_t width = x.shape(1);
    program_.add_row_op(&Kernels::norm, {rows(x), floats(weight, width), floats(bias, width),
                                         epsilon, centre, rows(out, width)});
  }

  void activate(Activation function, Buffer x, std::optional<Buffer> factor, Buffer out) {
    const size_t width = x.shape(1);
    program_.add_row_op(
        &Kernels::activate,
        {function, rows(x), factor ? rows(*factor, width) : Rows{}, rows(out, width)});
  }

  void angles(Vector frequencies, float gain, Buffer out) {
    require_body();
    const size_t pairs = frequencies.shape(0);
    program_.add_row_op(&Kernels::angles, {floats(frequencies, pairs), gain, rows(out, 2 * pairs)});
  }

  void rotate(Buffer x, Buffer angles, Buffer out) {
    const Rows turns = rows(angles);
    require(turns.width % 2 == 0 && x.shape(1) % turns.width == 0, "the angles do not fit a head");
    program_.add_row_op(&Kernels::rotate, {rows(x), turns, turns.width, rows(out, x.shape(1))});
  }

  void mix_heads(Buffer x, Vector centres, Vector gains, Dense<const float, 2> by, Buffer out) {
    const size_t width = x.shape(1);
    const int from = dimension(by.shape(0)), heads = dimension(width / from);
    const int to = dimension(out.shape(1) / heads);
    require(from <= kMaxHeadDim && dimension(by.shape(1)) == (to + kGroup - 1) / kGroup * kGroup,
            "the matrix does not fit a head");
    program_.add_row_op(&Kernels::mix_heads,
                        {rows(x, heads * from), from, to, floats(centres, width),
                         floats(gains, width), keep(by), rows(out, heads * to)});
  }

  void quantize(Buffer x, GroupBuffer out) {
    program_.add_row_op(&Kernels::quantize, {rows(x), groups(out, x.shape(1))});
  }

  void store_kv(Buffer keys, Buffer values, const LayerCache& cache) {
    const Pages to = pages(cache);
    const size_t width = static_cast<size_t>(to.kv_heads) * to.head_dim;
    program_.add_row_op(&Kernels::store_kv, {rows(keys, width), rows(values, width), to});
  }

  void attend(Buffer queries, const LayerCache& cache, float scale, Buffer out) {
    const Pages from = pages(cache);
    const size_t width = queries.shape(1),
                 kv_width = static_cast<size_t>(from.kv_heads) * from.head_dim;
    require(width % kv_width == 0 && width / kv_width <= 1024, "the heads do not share evenly");
    program_.add_attention({rows(queries), from, scale, rows(out, width)});
  }

  void matmul_floats(Buffer x, const PackedMatrix& by, std::optional<Vector> bias, Buffer out) {
    require(is_float(by), "a quantized matrix needs quantized activations");
    program_.add_matmul({matrix(by),
                         rows(x, by.matrix.columns),
                         {},
                         floats(bias, by.matrix.rows),
                         rows(out, by.matrix.rows)});
  }

  void matmul_groups(GroupBuffer x, const PackedMatrix& by, std::optional<Vector> bias,
                     Buffer out) {
    require(!is_float(by), "a float matrix needs float activations");
    program_.add_matmul({matrix(by),
                         {},
                         groups(x, by.matrix.columns),
                         floats(bias, by.matrix.rows),
                         rows(out, by.matrix.rows)});
  }

  void select(Buffer x, Buffer out) {
    require_body();
    const Rows from = rows(x);
    program_.start_head();
    program_.add_row_op(&Kernels::select, {from, rows(out, from.width)});
  }

  void end_stage() {
    require(!sealed_, "the program has already run");
    program_.end_stage();
  }

  void run(Ints tokens, Ints positions, Ints row_offsets, Ints blocks, Ints block_offsets,
           Ints logit_rows) {
    StepArrays step{std::move(tokens), std::move(positions),     std::move(row_offsets),
                    std::move(blocks), std::move(block_offsets), std::move(logit_rows)};
    check(step);
    sealed_ = true;
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(running_);
    program_.run(std::move(step));
  }

  void run_head(Ints logit_rows) {
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(running_);
    check_logit_rows(logit_rows, program_.rows_of_last_step());
    program_.run_head(std::move(logit_rows));
  }

  std::vector<int> stage_tiles() {
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(running_);
    return program_.stage_tiles();
  }

  std::vector<double> stage_seconds() {
    const nb::gil_scoped_release unlocked;
    const std::lock_guard lock(running_);
    return program_.stage_seconds();
  }

 private:
  static bool is_float(const PackedMatrix& packed) { return packed.matrix.layout <= Layout::bf16; }

  void require_body() const { require(!program_.in_head(), "this operation cannot follow select"); }

  template <class Array>
  typename Array::Scalar* keep(const Array& array) {
    require(!sealed_, "the program has already run");
    require_aligned(array.data());
    arrays_.emplace_back(array);
    return array.data();
  }

  void require_height(size_t height) const {
    require(height >= (program_.in_head() ? max_logit_rows_ : max_rows_), "a buffer lacks rows");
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
    return {reinterpret_cast<Group*>(keep(buffer)), count};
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
    block_limit_ = std::min(block_limit_, cache.owner.shape(0));
    return cache.pages;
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
    require(all_below(step.blocks, block_limit_), "a block is out of range");
    check_logit_rows(step.logit_rows, rows);

    const Ints &starts = step.row_offsets, &tables = step.block_offsets;
    require(starts.size() > 1 && starts.size() == tables.size() && all_below(starts, rows + 1) &&
                all_below(tables, step.blocks.size() + 1) && starts.front() == 0 &&
                static_cast<size_t>(starts.back()) == rows,
            "the offsets do not cover the step");
    for (size_t i = 0; i + 1 < starts.size(); ++i) {
      require(starts[i] < starts[i + 1], "a sequence has no rows");
      for (int row = starts[i] + 1; row < starts[i + 1]; ++row) {
        require(step.positions[row] == step.positions[row - 1] + 1,
                "positions are not consecutive");
      }
      require(step.positions[starts[i + 1] - 1] / kLanes < tables[i + 1] - tables[i],
              "a block table is too short");
    }
  }

  const size_t max_rows_, max_logit_rows_;
  size_t token_limit_ = kMaxDimension, position_limit_ = kMaxDimension, block_limit_ = INT_MAX;
  bool sealed_ = false;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  std::mutex running_;
  Program program_;
};

// Without this, an array of the wrong type would be copied and the kernel would write the copy.
auto exact(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace
}  // namespace firstword

NB_MODULE(_native, m) {
  using namespace firstword;

  m.attr("LANES") = kLanes;
  m.attr("GROUP") = kGroup;
  m.attr("GROUP_BYTES") = sizeof(Group);
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;

  nb::enum_<Layout>(m, "Layout")
      .value("f32", Layout::f32)
      .value("f16", Layout::f16)
      .value("bf16", Layout::bf16)
      .value("q8", Layout::q8)
      .value("q6k", Layout::q6k)
      .value("q5", Layout::q5)
      .value("q4", Layout::q4)
      .value("q4_offset", Layout::q4_offset)
      .value("q4k", Layout::q4k);
  nb::enum_<KVFormat>(m, "KVFormat")
      .value("f16", KVFormat::f16)
      .value("q8", KVFormat::q8)
      .value("turbo4", KVFormat::turbo4)
      .value("turbo3", KVFormat::turbo3);
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu", Activation::gelu)
      .value("relu", Activation::relu);

  m.def("panel_bytes", panel_bytes);
  m.def("page_bytes", page_bytes);
  m.def("runnable_isas", [] {
    std::vector<Isa> found;
    for (const Kernels* kernels : runnable_kernels()) found.push_back({kernels});
    return found;
  });

  nb::class_<Isa>(m, "Isa")
      .def_prop_ro("name", [](const Isa& isa) { return isa.kernels->name; })
      .def("digest", [](const Isa& isa) { return exercise(*isa.kernels, false); })
      .def("read_seconds", timed_read, exact("data"), "streams"_a, "threads"_a)
      .def("multiply_adds_per_second", multiply_add_rate, "int8"_a, "threads"_a)
      .def("pack", pack, exact("rows"), "type"_a, "layout"_a, exact("importance").none(),
           exact("panels"))
      .def("sample", sample_token, exact("logits"), "temperature"_a, "top_k"_a, "top_p"_a,
           "min_p"_a, "key"_a)
      .def("logprobs", logprobs, exact("logits"), "token"_a, "count"_a);

  nb::class_<PackedMatrix>(m, "Matrix")
      .def(nb::init<Layout, size_t, size_t, Dense<const uint8_t, 2>>(), "layout"_a, "rows"_a,
           "columns"_a, exact("panels"));

  nb::class_<LayerCache>(m, "Pages")
      .def(nb::init<PageArray, int, KVFormat, KVFormat>(), exact("array"), "head_dim"_a, "keys"_a,
           "values"_a);

  using P = CheckedProgram;
  nb::class_<P>(m, "Program")
      .def(nb::init<const Isa&, int, int, int>(), "isa"_a, "threads"_a, "max_rows"_a,
           "max_logit_rows"_a)
      .def("embed", &P::embed, "table"_a, "by_position"_a, exact("out"))
      .def("add", &P::add, exact("a"), exact("b"), exact("out"))
      .def("norm", &P::norm, exact("x"), exact("weight"), exact("bias").none(), "epsilon"_a,
           "centre"_a, exact("out"))
      .def("activate", &P::activate, "function"_a, exact("x"), exact("factor").none(), exact("out"))
      .def("angles", &P::angles, exact("frequencies"), "gain"_a, exact("out"))
      .def("rotate", &P::rotate, exact("x"), exact("angles"), exact("out"))
      .def("mix_heads", &P::mix_heads, exact("x"), exact("centres"), exact("gains"),
           exact("matrix"), exact("out"))
      .def("quantize", &P::quantize, exact("x"), exact("out"))
      .def("store_kv", &P::store_kv, exact("keys"), exact("values"), "cache"_a)
      .def("attend", &P::attend, exact("queries"), "cache"_a, "scale"_a, exact("out"))
      .def("matmul_floats", &P::matmul_floats, exact("x"), "matrix"_a, exact("bias").none(),
           exact("out"))
      .def("matmul_groups", &P::matmul_groups, exact("x"), "matrix"_a, exact("bias").none(),
           exact("out"))
      .def("select", &P::select, exact("x"), exact("out"))
      .def("end_stage", &P::end_stage)
      .def("run", &P::run)
      .def("run_head", &P::run_head)
      .def("stage_seconds", &P::stage_seconds)
      .def("stage_tiles", &P::stage_tiles);
}

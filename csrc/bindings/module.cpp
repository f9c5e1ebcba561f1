// The Python module.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/arrays.h"
#include "bindings/checked_program.h"
#include "bindings/python_arguments.h"
#include "runtime/probe.h"
#include "runtime/self_check.h"

using namespace nanobind::literals;

namespace firstword {
namespace {

bool pack(const Isa& isa, Dense<const uint8_t, 2> rows, const std::string& type_name,
          const std::string& layout_name, std::optional<Vector> importance,
          Dense<uint8_t, 2> panels) {
  const Layout type = layout_named(type_name), layout = layout_named(layout_name);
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

PythonSample sample_row(const Isa& isa, Vector logits, const PythonDraw& draw) {
  const Draw checked = checked_draw(draw, dimension(logits.size()));
  const IeeeMode mode;
  return to_python(sample(*isa.kernels, span_of(logits).data(), checked));
}

double timed_read(const Isa& isa, Dense<const uint8_t, 1> data, int threads) {
  const nb::gil_scoped_release unlocked;
  return read_seconds(*isa.kernels, {data.data(), data.size()}, thread_count(threads));
}

double multiply_add_rate(const Isa& isa, int bits, int threads) {
  const nb::gil_scoped_release unlocked;
  return multiply_adds_per_second(*isa.kernels, bits, thread_count(threads));
}

// Without this, an array of the wrong type would be copied and the kernel would write the copy.
auto exact(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace
}  // namespace firstword

NB_MODULE(_native, m) {
  using namespace firstword;

  // Python never frees what a daemon thread's frames hold at exit, which would count as a leak.
  nb::set_leak_warnings(false);

  m.attr("LANES") = kLanes;
  m.attr("GROUP") = kGroup;
  m.attr("GROUP_BYTES") = sizeof(Group);
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_ROWS") = kMaxRows;
  m.attr("MAX_EXPERTS") = kMaxExperts;
  m.attr("MAX_STATE_DIM") = kMaxStateDim;
  m.attr("MAX_TAPS") = kMaxTaps;

  m.attr("LAYOUTS") = std::vector<std::string>(std::begin(kLayoutNames), std::end(kLayoutNames));

  m.def("page_bytes", [](const std::string& format, int head_dim) {
    return page_bytes(kv_format_named(format), head_dim);
  });
  m.def("state_floats", state_floats);
  m.def("runnable_isas", [] {
    std::vector<Isa> found;
    for (const Kernels* kernels : runnable_kernels()) found.push_back({kernels});
    return found;
  });

  nb::class_<Isa>(m, "Isa")
      .def_prop_ro("name", [](const Isa& isa) { return isa.kernels->name; })
      .def("digest", [](const Isa& isa) { return exercise(*isa.kernels, false); })
      .def("read_seconds", timed_read, exact("data"), "threads"_a)
      .def("multiply_adds_per_second", multiply_add_rate, "bits"_a, "threads"_a)
      .def("pack", pack, exact("rows"), "type"_a, "layout"_a, exact("importance").none(),
           exact("panels"))
      .def("sample", sample_row, exact("logits"), "draw"_a);

  nb::class_<PackedMatrix>(m, "Matrix")
      .def(nb::init<const std::string&, size_t, size_t, Dense<const uint8_t, 2>>(), "layout"_a,
           "rows"_a, "columns"_a, exact("panels"));

  nb::class_<LayerCache>(m, "Pages")
      .def(nb::init<PageArray, int, const std::string&, const std::string&, int, int, bool, bool>(),
           exact("array"), "head_dim"_a, "keys"_a, "values"_a, "window"_a, "cache_group"_a,
           "bidirectional"_a = false, "sees_images"_a = false);

  nb::class_<Pool>(m, "ThreadPool", nb::is_weak_referenceable())
      .def(nb::new_([](int threads) { return std::make_unique<Pool>(thread_count(threads)); }),
           "threads"_a)
      .def_prop_ro("threads", &Pool::threads)
      .def_prop_ro("is_taken", &Pool::is_taken);

  nb::enum_<Part>(m, "Part")
      .value("whole", Part::whole)
      .value("wide", Part::wide)
      .value("narrow", Part::narrow)
      .value("none", Part::none);

  using P = CheckedProgram;
  nb::class_<P>(m, "Program")
      .def(nb::init<const Isa&, Pool&, int, int>(), "isa"_a, "pool"_a, "max_rows"_a,
           "max_logit_rows"_a, nb::keep_alive<1, 3>())
      .def("row_op", &P::row_op, "name"_a, exact("inputs"), "attribute"_a, "out"_a)
      .def("store_kv", &P::store_kv, exact("keys"), exact("values"), "cache"_a)
      .def("attend", &P::attend, exact("queries"), "cache"_a, "scale"_a, "soft_cap"_a,
           exact("sinks").none(), exact("distance_biases").none(), exact("out"))
      .def("matmul", &P::matmul<Buffer>, exact("x"), "matrix"_a, exact("bias").none(), exact("out"))
      .def("matmul", &P::matmul<GroupBuffer>, exact("x"), "matrix"_a, exact("bias").none(),
           exact("out"))
      .def("select", &P::select, exact("x"), exact("out"))
      .def("pooling", &P::pooling, exact("x"), "mode"_a, exact("out"))
      .def("scatter", &P::scatter, exact("x"), exact("routes"), "experts"_a, exact("out"))
      .def("experts", &P::experts<Buffer>, exact("x"), "matrices"_a, exact("biases"),
           exact("routes"), exact("out"))
      .def("experts", &P::experts<GroupBuffer>, exact("x"), "matrices"_a, exact("biases"),
           exact("routes"), exact("out"))
      .def("combine", &P::combine, exact("x"), exact("routes"), "experts"_a, exact("out"))
      .def("move_heads", &P::move_heads, exact("wide"), exact("narrow"), exact("routes"), "joins"_a,
           "experts"_a = 0)
      .def("convolve", &P::convolve, exact("x"), exact("filter"), exact("bias").none(), "silu"_a,
           exact("states"), "cache_group"_a, exact("out"))
      .def("scan", &P::scan, exact("xbc"), exact("steps"), exact("rates"), exact("biases"),
           exact("skips"), "groups"_a, exact("states"), "cache_group"_a, exact("out"))
      .def("delta_net", &P::delta_net, exact("qkv"), exact("forgetting"), exact("writing"),
           exact("filter"), exact("rates"), exact("biases"), "key_heads"_a, "tiled"_a,
           exact("states"), "cache_group"_a, exact("out"))
      .def("sample", &P::sample, exact("logits"))
      .def("take_samples", &P::take_samples)
      .def("start_piece", &P::start_piece)
      .def("start_stage", &P::start_stage)
      .def("run", &P::run, "tokens"_a, "positions"_a, "row_offsets"_a, "tables"_a, "logit_rows"_a,
           "draws"_a, "token_types"_a = Ints{}, "adapters"_a = Ints{}, "rows_ahead"_a = Ints{},
           "part"_a = Part::whole, "waits"_a = true)
      .def("wait", &P::wait)
      .def("advance", &P::advance)
      .def("mark_narrowing", &P::mark_narrowing)
      .def("pause", &P::pause)
      .def("resume", &P::resume)
      .def("run_head", &P::run_head)
      .def("stage_seconds", &P::stage_seconds)
      .def("stage_tiles", &P::stage_tiles);
}

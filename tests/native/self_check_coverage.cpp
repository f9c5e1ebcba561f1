// Breaks one kernel at a time, and prints whether the start-up self-check notices.
#include <cstdio>
#include <iterator>

#include "runtime/self_check.h"

namespace firstword::tested {
extern const Kernels kKernels;
}

namespace {

using namespace firstword;
using tested::kKernels;

int broken_variant;  // the layout, KV format or activation that goes wrong

void flip_a_bit(void* output) { *static_cast<uint8_t*>(output) ^= 1; }

template <class Enum>
bool is_broken(Enum variant) {
  return static_cast<int>(variant) == broken_variant;
}

template <class Slot, class Kernel>
void report(const char* kind, const char* name, Slot slot, Kernel replacement) {
  static const uint64_t right = exercise(kKernels, false);
  Kernels kernels = kKernels;
  kernels.*slot = replacement;
  std::printf("%s %s %s\n", kind, name, exercise(kernels, false) == right ? "missed" : "noticed");
}

template <class Names, class Slot, class Kernel>
void report_each(const char* kind, const Names& names, Slot slot, Kernel replacement) {
  for (broken_variant = 0; broken_variant < std::ssize(names); ++broken_variant) {
    report(kind, names[broken_variant], slot, replacement);
  }
}

}  // namespace

int main() {
  report("intact", "add", &Kernels::add, kKernels.add);

#define FW_BREAK(Op, kernel)                                                            \
  report("row_op", #Op, &Kernels::kernel, [](const Op& op, const Step& step, int row) { \
    kKernels.kernel(op, step, row);                                                     \
    if (row == 0) flip_a_bit(op.out.data);                                              \
  });
  FW_ROW_OPS(FW_BREAK)
#undef FW_BREAK

  report_each("activate", kActivationNames, &Kernels::activate,
              [](const Activate& op, const Step& step, int row) {
                kKernels.activate(op, step, row);
                if (row == 0 && is_broken(op.function)) flip_a_bit(op.out.data);
              });
  report_each("embed", kLayoutNames, &Kernels::embed,
              [](const Embed& op, const Step& step, int row) {
                kKernels.embed(op, step, row);
                if (row == 0 && is_broken(op.table.layout)) flip_a_bit(op.out.data);
              });
  report_each("matmul", kLayoutNames, &Kernels::matmul,
              [](const Matmul& op, Range panels, Range rows, ReadPattern pattern) {
                kKernels.matmul(op, panels, rows, pattern);
                if (is_broken(op.matrix.layout)) flip_a_bit(op.out.data);
              });
  report_each("store_kv", kKVFormatNames, &Kernels::store_kv,
              [](const StoreKV& op, const Step& step, int head, Range rows) {
                if (is_broken(op.pages.key_format)) --rows.end;
                kKernels.store_kv(op, step, head, rows);
              });
  report_each("attend", kKVFormatNames, &Kernels::attend,
              [](const Attention& op, const Step& step, const AttentionTask& task) {
                kKernels.attend(op, step, task);
                if (is_broken(op.pages.value_format)) flip_a_bit(op.out.data);
              });
}

// Compiled once for each instruction set, with FW_ISA as its namespace.
#include "kernels/adapters.h"
#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/experts.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/probe.h"
#include "kernels/quantize.h"
#include "kernels/rows.h"
#include "kernels/sample.h"
#include "kernels/state_space.h"

namespace firstword::FW_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {
    .name = FW_ISA_NAME,
#define FW_ENTRY(Op, kernel) .kernel = kernel,
    FW_ROW_OPS(FW_ENTRY)
#undef FW_ENTRY
        .select = select,
    .pooling = pooling,
    .scatter = scatter,
    .combine = combine,
    .move_heads = move_heads,
    .store_kv = store_kv,
    .matmul = matmul,
    .attend = attend,
    .merge_spans = merge_spans,
    .delta_net = delta_net,
    .convolve = convolve,
    .scan = scan,
    .panel_bytes = panel_bytes,
    .page_bytes = page_bytes,
    .pack_panel = pack_panel,
    .best = best,
    .next_above = next_above,
    .mass = mass,
    .race = race,
    .log = log,
    .stream = stream,
    .multiply_add = multiply_add,
};

}  // namespace firstword::FW_ISA

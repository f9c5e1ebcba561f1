// Compiled once for each instruction set, with FW_ISA as its namespace.
#include "kernels/attention.h"
#include "kernels/matmul.h"
#include "kernels/pack.h"
#include "kernels/probe.h"
#include "kernels/quantize.h"
#include "kernels/rows.h"
#include "kernels/sample.h"

namespace firstword::FW_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {
    .name = FW_ISA_NAME,
    .embed = embed,
    .add = add,
    .norm = norm,
    .activate = activate,
    .angles = angles,
    .rotate = rotate,
    .mix_heads = mix_heads,
    .select = select,
    .quantize = quantize,
    .store_kv = store_kv,
    .matmul = matmul,
    .attend = attend,
    .merge_spans = merge_spans,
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

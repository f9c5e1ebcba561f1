// Takes a row through a chain of row operations, which spares a launch for each of them.
//
// A block has one row, and an equal piece of each operation's columns. Python cuts a row into
// several pieces only where no operation of the chain reads across their edges.
#include "row_ops.cuh"

namespace firstword::cuda {

#define FW_KIND(Op) Op,
enum class Kind { FW_ROW_OPS(FW_KIND) };

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    rows(const __grid_constant__ RowChain chain) {
  let_next_kernel_start();
  Piece piece{chain.launch.step, chain.partials, static_cast<int>(blockIdx.x), {}};
  if (piece.row >= header_of(piece.step).rows * chain.fanout) return sit_out(chain.launch);
  if (chain.has_step_rows) piece.record = record_of(piece.step, piece.row / chain.fanout);
  for (int i = 0; i < chain.count; ++i) {
    const RowCall& call = chain.calls[i];
    if (static_cast<Kind>(call.kind) == Kind::Norm)
      prefetch(reinterpret_cast<const Norm&>(call.op));
  }
  begin(chain.launch);
  for (int i = 0; i < chain.count; ++i) {
    const RowCall& call = chain.calls[i];
    if (i) __syncthreads();
    switch (static_cast<Kind>(call.kind)) {
#define FW_CASE(Op)                                   \
  case Kind::Op:                                      \
    static_assert(sizeof(Op) <= sizeof(call.op));     \
    run(reinterpret_cast<const Op&>(call.op), piece); \
    break;
      FW_ROW_OPS(FW_CASE)
    }
  }
}

}  // namespace firstword::cuda

// Takes a row through a chain of row operations, which spares a launch for each of them.
//
// A block has one row, and an equal piece of each operation's columns. Python cuts a row into
// several pieces only where no operation of the chain reads across their edges.
#include "expert_ops.cuh"

namespace firstword::cuda {

// The operation stores its output as int8, without the floats going through memory.
template <class Op>
struct Quantized : Op {};

template <class Op>
FW_INLINE void run(const Quantized<Op>& op, const Piece<false>& piece) {
  run(static_cast<const Op&>(op), Piece<true>{piece});
}

FW_INLINE void prefetch(const auto&) {}
FW_INLINE void prefetch(const Quantized<Norm>& op) { prefetch(static_cast<const Norm&>(op)); }

template <class... Ops>
FW_INLINE void run_chain(const RowChain& chain, const Piece<false>& piece) {
  static_assert(((sizeof(Ops) <= sizeof(RowCall)) && ...));
  const RowCall* call = chain.calls;
  (prefetch(*reinterpret_cast<const Ops*>(call++)), ...);
  begin(chain.launch);
  let_next_kernel_start();
  call = chain.calls;
  ((call == chain.calls ? void() : __syncthreads(),
    run(*reinterpret_cast<const Ops*>(call++), piece)),
   ...);
}

// A macro's value cannot hold a comma on NVRTC's command line, so CHAIN is a sum of these.
template <class... Ops>
struct Chain {
  FW_INLINE static void run(const RowChain& chain, const Piece<false>& piece) {
    run_chain<Ops...>(chain, piece);
  }
  template <class Op>
  Chain<Ops..., Op> operator+(Op) const;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    rows(const __grid_constant__ RowChain chain) {
  Piece<false> piece{{chain.launch.step, chain.partials, static_cast<int>(blockIdx.x), {}}};
  if (piece.row >= header_of(piece.step).rows * chain.fanout) return sit_out(chain.launch);
  if (chain.has_step_rows) {
    piece.record = record_of(piece.step, piece.row / chain.fanout);
  } else {
    piece.record.adapter = record_of<Draw>(piece.step, piece.row).adapter;
  }
  decltype(Chain<>{} + CHAIN)::run(chain, piece);
}

}  // namespace firstword::cuda

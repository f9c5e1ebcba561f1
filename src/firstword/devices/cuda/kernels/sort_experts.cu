// Sorts the experts' rows by expert, and cuts them into the tiles that product.cu takes. A token's
// rows stay where they are, at token * choices + choice. Their order in a tile changes no result.
#include "common.cuh"

namespace firstword::cuda {

struct Shared {
  int counts[MAX_EXPERTS], next_row[MAX_EXPERTS];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    sort_experts(const __grid_constant__ Sorting op) {
  Shared& shared = shared_as<Shared>();
  const int choices = op.routes.width / 2, rows = header_of(op.launch.step).rows * choices;
  const auto expert_of = [&](int row) {
    return static_cast<int>(row_of(op.routes, row / choices)[row % choices]);
  };
  for (int e = thread(); e < op.experts; e += THREADS) shared.counts[e] = 0;
  begin(op.launch);
  let_next_kernel_start();
  for (int i = thread(); i < op.most_tiles; i += THREADS) op.tiles[i].count = 0;
  __syncthreads();
  for (int row = thread(); row < rows; row += THREADS) atomicAdd(shared.counts + expert_of(row), 1);
  __syncthreads();
  for (int e = thread(); e < op.experts; e += THREADS) {
    const int count = shared.counts[e];
    if (count == 0) continue;
    int first = 0, tile = 0;
    for (int earlier = 0; earlier < e; ++earlier) {
      first += shared.counts[earlier];
      tile += divide_up(shared.counts[earlier], op.tile_rows);
    }
    shared.next_row[e] = first;
    for (int done = 0; done < count; done += op.tile_rows) {
      op.tiles[tile++] = {e, first + done, min(op.tile_rows, count - done)};
    }
  }
  __syncthreads();
  for (int row = thread(); row < rows; row += THREADS) {
    op.sorted_rows[atomicAdd(shared.next_row + expert_of(row), 1)] = row;
  }
}

}  // namespace firstword::cuda

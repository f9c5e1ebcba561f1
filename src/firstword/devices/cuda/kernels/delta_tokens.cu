// Computes the convolution, the norms and the gates of one row for one value head of DeltaNet.
#include "delta_net.cuh"

namespace firstword::cuda {

constexpr int kPaddedKey = round_up(kKeyDim, kLanes), kTokenFloats = sizeof(Token) / 4;

// A half-warp calls these two. Each thread touches only its own lane's numbers.
FW_INLINE float dot(const float* a, const float* b) {
  float sum = 0;
  for (int i = thread(); i < kPaddedKey; i += kLanes) sum = fma(a[i], b[i], sum);
  return sum_of(sum);
}

FW_INLINE void set_length(float* x, float length) {
  const float gain = length / sqrtf(dot(x, x) + 1e-6f);
  for (int i = thread(); i < kPaddedKey; i += kLanes) x[i] *= gain;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    delta_tokens(const __grid_constant__ DeltaNet op) {
  const int row = blockIdx.x;
  if (row >= header_of(op.launch.step).rows) return sit_out(op.launch);
  const Head head(op, blockIdx.y, record_of(op.launch.step, row).first_row);
  Token& token = shared_as<Token>();
  auto* floats = reinterpret_cast<float*>(&token);
  for (int i = thread(); i < kTokenFloats; i += THREADS) floats[i] = 0;
  begin(op.launch);
  let_next_kernel_start();
  __syncthreads();

  for (int channel = thread(); channel < kChannels; channel += THREADS) {
    const float* filter = op.filter + head.column(channel) * op.taps;
    float sum = 0;
#pragma unroll 4
    for (int tap = 0; tap < op.taps; ++tap) {
      sum = fma(head.input(row + 1 - op.taps + tap, channel), filter[tap], sum);
    }
    floats[channel + min(2, channel / kKeyDim) * (kPaddedKey - kKeyDim)] = times_sigmoid(sum, sum);
  }
  if (thread() == THREADS - 1) {
    const float step = softplus(row_of(op.forgetting, row)[head.number] + op.biases[head.number]);
    token.decay = exp(op.rates[head.number] * step);
    token.strength = times_sigmoid(1.0f, row_of(op.writing, row)[head.number]);
  }
  __syncthreads();
  if (thread() < kLanes) {
    set_length(token.query, 1 / sqrtf(static_cast<float>(kKeyDim)));
    set_length(token.key, 1);
    const float overlap = dot(token.query, token.key);
    if (thread() == 0) token.overlap = overlap;
  }
  __syncthreads();
  auto* out = reinterpret_cast<float*>(&head.token(row));
  for (int i = thread(); i < kTokenFloats; i += THREADS) out[i] = floats[i];
}

}  // namespace firstword::cuda

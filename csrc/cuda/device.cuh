// All that needs a real device: launching, special instructions, and work across threads.
// The tests' host shim defines this guard and supplies the same functions.
#ifndef FA_CUDA_DEVICE
#define FA_CUDA_DEVICE

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../launch.h"

#define FA_DEVICE __device__ __forceinline__

namespace fused_act::cuda {

template <class... Parameters, class... Arguments>
void start(void (*kernel)(Parameters...), int64_t blocks, int threads, Queue queue,
           const Arguments&... arguments) {
  kernel<<<unsigned(blocks), threads, 0, static_cast<cudaStream_t>(queue.stream)>>>(arguments...);
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    throw std::runtime_error(std::string("fused_act: CUDA error: ") + cudaGetErrorString(error));
  }
}

template <class Kernel>
bool runs_on_current_device(Kernel kernel) {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

// These two are FA_INLINE, as their callers are, but have no host form.

FA_INLINE float approximate_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
#endif
  return x;
}

FA_INLINE float approximate_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
#endif
  return x;
}

// The compiler may split a plain store, to share part of it with another branch.
FA_DEVICE void store_at_once(uint4* to, uint4 chunk) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

template <class T>
FA_DEVICE uint32_t round_pair(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

// What the thread whose index differs in bit 0 offers. The whole warp must call it.
FA_DEVICE uint4 from_neighbour(uint4 offered) {
  const auto trade = [](uint32_t word) { return __shfl_xor_sync(~0u, word, 1); };
  return {trade(offered.x), trade(offered.y), trade(offered.z), trade(offered.w)};
}

template <class S, int N, class Combine>
FA_DEVICE void warp_reduce(S (&values)[N], int low, int high, Combine combine) {
  FA_UNROLL
  for (int bit = 0; bit < 5; ++bit) {
    if (bit < low || bit >= high) continue;
    FA_UNROLL
    for (int i = 0; i < N; ++i) {
      values[i] = combine(values[i], __shfl_xor_sync(~0u, values[i], 1 << bit));
    }
  }
}

// Combines each value among the threads whose indices differ only in bits `low` to `high` - 1, and
// gives all of them the result. Whole warps must call it, and the whole block if `high` exceeds 5.
template <int kMostThreads, class S, int N, class Combine>
FA_DEVICE void all_reduce(S (&values)[N], int low, int high, Combine combine) {
  warp_reduce(values, low, high, combine);
  if (high <= max(low, 5)) return;
  __shared__ S shared[N][kMostThreads];
  __syncthreads();  // An earlier call may still be reading.
  FA_UNROLL
  for (int i = 0; i < N; ++i) shared[i][threadIdx.x] = values[i];
  __syncthreads();
  const int first = threadIdx.x & ~((1 << high) - (1 << max(low, 5)));
  if (low == 0) {
    // Each lane fetches one warp's value, from its own bank.
    FA_UNROLL
    for (int i = 0; i < N; ++i) values[i] = shared[i][first + threadIdx.x % (1 << (high - 5)) * 32];
    return warp_reduce(values, 0, high - 5, combine);
  }
  const int step = 1 << max(low, 5);
  FA_UNROLL
  for (int i = 0; i < N; ++i) values[i] = shared[i][first];
  for (int thread = first + step; thread < first + (1 << high); thread += step) {
    FA_UNROLL
    for (int i = 0; i < N; ++i) values[i] = combine(values[i], shared[i][thread]);
  }
}

}  // namespace fused_act::cuda

#endif

// All that needs a real device: launching, special instructions, and work across threads.
// The tests' host shim defines this guard and supplies the same functions.
#ifndef FA_CUDA_DEVICE
#define FA_CUDA_DEVICE

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../kernel/gpu_tiling.h"

#define FA_DEVICE __device__ __forceinline__

namespace fused_act::cuda {

constexpr int kMultiprocessors = kH100Multiprocessors;

template <class Arguments>
void start(void (*kernel)(Arguments), int64_t blocks, int threads, Stream stream,
           Arguments arguments) {
  void* pointers[] = {&arguments};
  const cudaError_t error =
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(unsigned(blocks)), dim3(threads),
                       pointers, 0, static_cast<cudaStream_t>(stream.handle));
  if (error != cudaSuccess) {
    cudaGetLastError();  // Or torch's next launch would report it again.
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

// A copy that stays where it is written, and costs nothing if nobody reads it.
FA_DEVICE uint32_t copied(uint32_t word) {
  uint32_t copy;
  asm("mov.b32 %0, %1;" : "=r"(copy) : "r"(word));
  return copy;
}

// Hides how an address into global memory was found. The compiler would save a register by finding
// it again for every access, in three instructions.
template <class T>
FA_DEVICE T* opaque(T* address) {
  size_t global = __cvta_generic_to_global(address);
  asm("" : "+l"(global));
  return static_cast<T*>(__cvta_global_to_generic(global));
}

// address + count * bytes in one instruction, where the compiler would take up to four.
template <class T>
FA_DEVICE T* advanced(T* address, uint32_t count, uint32_t bytes) {
  size_t global = __cvta_generic_to_global(address);
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(global) : "r"(count), "r"(bytes));
  return static_cast<T*>(__cvta_global_to_generic(global));
}

// The compiler may split a plain store, to share part of it with another branch.
FA_DEVICE void store_at_once(uint4* to, uint4 chunk) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w)
               : "memory");
}

FA_DEVICE void store_at_once(uint2* to, uint2 chunk) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "r"(chunk.x),
               "r"(chunk.y)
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

// One array for all of a kernel's reductions of the same shape.
template <class S, int N, int kMostThreads>
FA_DEVICE auto& shared_array() {
  __shared__ S values[N][kMostThreads];
  return values;
}

// Combines each value among the threads whose indices differ only in bits `low` to `high` - 1, and
// gives all of them the result. Whole warps must call it, and the whole block if `high` exceeds 5.
template <int kMostThreads, class S, int N, class Combine>
FA_DEVICE void all_reduce(S (&values)[N], int low, int high, Combine combine) {
  warp_reduce(values, low, high, combine);
  if (high <= max(low, 5)) return;
  auto& shared = shared_array<S, N, kMostThreads>();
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

// Adds each value across the block's N warps, lane by lane, and gives all of them the totals. Each
// warp adds up one of the values.
template <class S, int N>
FA_DEVICE void add_across_warps(S (&values)[N]) {
  __shared__ S terms[N][N][32], totals[N][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  FA_UNROLL
  for (int i = 0; i < N; ++i) terms[i][warp][lane] = values[i];
  __syncthreads();
  S total = terms[warp][0][lane];
  FA_UNROLL
  for (int other = 1; other < N; ++other) total += terms[warp][other][lane];
  totals[warp][lane] = total;
  __syncthreads();
  FA_UNROLL
  for (int i = 0; i < N; ++i) values[i] = totals[i][lane];
}

}  // namespace fused_act::cuda

#endif

// Stands in for csrc/cuda/device.cuh, so that the host compiler can run the shipped kernels.
#define FA_CUDA_DEVICE

#include <cmath>
#include <functional>

#include "../../csrc/kernel/launch.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define FA_DEVICE inline

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct ShimIndex {
  uint32_t x;
};
extern thread_local ShimIndex threadIdx, blockIdx;

namespace shim {
// Aborts if two threads write the same byte.
void run_grid(int64_t blocks, int threads, const std::function<void()>& kernel);
// Every thread of the warp, or of the block, offers `count` values, and gets all of theirs, by
// thread index. Aborts if one never arrives.
const double* exchange(const double* values, int count, bool whole_block, int most_threads);
}  // namespace shim

namespace fused_act::cuda {

constexpr int kMultiprocessors = 1;

template <class Arguments>
void start(void (*kernel)(Arguments), int64_t blocks, int threads, Stream, Arguments arguments) {
  shim::run_grid(blocks, threads, [&] { kernel(arguments); });
}

template <class Kernel>
bool runs_on_current_device(Kernel) {
  return true;
}

inline float approximate_reciprocal(float x) { return 1 / x; }
inline float approximate_exp2(float x) { return std::exp2(x); }

inline uint32_t copied(uint32_t word) { return word; }

template <class T>
T* opaque(T* address) {
  return address;
}

template <class T>
T* advanced(T* address, uint32_t count, uint32_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) + uint64_t(count) * bytes);
}

template <class Chunk>
void store_at_once(Chunk* to, Chunk chunk) {
  *to = chunk;
}

template <class T>
uint32_t round_pair(float low, float high) {
  return T(low).x | uint32_t(T(high).x) << 16;
}

inline uint4 from_neighbour(uint4 offered) {
  const double words[] = {double(offered.x), double(offered.y), double(offered.z),
                          double(offered.w)};
  const double* got = shim::exchange(words, 4, false, 1024) + 4 * (threadIdx.x ^ 1);
  return {uint32_t(got[0]), uint32_t(got[1]), uint32_t(got[2]), uint32_t(got[3])};
}

template <int kMostThreads, class S, int N, class Combine>
void all_reduce(S (&values)[N], int low, int high, Combine combine) {
  if (high <= low) return;
  double offered[N];
  for (int i = 0; i < N; ++i) offered[i] = values[i];
  const double* all = shim::exchange(offered, N, high > 5, kMostThreads);
  const uint32_t first = threadIdx.x & ~((1 << high) - (1 << low));
  const auto tree = [&](const auto& self, int i, uint32_t thread, int bit) -> S {
    if (bit == low) return S(all[thread * N + i]);
    return combine(self(self, i, thread, bit - 1),
                   self(self, i, thread + (1 << (bit - 1)), bit - 1));
  };
  for (int i = 0; i < N; ++i) values[i] = tree(tree, i, first, high);
}

template <class S, int N>
void add_across_warps(S (&values)[N]) {
  all_reduce<32 * N>(values, 5, 5 + __builtin_ctz(N), std::plus<S>());
}

}  // namespace fused_act::cuda

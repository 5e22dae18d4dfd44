// A thread's scalar as a one-lane vector, for elementary.h and pipeline.h.
#pragma once

#include <cmath>

#include "device.cuh"

namespace fused_act::cuda {

// 16-bit elements leave half the instructions for each byte moved, and need far fewer good bits,
// so they take the hardware's approximations as they come.
template <class T>
struct ThreadLanes {
  using S = Wide<T>;
  using V = S;
  using Unsigned = std::conditional_t<sizeof(S) == 4, uint32_t, uint64_t>;
  static constexpr bool kHardwareExp = sizeof(T) == 2;

  static FA_INLINE V splat(S value) { return value; }
  static FA_INLINE V shift_bits_left(V x, int count) {
    return bits_as<V>(bits_as<Unsigned>(x) << count);
  }
  static FA_INLINE V abs(V x) { return std::fabs(x); }
  static FA_INLINE V copysign(V size, V sign) { return std::copysign(size, sign); }
  static FA_INLINE V fma(V a, V b, V c) { return std::fma(a, b, c); }
  static FA_INLINE V at_least(V x, V low) {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(V) == 4) {  // One instruction, and not two.
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
      return x;
    }
#endif
    return x < low ? low : x;
  }
  static FA_INLINE V at_most(V x, V high) { return x > high ? high : x; }
  static FA_INLINE float exp2(float x) { return approximate_exp2(x); }

  // `b` is near 1, so none of IEEE division's special cases can arise.
  static FA_INLINE V divide(V a, V b) {
    if constexpr (sizeof(T) == 8) {
      return a / b;
    } else {
      const V reciprocal = approximate_reciprocal(b);
      const V quotient = a * reciprocal;
      return sizeof(T) == 2 ? quotient : fma(fma(-quotient, b, a), reciprocal, quotient);
    }
  }

  static FA_INLINE uint32_t to_bits(bool condition, int lane) { return condition ? 1u << lane : 0; }
  static FA_INLINE bool from_bits(uint32_t bits, int lane) { return bits & (1u << lane); }
};

struct Add {
  template <class S>
  FA_INLINE S operator()(S a, S b) const {
    return a + b;
  }
};

}  // namespace fused_act::cuda

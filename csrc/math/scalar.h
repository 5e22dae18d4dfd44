// The four element types, and conversions between them, on the host and on the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define FA_INLINE __host__ __device__ __forceinline__
#define FA_LAMBDA __attribute__((always_inline))
#define FA_UNROLL _Pragma("unroll")
#define FA_NO_UNROLL _Pragma("unroll 1")
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#define FA_INLINE inline __attribute__((always_inline))
#define FA_LAMBDA __attribute__((always_inline))
#define FA_UNROLL _Pragma("GCC unroll 32")
#define FA_NO_UNROLL
#endif

namespace fused_act {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = c10::Half;
using BFloat16 = c10::BFloat16;
#endif

enum class DType : int { kFloat64, kFloat32, kFloat16, kBFloat16 };

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, double>  ? DType::kFloat64
                           : std::is_same_v<T, float> ? DType::kFloat32
                           : std::is_same_v<T, Half>  ? DType::kFloat16
                                                      : DType::kBFloat16;

// The type that elements of T are computed in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

FA_INLINE constexpr DType wide(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

FA_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Calls `visit` with a value of the type that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
FA_INLINE auto visit_dtype(DType dtype, Visit&& visit) {
  if (dtype == DType::kFloat64) return visit(double{});
  if (dtype == DType::kFloat32) return visit(float{});
  if (dtype == DType::kFloat16) return visit(Half{});
  return visit(BFloat16{});
}

template <class To, class From>
FA_INLINE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// nvcc would spend a second instruction on the upper halves, which are zero.
FA_INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t(a) * b;
#endif
}

template <class T>
FA_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

}  // namespace fused_act

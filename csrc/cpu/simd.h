// SIMD vectors of FA_VECTOR_BYTES. The compiler's vector types give arithmetic, comparison and
// `?:`; intrinsics fill in the rest.
#pragma once

#include "../math/scalar.h"

namespace fused_act::cpu {
namespace {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));
};

// Names an x86 intrinsic at this width, for the scalar type S.
#if FA_VECTOR_BYTES == 64
#define FA_X86(name) _mm512_##name
#elif FA_VECTOR_BYTES == 32
#define FA_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define FA_X86(name) _mm_##name
#endif
#define FA_RETURN_X86(name, ...)           \
  if constexpr (sizeof(S) == 4) {          \
    return FA_X86(name##_ps)(__VA_ARGS__); \
  } else {                                 \
    return FA_X86(name##_pd)(__VA_ARGS__); \
  }

// SSE2 converts each lane in software, and inlining that would double the time to compile.
#if FA_VECTOR_BYTES == 16 && defined(__x86_64__)
#define FA_HALF_CONVERSION __attribute__((noinline))
#else
#define FA_HALF_CONVERSION FA_INLINE
#endif

template <class Scalar>
struct Simd {
  using S = Scalar;
  static constexpr int kLanes = FA_VECTOR_BYTES / sizeof(S);
  static constexpr bool kHardwareExp = false;
  using Word = std::conditional_t<sizeof(S) == 4, uint32_t, uint64_t>;
  using V = typename VectorOf<S, kLanes>::Type;
  using Unsigned = typename VectorOf<Word, kLanes>::Type;
  using Condition = decltype(V{} < V{});

  static FA_INLINE V splat(S value) { return value - V{}; }
  static FA_INLINE V divide(V a, V b) { return a / b; }
  static FA_INLINE V shift_bits_left(V x, int count) { return V(Unsigned(x) << count); }
  static FA_INLINE V abs(V x) { return V(Unsigned(x) & ~kSign); }
  static FA_INLINE V copysign(V size, V sign) {
    return V(Unsigned(abs(size)) | (Unsigned(sign) & kSign));
  }

  // Both keep a NaN in x: x86 returns the second operand when either is NaN.
#ifdef FA_X86
  static FA_INLINE V at_least(V x, V low) { FA_RETURN_X86(max, low, x) }
  static FA_INLINE V at_most(V x, V high) { FA_RETURN_X86(min, high, x) }
#else
  static FA_INLINE V at_least(V x, V low) { return x < low ? low : x; }
  static FA_INLINE V at_most(V x, V high) { return x > high ? high : x; }
#endif

  static FA_INLINE V sqrt(V x) {
#ifdef FA_X86
    FA_RETURN_X86(sqrt, x)
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
    return x;
#endif
  }

  // x = 2^exponent * mantissa, for a positive normal x. A NaN stays one.
  static FA_INLINE V exponent(V x) {
    const V whole_numbers = splat(S(Word(1) << kFractionBits));
    return V(Unsigned(x) >> kFractionBits | Unsigned(whole_numbers)) - (whole_numbers + kBias);
  }
  static FA_INLINE V mantissa(V x) {
    return V((Unsigned(x) & ((Word(1) << kFractionBits) - 1)) | Unsigned(splat(1))) + (x - x);
  }

  static FA_INLINE V fma(V a, V b, V c) {
#if FA_VECTOR_BYTES > 16
    FA_RETURN_X86(fmadd, a, b, c)
#elif defined(__aarch64__)
    if constexpr (sizeof(S) == 4) {
      return vfmaq_f32(c, a, b);
    } else {
      return vfmaq_f64(c, a, b);
    }
#else
    return a * b + c;
#endif
  }

  // Between the lanes of a pack's `vector`th vector and their bits in the pack's mask.
  static FA_INLINE uint32_t to_bits(Condition condition, int vector) {
    return uint32_t(lane_bits(condition)) << (vector * kLanes);
  }
  static FA_INLINE Condition from_bits(uint32_t bits, int vector) {
    const Unsigned own = lane_weights() << (vector * kLanes);
    return (own & Word(bits)) == own;
  }

  // The first or the second half of a float vector's lanes; a double vector as it is.
  static FA_INLINE auto to_doubles(V values, [[maybe_unused]] int half) {
    if constexpr (sizeof(S) == 8) {
      return values;
    } else {
#if FA_VECTOR_BYTES == 64
      return _mm512_cvtps_pd(half ? _mm512_extractf32x8_ps(values, 1)
                                  : _mm512_castps512_ps256(values));
#elif FA_VECTOR_BYTES == 32
      return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(values, 1)
                                  : _mm256_castps256_ps128(values));
#else
      return VectorOf<double, 2>::Type{values[2 * half], values[2 * half + 1]};
#endif
    }
  }

  // For a double vector, from and to as many floats.
  static FA_INLINE V load_floats(const float* from) {
    Floats floats;
    memcpy(&floats, from, sizeof(Floats));
#if FA_VECTOR_BYTES > 16
    return FA_X86(cvtps_pd)(floats);
#else
    return __builtin_convertvector(floats, V);
#endif
  }
  static FA_INLINE void store_floats(float* to, V values) {
    const Floats floats = __builtin_convertvector(values, Floats);
    memcpy(to, &floats, sizeof(Floats));
  }

  static FA_INLINE V load(const S* from) {
    V values;
    memcpy(&values, from, sizeof(V));
    return values;
  }
  static FA_INLINE void store(S* to, V values) { memcpy(to, &values, sizeof(V)); }

  static FA_INLINE V load(const BFloat16* from) {
#if FA_VECTOR_BYTES == 64
    const __m512i halves = _mm512_castsi256_si512(__m256i(load_halves(from)));
    return V(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i(lane_numbers() << 16), halves));
#elif FA_VECTOR_BYTES == 32
    const __m256i twice = _mm256_broadcastsi128_si256(__m128i(load_halves(from)));
    return V(_mm256_shuffle_epi8(twice, __m256i(lane_numbers() * 0x2020000 + 0x1008080)));
#else
    return V(__builtin_convertvector(load_halves(from), Unsigned) << 16);
#endif
  }
  static FA_INLINE void store(BFloat16* to, V values) {
    const Pair both = to_bfloat16<false>(values, values);
    memcpy(static_cast<void*>(to), &both, sizeof(Halves));
  }

  // Two vectors at once, which halves the cost of rounding to bfloat16. kExact promises that they
  // need none.
  template <bool kExact, class T>
  static FA_INLINE void store_two(T* to, V first, V second) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Pair both = to_bfloat16<kExact>(first, second);
      memcpy(static_cast<void*>(to), &both, sizeof(Pair));
    } else {
      store(to, first);
      store(to + kLanes, second);
    }
  }

  static FA_HALF_CONVERSION V load(const Half* from) {
#if FA_VECTOR_BYTES > 16
    return FA_X86(cvtph_ps)(HalfRegister(load_halves(from)));
#else
    V values;
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[lane];
    return values;
#endif
  }
  static FA_HALF_CONVERSION void store(Half* to, V values) {
#if FA_VECTOR_BYTES > 16
    store_halves(to, Halves(FA_X86(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT)));
#else
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = values[lane];
#endif
  }

 private:
  using Floats = typename VectorOf<float, kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, kLanes>::Type;
  using Pair = typename VectorOf<uint16_t, 2 * kLanes>::Type;
  using HalfRegister = typename VectorOf<long long, FA_VECTOR_BYTES / 16>::Type;
  static constexpr int kFractionBits = std::numeric_limits<S>::digits - 1;
  static constexpr S kBias = std::numeric_limits<S>::max_exponent - 1;
  static constexpr Word kSign = Word(1) << (8 * sizeof(S) - 1);

  template <size_t... kLane>
  static FA_INLINE Unsigned lane_numbers(std::index_sequence<kLane...>) {
    return Unsigned{kLane...};
  }
  static FA_INLINE Unsigned lane_numbers() {
    return lane_numbers(std::make_index_sequence<kLanes>());
  }
  static FA_INLINE Unsigned lane_weights() { return Word(1) << lane_numbers(); }

  static FA_INLINE int lane_bits(Condition condition) {
#if FA_VECTOR_BYTES == 64
    return sizeof(S) == 4 ? _mm512_movepi32_mask(__m512i(condition))
                          : _mm512_movepi64_mask(__m512i(condition));
#elif defined(FA_X86)
    FA_RETURN_X86(movemask, V(condition))
#else
    const Unsigned weights = Unsigned(condition) & lane_weights();
    Word sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += weights[lane];
    return int(sum);
#endif
  }

  static FA_INLINE Halves load_halves(const void* from) {
    Halves halves;
    memcpy(&halves, from, sizeof(Halves));
    return halves;
  }
  static FA_INLINE void store_halves(void* to, Halves halves) {
    memcpy(to, &halves, sizeof(Halves));
  }

  // To the nearest even. A computed NaN is quiet, so its high half is a NaN unless that overflows.
  template <bool kExact>
  static FA_INLINE Pair to_bfloat16(V first, V second) {
    Pair high = halves<1>(first, second);
    if constexpr (!kExact) {
      const auto rounds_up = (halves<0>(first, second) | (high & 1)) > 0x8000;
      high = rounds_up & ((high | 0x8000) != 0xFFFF) ? high + 1 : high;
    }
#if FA_VECTOR_BYTES == 32
    high = Pair(_mm256_permute4x64_epi64(__m256i(high), 0b11'01'10'00));
#endif
    return high;
  }

  // The low or the high half of each lane. AVX2 leaves the two middle quarters swapped.
  template <int kHigh>
  static FA_INLINE Pair halves(V first, V second) {
#if FA_VECTOR_BYTES == 64
    const Unsigned positions = lane_numbers() * 0x40004 + 0x20000 + kHigh * 0x10001;
    return Pair(_mm512_permutex2var_epi16(__m512i(first), __m512i(positions), __m512i(second)));
#elif FA_VECTOR_BYTES == 32
    const __m256i low_then_high = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i a = _mm256_shuffle_epi8(__m256i(first), low_then_high);
    const __m256i b = _mm256_shuffle_epi8(__m256i(second), low_then_high);
    return Pair(kHigh ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b));
#else
    const Pair a = Pair(first), b = Pair(second);
    return Pair{a[kHigh], a[2 + kHigh], a[4 + kHigh], a[6 + kHigh],
                b[kHigh], b[2 + kHigh], b[4 + kHigh], b[6 + kHigh]};
#endif
  }
};

}  // namespace
}  // namespace fused_act::cpu

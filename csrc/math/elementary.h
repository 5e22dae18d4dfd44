// Elementary functions, written once over a scalar or a SIMD vector.
//
// Every exponential takes an argument <= 0, which no activation needs to exceed: nothing overflows,
// and every divisor is near 1. All of them turn NaN into NaN, and `exp` underflows gradually.
#pragma once

#include "polynomials.h"

namespace fused_act {

template <class S>
struct Format;

template <>
struct Format<float> {
  static constexpr int kFractionBits = 23;
  static constexpr int kExponentBias = 127;
  static constexpr float kLn2High = 0.693359375f;  // Short, so that multiples of it are exact.
  static constexpr float kLn2Low = -2.12194440e-4f;
  static constexpr float kPiHigh = 3.140625f, kPiMiddle = 9.67502593994140625e-4f;
  static constexpr float kPiLow = 1.509957990978376432e-7f;
  static constexpr float kGaussianReach = 13.27f;  // exp(-x^2 / 2) is 2^-kExponentBias there.
};

template <>
struct Format<double> {
  static constexpr int kFractionBits = 52;
  static constexpr int kExponentBias = 1023;
  static constexpr double kLn2High = 0.693145751953125;
  static constexpr double kLn2Low = 1.42860682030941723212e-6;
  static constexpr double kPiHigh = 3.141592502593994140625, kPiMiddle = 1.5099578831723192707e-7;
  static constexpr double kPiLow = 1.0780605716316238106e-14;
  static constexpr double kGaussianReach = 37.66;
};

constexpr double kPi = 3.14159265358979323846;
constexpr double kLog2E = 1.44269504088896340736;

// `Lanes` supplies the scalar S, the vector V and the few operations that C++ has no operator for.
template <class Lanes>
struct Math : Lanes {
  using S = typename Lanes::S;
  using V = typename Lanes::V;
  using Lanes::abs;
  using Lanes::at_least;
  using Lanes::at_most;
  using Lanes::divide;
  using Lanes::fma;

  static FA_INLINE V constant(double value) { return Lanes::splat(S(value)); }

  static FA_INLINE V exp(V nonpositive) {
    if constexpr (Lanes::kHardwareExp) {
      const V root = Lanes::exp2(nonpositive * S(kLog2E / 2));
      return root * root;  // The product reaches the subnormals.
    } else {
      const Reduced e = reduce_with_headroom(nonpositive);
      return fma(e.fraction, e.scale, e.scale) * kDescale;
    }
  }

  static FA_INLINE V expm1(V nonpositive) {
    if constexpr (Lanes::kHardwareExp) {
      // exp(x) - 1 cancels near 0, where x + x^2 / 2 + x^3 / 6 + x^4 / 24 is good to 2^-18.
      const V x = nonpositive;
      const V cubic = fma(fma(x, constant(1. / 24), constant(1. / 6)), x, constant(0.5));
      const V near = fma(x * x, cubic, x), far = Lanes::exp2(x * S(kLog2E)) - S(1);
      return x > S(-0.125) ? near : far;
    } else {
      const Reduced e = reduce<0>(at_least(nonpositive, constant(-40)));
      return fma(e.fraction, e.scale, e.scale - S(1));
    }
  }

  // For a divisor of any size that all elements share.
  static FA_INLINE V divide_by_parameter(V x, V parameter) {
    if constexpr (Lanes::kHardwareExp) return x * (S(1) / parameter);
    return x / parameter;
  }

  // log(1 + e) = 2 atanh(s), for s = e / (2 + e). The rounding errors of e and s are put back.
  static FA_INLINE V log1p_exp(V nonpositive) {
    const V e = exp(nonpositive);
    const V s = divide(e, e + S(2));
    const V series = s * s * horner(atanh_polynomial(S()), s * s);
    if constexpr (Lanes::kHardwareExp) {
      return fma(s, series, s + s);
    } else {
      const Reduced r = reduce_with_headroom(nonpositive);
      const V rounded = fma(r.fraction, r.scale, r.scale);
      const V e_error = fma(r.fraction, r.scale, r.scale - rounded) * kDescale;
      const V error = fma(-s, e, e - (s + s)) + e_error;
      return (s + s) + fma(s, series - error, error);
    }
  }

  // Of x = 2^n m, from n and an m in [1, 2).
  static FA_INLINE V log(V n, V m) {
    const V s = divide(m - S(1), m + S(1));
    const V log_m = fma(s, s * s * horner(atanh_polynomial(S()), s * s), s + s);
    return fma(n, constant(1 / kLog2E), log_m);
  }

  static FA_INLINE V sigmoid(V x) {
    const V e = exp(-abs(x));
    return divide(x < S(0) ? e : constant(1), e + S(1));
  }

  // (x sigmoid(t))' = s + x t' s (1 - s), where s = sigmoid(t).
  static FA_INLINE V self_gated_derivative(V t, V x_dt) {
    const V e = exp(-abs(t));
    const V r = divide(constant(1), e + S(1));
    return fma(x_dt, e * r, t < S(0) ? e : constant(1)) * r;
  }

  // (x sigmoid(t))'' = s (1 - s) ((x t)'' + x t'^2 (1 - 2 s)). x must have t's sign.
  static FA_INLINE V self_gated_second_derivative(V t, V x_dt_squared, V d2_xt) {
    const V e = exp(-abs(t));
    const V r = divide(constant(1), e + S(1));
    return fma(abs(x_dt_squared), (e - S(1)) * r, d2_xt) * (e * r) * r;
  }

  // tanh(rate x), for rate > 0.
  static FA_INLINE V tanh(V x, V rate) {
    const V e = expm1(abs(x) * (rate * S(-2)));
    return Lanes::copysign(divide(e, e + S(2)), x);
  }

  static FA_INLINE V sin_squared(V x) {
    const V s = small_sin(modulo_pi(x));
    return s * s;
  }

  // sin(2 u) = 2 sin(u) sin(pi / 2 - |u|)
  static FA_INLINE V sin_of_twice(V x) {
    const V u = modulo_pi(x);
    return small_sin(u) * small_sin(constant(kPi / 2) - abs(u)) * S(2);
  }

  // The square's own rounding outweighs that of log(2), so one step of reduction is enough.
  static FA_INLINE V gaussian(V x) {
    if constexpr (Lanes::kHardwareExp) {
      return Lanes::exp2(x * x * S(-kLog2E / 2));
    } else {
      const V square = within_reach(x) * within_reach(x);
      const V shifted = fma(square, constant(-kLog2E / 2), constant(kRounder));
      const V r = fma(shifted - kRounder, constant(2 / kLog2E), square);
      return fma(r, horner(gaussian_polynomial(S()), r), constant(1)) *
             Lanes::shift_bits_left(shifted, kFractionBits);
    }
  }

  static FA_INLINE V normal_cdf(V x) {
    const V size = within_reach(x);
    const V u = divide(size, size + S(kTailKnee));
    const V tail = gaussian(x) * fma(u, horner(normal_tail_polynomial(S()), u), constant(0.5));
    return x < S(0) ? tail : S(1) - tail;
  }

 private:
  static constexpr int kFractionBits = Format<S>::kFractionBits;
  static constexpr int kExponentBias = Format<S>::kExponentBias;

  // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
  static constexpr S kRounder = S(3ull << (kFractionBits - 1)) + kExponentBias;
  static constexpr int kHeadroom = kFractionBits + 3;
  static constexpr S kDescale = 1 / S(1ull << kHeadroom);

  // exp(x) * 2^kShift = scale * (1 + fraction)
  struct Reduced {
    V scale;
    V fraction;
  };

  template <int kShift>
  static FA_INLINE Reduced reduce(V x) {
    const V shifted = fma(x, constant(kLog2E), constant(kRounder + kShift));
    const V n = shifted - (kRounder + kShift);
    const V r = fma(n, constant(-Format<S>::kLn2Low), fma(n, constant(-Format<S>::kLn2High), x));
    return {Lanes::shift_bits_left(shifted, kFractionBits),
            fma(r * r, horner(expm1_polynomial(S()), r), r)};
  }

  // Scaling in two steps reaches the subnormals, and the floor makes the scale exactly 0.
  static FA_INLINE Reduced reduce_with_headroom(V x) {
    return reduce<kHeadroom>(at_least(x, constant(-(kExponentBias + kHeadroom) / kLog2E)));
  }

  // Within about pi / 2 of 0. As 1 / pi is rounded, n may be one off for a large x, which a second
  // step mends. The limits only matter once x is too coarse to have a phase.
  static FA_INLINE V modulo_pi(V x) {
    const V n = half_turns(x);
    const V high = fma(n, constant(-Format<S>::kPiHigh), x);
    const V u = fma(n, constant(-Format<S>::kPiLow), fma(n, constant(-Format<S>::kPiMiddle), high));
    return at_most(at_least(fma(half_turns(u), constant(-kPi), u), constant(-1.6)), constant(1.6));
  }

  static FA_INLINE V half_turns(V x) {
    return fma(x, constant(1 / kPi), constant(kRounder)) - kRounder;
  }

  static FA_INLINE V small_sin(V u) {
    return fma(u * (u * u), horner(sine_polynomial(S()), u * u), u);
  }

  static FA_INLINE V within_reach(V x) {
    return at_most(abs(x), constant(Format<S>::kGaussianReach));
  }

  template <int N>
  static FA_INLINE V horner(const Polynomial<S, N>& polynomial, V x) {
    V sum = Lanes::splat(polynomial.terms[0]);
    FA_UNROLL
    for (int i = 1; i < N; ++i) sum = fma(sum, x, Lanes::splat(polynomial.terms[i]));
    return sum;
  }
};

}  // namespace fused_act

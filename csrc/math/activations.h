// Each activation, once, for scalars and SIMD vectors alike.
//
// `m` offers the functions of elementary.h, and the parameters `m.a`, `m.b` and `m.c`. One functor
// serves a whole family: fused_act/_core/records.py gives each member's parameters.
#pragma once

#include "scalar.h"

namespace fused_act {

// What backward needs to know of x.
enum class Shape {
  kFlat,             // Nothing: f' = 0.
  kLinear,           // Nothing: f' = 1.
  kRectified,        // `active`: f' = 1 there, and elsewhere the gradient is replaced by 0.
  kLeaky,            // `active`: f' = 1 there, and a elsewhere.
  kSmooth,           // `derivative` and `second_derivative`.
  kSmoothRectified,  // Those, and `active` as for kRectified.
};

// When `derivative_at_output` can stand in for `derivative`. Its own derivative, by y, is
// `second_derivative_at_output`.
enum class FromOutput { kNever, kAlways, kIfAIsOne, kInPlaceIfPositiveA };

// A rare activation has tuned kernels only for when it stands alone, which shortens the build.
enum class Use { kCommon, kRare };

template <Shape kItsShape, Use kItsUse, FromOutput kItsFromOutput = FromOutput::kNever>
struct Activation {
  static constexpr Shape kShape = kItsShape;
  static constexpr bool kIsCommon = kItsUse == Use::kCommon;
  static constexpr FromOutput kFromOutput = kItsFromOutput;
  // It only ever returns x, a, b or 0.
  static constexpr bool kSelects = false;
  // How many of a and b are tensors by channel. Each has a `gradient_of_` function, and plain ops
  // find the second derivatives.
  static constexpr int kLearned = 0;
};

#define FA_FORMULA            \
  template <class M, class V> \
  static FA_INLINE auto

struct Identity : Activation<Shape::kLinear, Use::kCommon> {
  static constexpr auto kName = "identity";
  FA_FORMULA value(const M&, V x) { return x; }
};

// y = x > a ? x : b. The comparisons here and below let NaN pass, forward and backward.
struct Threshold : Activation<Shape::kRectified, Use::kCommon> {
  static constexpr auto kName = "threshold";
  static constexpr bool kSelects = true;
  FA_FORMULA value(const M& m, V x) { return x <= m.a ? m.b : x; }
  FA_FORMULA active(const M& m, V x) { return !(x <= m.a); }
};

// y = x > 0 ? x : a x
struct LeakyRelu : Activation<Shape::kLeaky, Use::kCommon> {
  static constexpr auto kName = "leaky_relu";
  FA_FORMULA value(const M& m, V x) { return active(m, x) ? x : x * m.a; }
  FA_FORMULA active(const M&, V x) { return x > 0; }
};

// y = min(max(x, a), b)
struct Hardtanh : Activation<Shape::kRectified, Use::kCommon> {
  static constexpr auto kName = "hardtanh";
  static constexpr bool kSelects = true;
  FA_FORMULA value(const M& m, V x) { return m.at_most(m.at_least(x, m.a), m.b); }
  FA_FORMULA active(const M& m, V x) { return !((x <= m.a) | (x >= m.b)); }
};

// y = |x| > a ? x : 0
struct Hardshrink : Activation<Shape::kRectified, Use::kRare> {
  static constexpr auto kName = "hardshrink";
  static constexpr bool kSelects = true;
  FA_FORMULA value(const M& m, V x) { return active(m, x) ? x : V{}; }
  FA_FORMULA active(const M& m, V x) { return !(m.abs(x) <= m.a); }
};

// y = |x| > a ? x - a sign(x) : 0
struct Softshrink : Activation<Shape::kRectified, Use::kRare> {
  static constexpr auto kName = "softshrink";
  FA_FORMULA value(const M& m, V x) { return x - m.at_most(m.at_least(x, -m.a), m.a); }
  FA_FORMULA active(const M& m, V x) { return Hardshrink::active(m, x); }
};

// y = x >= 0 ? 1 : 0
struct Step : Activation<Shape::kFlat, Use::kRare> {
  static constexpr auto kName = "step";
  FA_FORMULA value(const M& m, V x) { return x >= 0 ? m.constant(1) : x < 0 ? V{} : x; }
};

struct StepStraightThrough : Activation<Shape::kRectified, Use::kRare> {
  static constexpr auto kName = "step_straight_through";
  FA_FORMULA value(const M& m, V x) { return Step::value(m, x); }
  FA_FORMULA active(const M& m, V x) { return m.abs(x) <= 1; }
};

// y = max(x, 0)^2
struct SquaredRelu : Activation<Shape::kSmoothRectified, Use::kCommon> {
  static constexpr auto kName = "squared_relu";
  FA_FORMULA value(const M&, V x) { return x <= 0 ? V{} : x * x; }
  FA_FORMULA derivative(const M&, V x) { return x + x; }
  FA_FORMULA second_derivative(const M& m, V) { return m.constant(2); }
  FA_FORMULA active(const M&, V x) { return !(x <= 0); }
};

// y = min(max(x + 3, 0), 6) / 6
struct Hardsigmoid : Activation<Shape::kSmoothRectified, Use::kRare> {
  static constexpr auto kName = "hardsigmoid";
  FA_FORMULA sixfold(const M& m, V x) { return m.at_most(m.at_least(x + 3, V{}), m.constant(6)); }
  FA_FORMULA value(const M& m, V x) { return m.divide_by_parameter(sixfold(m, x), m.constant(6)); }
  FA_FORMULA derivative(const M& m, V) { return m.constant(1. / 6); }
  FA_FORMULA second_derivative(const M&, V) { return V{}; }
  FA_FORMULA active(const M& m, V x) { return m.abs(x) < 3; }
};

// y = x hardsigmoid(x). Between -3 and 3, y' = x / 3 + 1 / 2.
struct Hardswish : Activation<Shape::kSmoothRectified, Use::kCommon> {
  static constexpr auto kName = "hardswish";
  FA_FORMULA value(const M& m, V x) { return x * Hardsigmoid::value(m, x); }
  FA_FORMULA derivative(const M& m, V x) {
    const V between = m.fma(x, m.constant(1. / 3), m.constant(0.5));
    return x >= 3 ? m.constant(1) : between;
  }
  FA_FORMULA second_derivative(const M& m, V x) { return x < 3 ? m.constant(1. / 3) : V{}; }
  FA_FORMULA active(const M&, V x) { return !(x <= -3); }
};

// y = 1 / (1 + exp(-x)),   y' = y (1 - y)
struct Sigmoid : Activation<Shape::kSmooth, Use::kCommon, FromOutput::kAlways> {
  static constexpr auto kName = "sigmoid";
  FA_FORMULA value(const M& m, V x) { return m.sigmoid(x); }
  FA_FORMULA derivative(const M& m, V x) { return derivative_at_output(m, value(m, x)); }
  FA_FORMULA derivative_at_output(const M&, V y) { return (1 - y) * y; }
  FA_FORMULA second_derivative(const M& m, V x) {
    return second_derivative_at_output(m, value(m, x)) * derivative(m, x);
  }
  FA_FORMULA second_derivative_at_output(const M&, V y) { return 1 - (y + y); }
};

// y = a t, where t = tanh(b x) and b = 1 / a.   y' = 1 - t^2,   y'' = -2 b t y'
struct Tanh : Activation<Shape::kSmooth, Use::kCommon, FromOutput::kIfAIsOne> {
  static constexpr auto kName = "tanh";
  FA_FORMULA value(const M& m, V x) { return m.tanh(x, m.b) * m.a; }
  FA_FORMULA derivative(const M& m, V x) { return derivative_at_output(m, m.tanh(x, m.b)); }
  FA_FORMULA derivative_at_output(const M& m, V y) { return m.fma(-y, y, m.constant(1)); }
  FA_FORMULA second_derivative(const M& m, V x) {
    return second_derivative_at_output(m, m.tanh(x, m.b)) * m.b * derivative(m, x);
  }
  FA_FORMULA second_derivative_at_output(const M&, V y) { return -(y + y); }
};

// y = x - t, where t = tanh(x).   y' = t^2,   y'' = 2 t (1 - t^2)
struct Tanhshrink : Activation<Shape::kSmooth, Use::kRare> {
  static constexpr auto kName = "tanhshrink";
  FA_FORMULA tanh(const M& m, V x) { return m.tanh(x, m.constant(1)); }
  FA_FORMULA value(const M& m, V x) {
    // The difference cancels near 0, where its Taylor series is the more accurate.
    const V square = x * x, far = x - tanh(m, x);
    const V tail = m.fma(square, m.constant(-62. / 2835), m.constant(17. / 315));
    const V series = m.fma(m.fma(tail, square, m.constant(-2. / 15)), square, m.constant(1. / 3));
    const V near = x * square * series;
    return m.abs(x) < m.constant(sizeof(typename M::S) == 8 ? 1. / 32 : 1. / 4) ? near : far;
  }
  FA_FORMULA derivative(const M& m, V x) { return tanh(m, x) * tanh(m, x); }
  FA_FORMULA second_derivative(const M& m, V x) {
    return tanh(m, x) * 2 * Tanh::derivative_at_output(m, tanh(m, x));
  }
};

// y = x r, where r = 1 / (1 + |x|).   y' = r^2,   y'' = -2 sign(x) r^3
struct Softsign : Activation<Shape::kSmooth, Use::kRare> {
  static constexpr auto kName = "softsign";
  FA_FORMULA value(const M& m, V x) { return x / (m.abs(x) + 1); }
  FA_FORMULA derivative(const M& m, V x) { return 1 / ((m.abs(x) + 1) * (m.abs(x) + 1)); }
  FA_FORMULA second_derivative(const M& m, V x) {
    const V bent = m.copysign(derivative(m, x) * 2 / (m.abs(x) + 1), -x);
    return x == 0 ? V{} : bent;
  }
};

// y = x > 0 ? b x : a b (exp(c x) - 1), for c > 0
struct Elu : Activation<Shape::kSmooth, Use::kCommon, FromOutput::kInPlaceIfPositiveA> {
  static constexpr auto kName = "elu";
  FA_FORMULA value(const M& m, V x) {
    const V negative_side = m.expm1(m.abs(x) * -m.c) * (m.a * m.b);
    return x > 0 ? x * m.b : negative_side;
  }
  FA_FORMULA derivative(const M& m, V x) {
    const V negative_side = m.exp(m.abs(x) * -m.c) * (m.a * m.b * m.c);
    return x > 0 ? m.b : negative_side;
  }
  FA_FORMULA derivative_at_output(const M& m, V y) { return y > 0 ? m.b : (y + m.a * m.b) * m.c; }
  FA_FORMULA second_derivative(const M& m, V x) {
    const V negative_side = derivative(m, x) * m.c;
    return x >= 0 ? V{} : negative_side;
  }
  FA_FORMULA second_derivative_at_output(const M& m, V y) { return y < 0 ? m.c : V{}; }
};

// y = x Φ(x),   y' = Φ(x) + x φ(x),   y'' = (2 - x^2) φ(x)
struct Gelu : Activation<Shape::kSmooth, Use::kCommon> {
  static constexpr auto kName = "gelu";
  static constexpr double kPeakDensity = 0.39894228040143267794;  // 1 / sqrt(2 pi)
  FA_FORMULA value(const M& m, V x) { return x * m.normal_cdf(x); }
  FA_FORMULA derivative(const M& m, V x) {
    return m.fma(x * m.constant(kPeakDensity), m.gaussian(x), m.normal_cdf(x));
  }
  FA_FORMULA second_derivative(const M& m, V x) {
    return m.fma(-x, x, m.constant(2)) * (m.gaussian(x) * m.constant(kPeakDensity));
  }
};

// y = x sigmoid(t), where t = sqrt(8 / pi) (x + 0.044715 x^3). That is the usual form with tanh,
// which would cancel in the negative tail.
struct GeluTanh : Activation<Shape::kSmooth, Use::kCommon> {
  static constexpr auto kName = "gelu_tanh";
  FA_FORMULA value(const M& m, V x) { return x * m.sigmoid(x * quadratic(m, x, 1)); }
  FA_FORMULA derivative(const M& m, V x) {
    return m.self_gated_derivative(x * quadratic(m, x, 1), x * quadratic(m, x, 3));
  }
  FA_FORMULA second_derivative(const M& m, V x) {
    const V t = x * quadratic(m, x, 1), dt = quadratic(m, x, 3);
    return m.self_gated_second_derivative(t, x * dt * dt, quadratic(m, x, 6) * 2);
  }
  FA_FORMULA quadratic(const M& m, V x, int weight) {
    constexpr double kLinear = 1.59576912160573071176;    // sqrt(8 / pi)
    const V square = m.at_most(x * x, m.constant(1024));  // Saturated long before; avoids inf * 0.
    return m.fma(square, m.constant(weight * 0.044715 * kLinear), m.constant(kLinear));
  }
};

// y = x sigmoid(a x), for a > 0
struct Silu : Activation<Shape::kSmooth, Use::kCommon> {
  static constexpr auto kName = "silu";
  FA_FORMULA value(const M& m, V x) { return x * m.sigmoid(x * m.a); }
  FA_FORMULA derivative(const M& m, V x) { return m.self_gated_derivative(x * m.a, x * m.a); }
  FA_FORMULA second_derivative(const M& m, V x) {
    return m.self_gated_second_derivative(x * m.a, x * m.a, m.constant(2)) * m.a;
  }
};

// y = a x > b ? x : log(1 + exp(a x)) / a,   y' = sigmoid(a x)
struct Softplus : Activation<Shape::kSmooth, Use::kRare> {
  static constexpr auto kName = "softplus";
  FA_FORMULA value(const M& m, V x) {
    const V t = x * m.a;
    const V curve = (t > 0 ? x : V{}) + m.divide_by_parameter(m.log1p_exp(-m.abs(t)), m.a);
    return t > m.b ? x : curve;
  }
  FA_FORMULA derivative(const M& m, V x) {
    const V curve = m.sigmoid(x * m.a);
    return x * m.a > m.b ? m.constant(1) : curve;
  }
  FA_FORMULA second_derivative(const M& m, V x) {
    const V curve = Sigmoid::derivative(m, x * m.a) * m.a;
    return x * m.a >= m.b ? V{} : curve;
  }
};

// y = x t, where t = tanh(log(1 + E)) = (E^2 + 2 E) / (E^2 + 2 E + 2) and E = exp(x).
// t' = 4 E (E + 1) / (E^2 + 2 E + 2)^2,   t'' = t' (1 - (1 + 2 t) sigmoid(x))
struct Mish : Activation<Shape::kSmooth, Use::kCommon> {
  static constexpr auto kName = "mish";

  template <class V>
  struct Gate {
    V t, dt;
  };
  // For x > 0 both fractions are reduced by powers of E, so that only e = exp(-|x|) appears.
  FA_FORMULA gate(const M& m, V x) {
    const V e = m.exp(-m.abs(x)), square = e * e;
    const V numerator = (x < 0 ? square : m.constant(1)) + (e + e);
    const V denominator = m.fma(x < 0 ? m.constant(1) : square, m.constant(2), numerator);
    const V r = m.divide(m.constant(2), denominator);
    return Gate<V>{m.divide(numerator, denominator), (x < 0 ? e : square) * (e + 1) * r * r};
  }
  FA_FORMULA value(const M& m, V x) { return x * gate(m, x).t; }
  FA_FORMULA derivative(const M& m, V x) { return m.fma(x, gate(m, x).dt, gate(m, x).t); }
  FA_FORMULA second_derivative(const M& m, V x) {
    const Gate<V> g = gate(m, x);
    return g.dt * m.fma(x, 1 - (g.t * 2 + 1) * m.sigmoid(x), m.constant(2));
  }
};

// y = x > 0 ? x : a x
struct Prelu : Activation<Shape::kSmooth, Use::kRare> {
  static constexpr auto kName = "prelu";
  static constexpr int kLearned = 1;
  FA_FORMULA value(const M& m, V x) { return LeakyRelu::value(m, x); }
  FA_FORMULA derivative(const M& m, V x) { return x > 0 ? m.constant(1) : m.a; }
  FA_FORMULA gradient_of_a(const M&, V x, V grad) { return x > 0 ? V{} : x * grad; }
};

// y = x + r sin^2(a x), where r = 1 / (b + 1e-9).
// dy/dx = 1 + a r sin(2 a x),   dy/da = x r sin(2 a x),   dy/db = -r^2 sin^2(a x)
struct Snake : Activation<Shape::kSmooth, Use::kRare> {
  static constexpr auto kName = "snake";
  static constexpr int kLearned = 2;
  FA_FORMULA value(const M& m, V x) { return m.fma(m.sin_squared(x * m.a), r(m, x), x); }
  FA_FORMULA derivative(const M& m, V x) { return m.fma(wave(m, x), m.a, m.constant(1)); }
  FA_FORMULA gradient_of_a(const M& m, V x, V grad) { return wave(m, x) * x * grad; }
  FA_FORMULA gradient_of_b(const M& m, V x, V grad) {
    return m.sin_squared(x * m.a) * (r(m, x) * -r(m, x)) * grad;
  }
  FA_FORMULA r(const M& m, V) { return 1 / (m.b + m.constant(1e-9)); }
  FA_FORMULA wave(const M& m, V x) { return m.sin_of_twice(x * m.a) * r(m, x); }
};

template <class... Members>
struct ActivationList {
  // Calls `visit` with the member at `position`.
  template <class Visit>
  static void visit(int position, Visit&& visit) {
    ((position-- == 0 && (visit(Members{}), true)) || ...);
  }
};

// A launch names an activation by its position here.
using Activations =
    ActivationList<Identity, Threshold, LeakyRelu, Hardtanh, Hardshrink, Softshrink, Step,
                   StepStraightThrough, SquaredRelu, Hardsigmoid, Hardswish, Sigmoid, Tanh,
                   Tanhshrink, Softsign, Elu, Gelu, GeluTanh, Silu, Softplus, Mish, Prelu, Snake>;

}  // namespace fused_act

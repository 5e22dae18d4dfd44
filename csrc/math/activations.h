// Each activation, once, for scalars and SIMD vectors alike.
//
// `m` offers the functions of elementary.h, and the activation's parameters as `m.a` and `m.b`.
#pragma once

#include "scalar.h"

namespace fused_act {

// What backward needs to know of x.
enum class Shape {
  kFlat,             // Nothing: the gradient is 0.
  kLinear,           // Nothing: the slope is 1.
  kRectified,        // `active`: the slope is 1 there, and elsewhere the gradient is replaced by 0.
  kLeaky,            // `active`: the slope is 1 there, and `m.a` elsewhere.
  kSmooth,           // `slope`, and its own derivative, `curvature`.
  kSmoothRectified,  // Those, and `active` as for kRectified.
};

// When `slope_at_output` can stand in for `slope`. Its derivative is `curvature_at_output`.
enum class FromOutput { kNever, kAlways, kInPlaceIfPositiveA };

template <Shape kItsShape, FromOutput kItsFromOutput = FromOutput::kNever>
struct Activation {
  static constexpr Shape kShape = kItsShape;
  static constexpr FromOutput kFromOutput = kItsFromOutput;
};

#define FA_FORMULA            \
  template <class M, class V> \
  static FA_INLINE auto

struct Identity : Activation<Shape::kLinear> {
  static constexpr auto kName = "identity";
  FA_FORMULA value(const M&, V x) { return x; }
};

// ReLU too. The comparisons are arranged so that NaN passes, forward and backward.
struct Threshold : Activation<Shape::kRectified> {
  static constexpr auto kName = "threshold";
  FA_FORMULA value(const M& m, V x) { return x <= m.a ? m.b : x; }
  FA_FORMULA active(const M& m, V x) { return !(x <= m.a); }
};

struct LeakyRelu : Activation<Shape::kLeaky> {
  static constexpr auto kName = "leaky_relu";
  FA_FORMULA value(const M& m, V x) { return active(m, x) ? x : x * m.a; }
  FA_FORMULA active(const M&, V x) { return x > 0; }
};

struct Relu6 : Activation<Shape::kRectified> {
  static constexpr auto kName = "relu6";
  FA_FORMULA value(const M& m, V x) { return m.at_most(m.at_least(x, V{}), m.constant(6)); }
  FA_FORMULA active(const M&, V x) { return !((x <= 0) | (x >= 6)); }
};

struct Step : Activation<Shape::kFlat> {
  static constexpr auto kName = "step";
  FA_FORMULA value(const M& m, V x) { return x >= 0 ? m.constant(1) : x < 0 ? V{} : x; }
};

struct StepStraightThrough : Activation<Shape::kRectified> {
  static constexpr auto kName = "step_straight_through";
  FA_FORMULA value(const M& m, V x) { return Step::value(m, x); }
  FA_FORMULA active(const M& m, V x) { return m.abs(x) <= 1; }
};

struct SquaredRelu : Activation<Shape::kSmoothRectified> {
  static constexpr auto kName = "squared_relu";
  FA_FORMULA value(const M&, V x) { return x <= 0 ? V{} : x * x; }
  FA_FORMULA slope(const M&, V x) { return x + x; }
  FA_FORMULA curvature(const M& m, V) { return m.constant(2); }
  FA_FORMULA active(const M&, V x) { return !(x <= 0); }
};

struct Sigmoid : Activation<Shape::kSmooth, FromOutput::kAlways> {
  static constexpr auto kName = "sigmoid";
  FA_FORMULA value(const M& m, V x) { return m.sigmoid(x); }
  FA_FORMULA slope(const M& m, V x) { return slope_at_output(m, value(m, x)); }
  FA_FORMULA slope_at_output(const M&, V y) { return (1 - y) * y; }
  FA_FORMULA curvature(const M& m, V x) {
    return curvature_at_output(m, value(m, x)) * slope(m, x);
  }
  FA_FORMULA curvature_at_output(const M&, V y) { return 1 - (y + y); }
};

struct Tanh : Activation<Shape::kSmooth, FromOutput::kAlways> {
  static constexpr auto kName = "tanh";
  FA_FORMULA value(const M& m, V x) { return m.tanh(x); }
  FA_FORMULA slope(const M& m, V x) { return slope_at_output(m, value(m, x)); }
  FA_FORMULA slope_at_output(const M& m, V y) { return m.fma(-y, y, m.constant(1)); }
  FA_FORMULA curvature(const M& m, V x) {
    return curvature_at_output(m, value(m, x)) * slope(m, x);
  }
  FA_FORMULA curvature_at_output(const M&, V y) { return -(y + y); }
};

// Alpha is `a`. `b` scales the whole curve, which makes SELU.
struct Elu : Activation<Shape::kSmooth, FromOutput::kInPlaceIfPositiveA> {
  static constexpr auto kName = "elu";
  FA_FORMULA value(const M& m, V x) {
    const V negative_side = m.expm1(-m.abs(x)) * (m.a * m.b);
    return x > 0 ? x * m.b : negative_side;
  }
  FA_FORMULA slope(const M& m, V x) {
    const V negative_side = m.exp(-m.abs(x)) * (m.a * m.b);
    return x > 0 ? m.b : negative_side;
  }
  FA_FORMULA slope_at_output(const M& m, V y) { return y > 0 ? m.b : y + m.a * m.b; }
  FA_FORMULA curvature(const M& m, V x) {
    const V negative_side = slope(m, x);
    return x >= 0 ? V{} : negative_side;
  }
  FA_FORMULA curvature_at_output(const M& m, V y) { return y < 0 ? m.constant(1) : V{}; }
};

struct Gelu : Activation<Shape::kSmooth> {
  static constexpr auto kName = "gelu";
  static constexpr double kPeakDensity = 0.39894228040143267794;  // 1 / sqrt(2 pi)
  FA_FORMULA value(const M& m, V x) { return x * m.normal_cdf(x); }
  FA_FORMULA slope(const M& m, V x) {
    return m.fma(x * m.constant(kPeakDensity), m.gaussian(x), m.normal_cdf(x));
  }
  FA_FORMULA curvature(const M& m, V x) {
    return m.fma(-x, x, m.constant(2)) * (m.gaussian(x) * m.constant(kPeakDensity));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail.
struct GeluTanh : Activation<Shape::kSmooth> {
  static constexpr auto kName = "gelu_tanh";
  FA_FORMULA value(const M& m, V x) { return x * m.sigmoid(x * quadratic(m, x, 1)); }
  FA_FORMULA slope(const M& m, V x) {
    return m.self_gated_slope(x * quadratic(m, x, 1), x * quadratic(m, x, 3));
  }
  FA_FORMULA curvature(const M& m, V x) {
    const V rate = quadratic(m, x, 3);
    return m.self_gated_curvature(x * quadratic(m, x, 1), x * rate * rate, quadratic(m, x, 6) * 2);
  }
  FA_FORMULA quadratic(const M& m, V x, int weight) {
    constexpr double kLinear = 1.59576912160573071176;    // sqrt(8 / pi)
    const V square = m.at_most(x * x, m.constant(1024));  // Saturated long before; avoids inf * 0.
    return m.fma(square, m.constant(weight * 0.044715 * kLinear), m.constant(kLinear));
  }
};

struct Silu : Activation<Shape::kSmooth> {
  static constexpr auto kName = "silu";
  FA_FORMULA value(const M& m, V x) { return x * m.sigmoid(x); }
  FA_FORMULA slope(const M& m, V x) { return m.self_gated_slope(x, x); }
  FA_FORMULA curvature(const M& m, V x) { return m.self_gated_curvature(x, x, m.constant(2)); }
};

// Beta is `a`, and the threshold `b`.
struct Softplus : Activation<Shape::kSmooth> {
  static constexpr auto kName = "softplus";
  FA_FORMULA value(const M& m, V x) {
    const V t = x * m.a;
    const V curve = (t > 0 ? x : V{}) + m.divide_by_parameter(m.log1p_exp(-m.abs(t)), m.a);
    return t > m.b ? x : curve;
  }
  FA_FORMULA slope(const M& m, V x) {
    const V curve = m.sigmoid(x * m.a);
    return x * m.a > m.b ? m.constant(1) : curve;
  }
  FA_FORMULA curvature(const M& m, V x) {
    const V curve = Sigmoid::slope(m, x * m.a) * m.a;
    return x * m.a >= m.b ? V{} : curve;
  }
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
using Activations = ActivationList<Identity, Threshold, LeakyRelu, Relu6, Step, StepStraightThrough,
                                   SquaredRelu, Sigmoid, Tanh, Elu, Gelu, GeluTanh, Silu, Softplus>;

}  // namespace fused_act

"""The functors of csrc/math/activations.h, under the same names.

Each returns its value, its slope and where it is active; the functor's shape says which of the
last two count. A `_curvature` function returns those three, and then the slope's derivative.
"""

import triton
import triton.language as tl

from . import elementary as m

PEAK_DENSITY = tl.constexpr(0.3989422804014327)


@triton.jit
def identity(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return x, 1.0, True


@triton.jit
def threshold(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x <= a, b, x), 1.0, ~(x <= a)


@triton.jit
def leaky_relu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x > 0, x, x * a), 1.0, x > 0


@triton.jit
def relu6(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return m.at_most(m.at_least(x, 0.0), 6.0), 1.0, ~((x <= 0) | (x >= 6))


@triton.jit
def step(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x >= 0, 1.0, tl.where(x < 0, 0.0, x)), 1.0, tl.abs(x) <= 1


step_straight_through = step


@triton.jit
def squared_relu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x <= 0, 0.0, x * x), x + x, ~(x <= 0)


@triton.jit
def sigmoid_slope_at_output(y: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (1 - y) * y


@triton.jit
def sigmoid(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    y = m.sigmoid(x, NARROW)
    return y, sigmoid_slope_at_output(y, a, b), True


@triton.jit
def tanh_slope_at_output(y: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.fma(-y, y, m.constant(y, 1.0))


@triton.jit
def tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    e = m.expm1(tl.abs(x) * -2, NARROW)
    y = m.copysign(m.divide(e, e + 2, NARROW), x)
    return y, tanh_slope_at_output(y, a, b), True


@triton.jit
def elu_slope_at_output(y: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(y > 0, b, y + a * b)


@triton.jit
def elu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    y = tl.where(x > 0, x * b, m.expm1(-tl.abs(x), NARROW) * (a * b))
    return y, tl.where(x > 0, b, m.exp(-tl.abs(x), NARROW) * (a * b)), True


@triton.jit
def gelu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    cdf, gaussian = m.normal_cdf(x, NARROW)
    return x * cdf, tl.fma(x * m.constant(x, PEAK_DENSITY), gaussian, cdf), True


@triton.jit
def _quadratic(x: tl.tensor, WEIGHT: tl.constexpr) -> tl.tensor:
    linear: tl.constexpr = 1.5957691216057308
    square = m.at_most(x * x, 1024.0)
    return tl.fma(square, m.constant(x, WEIGHT * 0.044715 * linear), m.constant(x, linear))


@triton.jit
def gelu_tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    gate, slope = m.self_gated(x * _quadratic(x, 1), x * _quadratic(x, 3), NARROW)
    return x * gate, slope, True


@triton.jit
def silu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    gate, slope = m.self_gated(x, x, NARROW)
    return x * gate, slope, True


@triton.jit
def softplus(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    t = x * a
    excess = m.divide_by_parameter(m.log1p_exp(-tl.abs(t), NARROW), a, NARROW)
    curve = tl.where(t > 0, x, 0.0) + excess
    return tl.where(t > b, x, curve), tl.where(t > b, 1.0, m.sigmoid(t, NARROW)), True


@triton.jit
def squared_relu_curvature(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr
) -> tl.tuple:
    return squared_relu(x, a, b, NARROW), 2.0


@triton.jit
def sigmoid_curvature_at_output(
    y: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr
) -> tl.tuple:
    return (y, sigmoid_slope_at_output(y, a, b), True), 1 - (y + y)


@triton.jit
def sigmoid_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    first, by_output = sigmoid_curvature_at_output(m.sigmoid(x, NARROW), a, b, NARROW)
    return first, by_output * first[1]


@triton.jit
def tanh_curvature_at_output(
    y: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr
) -> tl.tuple:
    return (y, tanh_slope_at_output(y, a, b), True), -(y + y)


@triton.jit
def tanh_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    first, by_output = tanh_curvature_at_output(tanh(x, a, b, NARROW)[0], a, b, NARROW)
    return first, by_output * first[1]


@triton.jit
def elu_curvature_at_output(
    y: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr
) -> tl.tuple:
    return (y, elu_slope_at_output(y, a, b), True), tl.where(y < 0, 1.0, 0.0)


@triton.jit
def elu_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    first = elu(x, a, b, NARROW)
    return first, tl.where(x >= 0, 0.0, first[1])


@triton.jit
def gelu_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    density = m.normal_cdf(x, NARROW)[1] * m.constant(x, PEAK_DENSITY)
    return gelu(x, a, b, NARROW), tl.fma(-x, x, m.constant(x, 2.0)) * density


@triton.jit
def gelu_tanh_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    t, rate = x * _quadratic(x, 1), _quadratic(x, 3)
    curvature = m.self_gated_curvature(t, x * rate * rate, _quadratic(x, 6) * 2, NARROW)
    return gelu_tanh(x, a, b, NARROW), curvature


@triton.jit
def silu_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return silu(x, a, b, NARROW), m.self_gated_curvature(x, x, m.constant(x, 2.0), NARROW)


@triton.jit
def softplus_curvature(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    curvature = tl.where(x * a >= b, 0.0, sigmoid(x * a, a, b, NARROW)[1] * a)
    return softplus(x, a, b, NARROW), curvature

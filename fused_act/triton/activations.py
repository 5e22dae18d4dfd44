"""The functors of csrc/activations.h, under the same names.

Each returns its value, its slope and where it is active; the functor's shape says which of the
last two count.
"""

import triton
import triton.language as tl

from . import elementary as m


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
    e = m.expm1(tl.abs(x) * -2)
    y = m.copysign(m.divide(e, e + 2, NARROW), x)
    return y, tanh_slope_at_output(y, a, b), True


@triton.jit
def elu_slope_at_output(y: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(y > 0, b, y + a * b)


@triton.jit
def elu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    y = tl.where(x > 0, x * b, m.expm1(-tl.abs(x)) * (a * b))
    return y, tl.where(x > 0, b, m.exp(-tl.abs(x), NARROW) * (a * b)), True


@triton.jit
def gelu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    cdf, gaussian = m.normal_cdf(x, NARROW)
    return x * cdf, tl.fma(x * m.constant(x, 0.3989422804014327), gaussian, cdf), True


@triton.jit
def gelu_tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    linear: tl.constexpr = 1.5957691216057308
    square = m.at_most(x * x, 1024.0)
    t = x * tl.fma(square, m.constant(x, 0.044715 * linear), m.constant(x, linear))
    lever = x * tl.fma(square, m.constant(x, 3 * 0.044715 * linear), m.constant(x, linear))
    gate, slope = m.self_gated(t, lever, NARROW)
    return x * gate, slope, True


@triton.jit
def silu(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    gate, slope = m.self_gated(x, x, NARROW)
    return x * gate, slope, True


@triton.jit
def softplus(x: tl.tensor, a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    t = x * a
    excess = m.log1p_exp(-tl.abs(t), NARROW)
    if NARROW or x.dtype == tl.float64:
        excess /= a
    else:
        excess = tl.div_rn(excess, tl.broadcast_to(a, x.shape))
    curve = tl.where(t > 0, x, 0.0) + excess
    return tl.where(t > b, x, curve), tl.where(t > b, 1.0, m.sigmoid(t, NARROW)), True

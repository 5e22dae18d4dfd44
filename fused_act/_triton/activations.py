"""The functors of csrc/math/activations.h, under the same names. The equations are there.

`p` is the parameters (a, b, c). Each function returns the value, the derivative and where the
activation is active; the functor's shape says which of the last two count. A smooth one has a
`_second_derivative`. A learned one has `_gradients` instead, which gives a's and b's.
"""

import triton
import triton.language as tl

from . import elementary as m

PEAK_DENSITY = tl.constexpr(0.3989422804014327)


@triton.jit
def identity(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return x, 1.0, True


@triton.jit
def threshold(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x <= p[0], p[1], x), 1.0, ~(x <= p[0])


@triton.jit
def leaky_relu(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x > 0, x, x * p[0]), 1.0, x > 0


@triton.jit
def hardtanh(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return m.at_most(m.at_least(x, p[0]), p[1]), 1.0, ~((x <= p[0]) | (x >= p[1]))


@triton.jit
def hardshrink(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(tl.abs(x) <= p[0], 0.0, x), 1.0, ~(tl.abs(x) <= p[0])


@triton.jit
def softshrink(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return x - m.at_most(m.at_least(x, -p[0]), p[0]), 1.0, ~(tl.abs(x) <= p[0])


@triton.jit
def step(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x >= 0, 1.0, tl.where(x < 0, 0.0, x)), 1.0, tl.abs(x) <= 1


step_straight_through = step


@triton.jit
def squared_relu(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x <= 0, 0.0, x * x), x + x, ~(x <= 0)


@triton.jit
def squared_relu_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return 2.0


@triton.jit
def hardsigmoid(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    y = m.divide_by_parameter(m.at_most(m.at_least(x + 3, 0.0), 6.0), m.constant(x, 6.0), NARROW)
    return y, m.constant(x, 1 / 6), tl.abs(x) < 3


@triton.jit
def hardsigmoid_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return 0.0


@triton.jit
def hardswish(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    between = tl.fma(x, m.constant(x, 1 / 3), m.constant(x, 0.5))
    return x * hardsigmoid(x, p, NARROW)[0], tl.where(x >= 3, 1.0, between), ~(x <= -3)


@triton.jit
def hardswish_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return tl.where(x < 3, m.constant(x, 1 / 3), 0.0)


@triton.jit
def sigmoid_at_output(y: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return y, (1 - y) * y, True


@triton.jit
def sigmoid_at_output_second_derivative(
    y: tl.tensor, p: tl.tuple, NARROW: tl.constexpr
) -> tl.tensor:
    return 1 - (y + y)


@triton.jit
def sigmoid(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return sigmoid_at_output(m.sigmoid(x, NARROW), p, NARROW)


@triton.jit
def sigmoid_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    y, derivative, _active = sigmoid(x, p, NARROW)
    return sigmoid_at_output_second_derivative(y, p, NARROW) * derivative


@triton.jit
def tanh_at_output(y: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return y, tl.fma(-y, y, m.constant(y, 1.0)), True


@triton.jit
def tanh_at_output_second_derivative(y: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return -(y + y)


@triton.jit
def tanh(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    t = m.tanh(x, p[1], NARROW)
    return t * p[0], tanh_at_output(t, p, NARROW)[1], True


@triton.jit
def tanh_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    t = m.tanh(x, p[1], NARROW)
    return -(t + t) * p[1] * tanh_at_output(t, p, NARROW)[1]


@triton.jit
def tanhshrink(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    t, square = m.tanh(x, 1.0, NARROW), x * x
    tail = tl.fma(square, m.constant(x, -62 / 2835), m.constant(x, 17 / 315))
    series = tl.fma(tl.fma(tail, square, m.constant(x, -2 / 15)), square, m.constant(x, 1 / 3))
    is_near = tl.abs(x) < (1 / 32 if x.dtype == tl.float64 else 1 / 4)
    return tl.where(is_near, x * square * series, x - t), t * t, True


@triton.jit
def tanhshrink_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    t = m.tanh(x, 1.0, NARROW)
    return t * 2 * tanh_at_output(t, p, NARROW)[1]


@triton.jit
def softsign(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    d = tl.abs(x) + 1
    return m.divide_exactly(x, d), m.divide_exactly(tl.full(x.shape, 1, x.dtype), d * d), True


@triton.jit
def softsign_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    size = m.divide_exactly(softsign(x, p, NARROW)[1] * 2, tl.abs(x) + 1)
    return tl.where(x == 0, 0.0, m.copysign(size, -x))


@triton.jit
def elu_at_output(y: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    a, b, c = p
    return y, tl.where(y > 0, b, (y + a * b) * c), True


@triton.jit
def elu_at_output_second_derivative(y: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return tl.where(y < 0, p[2], 0.0)


@triton.jit
def elu(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    a, b, c = p
    y = tl.where(x > 0, x * b, m.expm1(tl.abs(x) * -c, NARROW) * (a * b))
    return y, tl.where(x > 0, b, m.exp(tl.abs(x) * -c, NARROW) * (a * b * c)), True


@triton.jit
def elu_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return tl.where(x >= 0, 0.0, elu(x, p, NARROW)[1] * p[2])


@triton.jit
def gelu(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    cdf, gaussian = m.normal_cdf(x, NARROW)
    return x * cdf, tl.fma(x * m.constant(x, PEAK_DENSITY), gaussian, cdf), True


@triton.jit
def gelu_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    density = m.normal_cdf(x, NARROW)[1] * m.constant(x, PEAK_DENSITY)
    return tl.fma(-x, x, m.constant(x, 2.0)) * density


@triton.jit
def _quadratic(x: tl.tensor, WEIGHT: tl.constexpr) -> tl.tensor:
    linear: tl.constexpr = 1.5957691216057308
    square = m.at_most(x * x, 1024.0)
    return tl.fma(square, m.constant(x, WEIGHT * 0.044715 * linear), m.constant(x, linear))


@triton.jit
def gelu_tanh(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    gate, derivative = m.self_gated(x * _quadratic(x, 1), x * _quadratic(x, 3), NARROW)
    return x * gate, derivative, True


@triton.jit
def gelu_tanh_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    t, dt = x * _quadratic(x, 1), _quadratic(x, 3)
    return m.self_gated_second_derivative(t, x * dt * dt, _quadratic(x, 6) * 2, NARROW)


@triton.jit
def silu(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    gate, derivative = m.self_gated(x * p[0], x * p[0], NARROW)
    return x * gate, derivative, True


@triton.jit
def silu_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return m.self_gated_second_derivative(x * p[0], x * p[0], m.constant(x, 2.0), NARROW) * p[0]


@triton.jit
def softplus(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    t = x * p[0]
    excess = m.divide_by_parameter(m.log1p_exp(-tl.abs(t), NARROW), p[0], NARROW)
    curve = tl.where(t > 0, x, 0.0) + excess
    return tl.where(t > p[1], x, curve), tl.where(t > p[1], 1.0, m.sigmoid(t, NARROW)), True


@triton.jit
def softplus_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    return tl.where(x * p[0] >= p[1], 0.0, sigmoid(x * p[0], p, NARROW)[1] * p[0])


@triton.jit
def _mish_gate(x: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    e = m.exp(-tl.abs(x), NARROW)
    square = e * e
    numerator = tl.where(x < 0, square, 1.0) + (e + e)
    denominator = tl.fma(tl.where(x < 0, 1.0, square), m.constant(x, 2.0), numerator)
    r = m.divide(m.constant(x, 2.0), denominator, NARROW)
    return m.divide(numerator, denominator, NARROW), tl.where(x < 0, e, square) * (e + 1) * r * r


@triton.jit
def mish(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    t, dt = _mish_gate(x, NARROW)
    return x * t, tl.fma(x, dt, t), True


@triton.jit
def mish_second_derivative(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    t, dt = _mish_gate(x, NARROW)
    return dt * tl.fma(x, 1 - (t * 2 + 1) * m.sigmoid(x, NARROW), m.constant(x, 2.0))


@triton.jit
def prelu(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    return tl.where(x > 0, x, x * p[0]), tl.where(x > 0, 1.0, p[0]), True


@triton.jit
def prelu_gradients(x: tl.tensor, p: tl.tuple, grad: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    return (tl.where(x > 0, 0.0, x * grad),)


@triton.jit
def _snake_terms(x: tl.tensor, p: tl.tuple) -> tl.tuple:
    """r, sin^2(a x) and r sin(2 a x)"""
    r = m.divide_exactly(tl.full(x.shape, 1, x.dtype), p[1] + m.constant(x, 1e-9))
    sin_squared, sin_of_twice = m.sines(x * p[0])
    return r, sin_squared, sin_of_twice * r


@triton.jit
def snake(x: tl.tensor, p: tl.tuple, NARROW: tl.constexpr) -> tl.tuple:
    r, sin_squared, wave = _snake_terms(x, p)
    return tl.fma(sin_squared, r, x), tl.fma(wave, p[0], m.constant(x, 1.0)), True


@triton.jit
def snake_gradients(x: tl.tensor, p: tl.tuple, grad: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    r, sin_squared, wave = _snake_terms(x, p)
    return wave * x * grad, sin_squared * (r * -r) * grad

"""The functions of csrc/math/elementary.h, on the same polynomials.

Triton's own exp is good to only a few bits less than fp32 for large arguments, and flushes to
zero. NARROW says that the result will be rounded to 16 bits, where it is good enough.
"""

import triton
import triton.language as tl

from .._core.extension import native

LOG2_E = tl.constexpr(1.4426950408889634)
TAIL_KNEE = tl.constexpr(native.TAIL_KNEE)
PI = tl.constexpr(3.141592653589793)
EXPM1, ATANH, GAUSSIAN, NORMAL_TAIL, SINE = (
    tl.constexpr((native.FLOAT32_POLYNOMIALS[name], native.FLOAT64_POLYNOMIALS[name]))
    for name in ("expm1", "atanh", "gaussian", "normal_tail", "sine")
)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def constant(like: tl.tensor, value: tl.constexpr) -> tl.tensor:
    """A literal would be rounded to fp32 on its way into `tl.fma` or `tl.where`."""
    return tl.full((), value, like.dtype)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return x
    elif x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def store_rounded(pointer: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    dtype: tl.constexpr = pointer.dtype.element_ty
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter would truncate.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        tl.store(pointer, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), live)
    elif dtype == tl.float64:
        tl.store(pointer, x, live)
    else:
        tl.store(pointer, x.to(tl.float32).to(dtype), live)


@triton.jit
def copysign(size: tl.tensor, sign: tl.tensor) -> tl.tensor:
    bits: tl.constexpr = tl.uint64 if size.dtype == tl.float64 else tl.uint32
    sign_bit = tl.full((), 1 << (size.dtype.primitive_bitwidth - 1), bits)
    joined = (size.to(bits, bitcast=True) & (sign_bit - 1)) | (
        sign.to(bits, bitcast=True) & sign_bit
    )
    return joined.to(size.dtype, bitcast=True)


@triton.jit
def at_least(x: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.where(x < low, low, x)


@triton.jit
def at_most(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.where(x > high, high, x)


@triton.constexpr_function
def takes_ptx() -> bool:
    return not INTERPRETED and tl.target_info.is_cuda()


@triton.jit
def _approximate_reciprocal(x: tl.tensor) -> tl.tensor:
    if not takes_ptx():
        return 1 / x
    else:  # `/` would spend as many instructions again on the range of x.
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def divide(a: tl.tensor, b: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    """For a `b` near 1. In fp32, one correction makes up for the approximation."""
    if b.dtype == tl.float64:
        return a / b
    else:
        reciprocal = _approximate_reciprocal(b)
        quotient = a * reciprocal
        return quotient if NARROW else tl.fma(tl.fma(-quotient, b, a), reciprocal, quotient)


@triton.jit
def _horner(x: tl.tensor, POLYNOMIALS: tl.constexpr) -> tl.tensor:
    terms: tl.constexpr = POLYNOMIALS[1 if x.dtype == tl.float64 else 0]
    total = tl.full(x.shape, terms[0], x.dtype)
    for i in tl.static_range(1, len(terms)):
        total = tl.fma(total, x, constant(x, terms[i]))
    return total


@triton.jit
def _nearest_power(x: tl.tensor, FACTOR: tl.constexpr, HEADROOM: tl.constexpr) -> tl.tuple:
    """The integer n nearest to x * FACTOR, and 2^(n + HEADROOM)."""
    bits: tl.constexpr = x.dtype.fp_mantissa_width
    rounder = constant(x, 1.5 * 2**bits + x.dtype.exponent_bias + HEADROOM)
    shifted = tl.fma(x, constant(x, FACTOR), rounder)
    power = shifted.to(tl.uint64 if x.dtype == tl.float64 else tl.uint32, bitcast=True) << bits
    return shifted - rounder, power.to(x.dtype, bitcast=True)


@triton.jit
def _reduce(x: tl.tensor, HEADROOM: tl.constexpr) -> tl.tuple:
    """exp(x) * 2^HEADROOM = scale * (1 + fraction)"""
    wide: tl.constexpr = x.dtype == tl.float64
    n, scale = _nearest_power(x, LOG2_E, HEADROOM)
    r = tl.fma(n, constant(x, -0.693145751953125 if wide else -0.693359375), x)
    r = tl.fma(n, constant(x, -1.4286068203094173e-6 if wide else 2.1219444e-4), r)
    return scale, tl.fma(r * r, _horner(r, EXPM1), r)


@triton.jit
def _exp_and_its_error(nonpositive: tl.tensor) -> tl.tuple:
    headroom: tl.constexpr = nonpositive.dtype.fp_mantissa_width + 3
    floor = constant(nonpositive, -(nonpositive.dtype.exponent_bias + headroom) / LOG2_E)
    scale, fraction = _reduce(at_least(nonpositive, floor), headroom)
    rounded, descale = tl.fma(fraction, scale, scale), constant(scale, 0.5**headroom)
    return rounded * descale, tl.fma(fraction, scale, scale - rounded) * descale


@triton.jit
def exp(nonpositive: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    if NARROW:
        root = tl.exp2(nonpositive * (LOG2_E / 2))
        return root * root  # The product reaches the subnormals.
    else:
        return _exp_and_its_error(nonpositive)[0]


@triton.jit
def expm1(nonpositive: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    if NARROW:
        x = nonpositive
        cubic = tl.fma(tl.fma(x, constant(x, 1 / 24), constant(x, 1 / 6)), x, constant(x, 0.5))
        return tl.where(x > -0.125, tl.fma(x * x, cubic, x), tl.exp2(x * LOG2_E) - 1)
    else:
        scale, fraction = _reduce(at_least(nonpositive, -40.0), 0)
        return tl.fma(fraction, scale, scale - 1)


@triton.jit
def divide_exactly(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In fp32, Triton's `/` is an approximation."""
    if a.dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, tl.broadcast_to(b, a.shape))


@triton.jit
def divide_by_parameter(x: tl.tensor, parameter: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    if NARROW:
        return x * (1 / parameter)
    else:
        return divide_exactly(x, parameter)


@triton.jit
def log1p_exp(nonpositive: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    e = exp(nonpositive, NARROW)
    s = divide(e, e + 2, NARROW)
    series = s * s * _horner(s * s, ATANH)
    if NARROW:
        return tl.fma(s, series, s + s)
    else:
        error = tl.fma(-s, e, e - (s + s)) + _exp_and_its_error(nonpositive)[1]
        return (s + s) + tl.fma(s, series - error, error)


@triton.jit
def self_gated(t: tl.tensor, x_dt: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    """sigmoid(t), and the derivative of x sigmoid(t)."""
    e = exp(-tl.abs(t), NARROW)
    numerator = tl.where(t < 0, e, 1.0)
    r = divide(constant(t, 1.0), e + 1, NARROW)
    return divide(numerator, e + 1, NARROW), tl.fma(x_dt, e * r, numerator) * r


@triton.jit
def self_gated_second_derivative(
    t: tl.tensor, x_dt_squared: tl.tensor, d2_xt: tl.tensor, NARROW: tl.constexpr
) -> tl.tensor:
    e = exp(-tl.abs(t), NARROW)
    r = divide(constant(t, 1.0), e + 1, NARROW)
    return tl.fma(tl.abs(x_dt_squared), (e - 1) * r, d2_xt) * (e * r) * r


@triton.jit
def tanh(x: tl.tensor, rate: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    e = expm1(tl.abs(x) * (rate * -2), NARROW)
    return copysign(divide(e, e + 2, NARROW), x)


@triton.jit
def _small_sin(u: tl.tensor) -> tl.tensor:
    return tl.fma(u * (u * u), _horner(u * u, SINE), u)


@triton.jit
def sines(x: tl.tensor) -> tl.tuple:
    """sin^2(x) and sin(2 x)"""
    wide: tl.constexpr = x.dtype == tl.float64
    n = _nearest_power(x, 1 / PI, 0)[0]
    u = tl.fma(n, constant(x, -3.141592502593994 if wide else -3.140625), x)
    u = tl.fma(n, constant(x, -1.5099578831723193e-7 if wide else -9.67502593994140625e-4), u)
    u = tl.fma(n, constant(x, -1.0780605716316238e-14 if wide else -1.5099579909783764e-7), u)
    u = tl.fma(_nearest_power(u, 1 / PI, 0)[0], constant(x, -PI), u)  # n may be one off.
    u = at_most(at_least(u, -1.625), 1.625)
    s = _small_sin(u)
    return s * s, s * _small_sin(constant(x, PI / 2) - tl.abs(u)) * 2


@triton.jit
def sigmoid(x: tl.tensor, NARROW: tl.constexpr) -> tl.tensor:
    return self_gated(x, x, NARROW)[0]


@triton.jit
def normal_cdf(x: tl.tensor, NARROW: tl.constexpr) -> tl.tuple:
    """Also returns exp(-x^2 / 2)."""
    size = at_most(tl.abs(x), constant(x, 37.66 if x.dtype == tl.float64 else 13.27))
    if NARROW:
        gaussian = tl.exp2(x * x * (-LOG2_E / 2))
    else:
        n, scale = _nearest_power(size * size, -LOG2_E / 2, 0)
        r = tl.fma(n, constant(x, 2 / LOG2_E), size * size)
        gaussian = tl.fma(r, _horner(r, GAUSSIAN), constant(x, 1.0)) * scale
    u = divide(size, size + TAIL_KNEE, NARROW)
    tail = gaussian * tl.fma(u, _horner(u, NORMAL_TAIL), constant(x, 0.5))
    return tl.where(x < 0, tail, 1 - tail), gaussian

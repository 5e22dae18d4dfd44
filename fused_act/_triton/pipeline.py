"""csrc/kernel/pipeline.h in Triton, for one step of the kernel in `elementwise`.

FEATURES is a compile-time constant: what a call does not use is not in its kernel. `io` is a step
of `strip`, with what was fetched for it. MORE is the activation's `_second_derivative` in double
backward, and a learned one's `_gradients` in backward.
"""

import triton
import triton.language as tl

from .._core.extension import native
from . import elementary as m
from . import strip
from .strip import (
    GATE,
    GRAD,
    GRAD_GATE,
    GRAD_GRAD,
    GRAD_RESIDUAL,
    INPUT,
    OUTPUT,
    PASSED,
    POSITIVE,
    RESIDUAL,
    SKIP,
    UPSTREAM,
)

_FEATURES = {name: tl.constexpr(bit) for name, bit in native.FEATURES.items()}
WITH_BIAS = _FEATURES["WithBias"]
WITH_NORM = _FEATURES["WithNorm"]
WITH_RESIDUAL = _FEATURES["WithResidual"]
WITH_GATE = _FEATURES["WithGate"]
WITH_SIGMOID_GATE = _FEATURES["WithSigmoidGate"]
WITH_GAIN = _FEATURES["WithGain"]
WITH_CLAMP = _FEATURES["WithClamp"]
WITH_DROPOUT = _FEATURES["WithDropout"]
WITH_PASSED = _FEATURES["WithPassed"]
WITH_POSITIVE = _FEATURES["WithPositive"]
FROM_MASKS = _FEATURES["FromMasks"]
FROM_OUTPUT = _FEATURES["FromOutput"]
WANT_INPUT = _FEATURES["WantInput"]
WANT_RESIDUAL = _FEATURES["WantResidual"]
WANT_GATE = _FEATURES["WantGate"]
WANT_SUMS = _FEATURES["WantSums"]
THROUGH_STATISTICS = _FEATURES["ThroughStatistics"]
OF_GATE = _FEATURES["OfGate"]
WANT_GRAD = _FEATURES["WantGrad"]
WITH_SKIP = _FEATURES["WithSkip"]
WITH_LEARNED = _FEATURES["WithLearned"]
SUMS_APART = _FEATURES["SumsApart"]
KEPT_FROM_MASK = _FEATURES["KeptFromMask"]

# The enumerations of csrc/kernel/launch.h and csrc/math/activations.h.
FORWARD, BACKWARD, MOMENTS, DOUBLE_BACKWARD = map(tl.constexpr, range(4))
CENTER, SCALE, BIAS, GRAD_LINEAR, GRAD_CONSTANT = map(tl.constexpr, range(5))
LEARNED_A, LEARNED_B = CENTER, SCALE
FLAT, LINEAR, RECTIFIED, LEAKY, SMOOTH, SMOOTH_RECTIFIED = map(tl.constexpr, range(6))


@triton.jit
def _pre_activation(io: tl.tuple, tables: tl.tuple, FEATURES: tl.constexpr) -> tl.tensor:
    z = strip.load(io, INPUT)
    if WITH_NORM & FEATURES:
        z = tl.fma(z - tables[CENTER], tables[SCALE], tables[BIAS])
    elif WITH_BIAS & FEATURES:
        z += tables[BIAS]
    if WITH_RESIDUAL & FEATURES:
        z += strip.load(io, RESIDUAL)
    return z


@triton.jit
def _load_gate(io: tl.tuple, FEATURES: tl.constexpr, NARROW: tl.constexpr) -> tl.tensor:
    gate = strip.load(io, GATE)
    if WITH_SIGMOID_GATE & FEATURES:
        gate = m.sigmoid(gate, NARROW)
    return gate


@triton.jit
def _through_activation(
    grad: tl.tensor, derivative: tl.tensor, active: tl.tensor, a: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    if SHAPE == FLAT:
        return tl.zeros_like(grad)
    else:
        return tl.where(active, grad * derivative, grad * a if SHAPE == LEAKY else 0.0)


@triton.jit
def _forward(
    io: tl.tuple,
    tables: tl.tuple,
    scalars: tl.tuple,
    dropout: tl.tuple,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    p, gain, clamp, keep_scale = scalars
    y, _derivative, active = ACTIVATION(_pre_activation(io, tables, FEATURES), p, NARROW)
    passed = tl.full(y.shape, 1, tl.int1)
    if FROM_MASKS & FEATURES and SHAPE == RECTIFIED:
        passed = active
    if WITH_POSITIVE & FEATURES:
        strip.store_mask(io, POSITIVE, strip.packed(active))
    if WITH_GAIN & FEATURES:
        y *= gain
    if WITH_GATE & FEATURES:
        y *= _load_gate(io, FEATURES, NARROW)
    if WITH_CLAMP & FEATURES:
        if FROM_MASKS & FEATURES:
            passed &= tl.abs(y) <= clamp
        y = m.at_most(m.at_least(y, -clamp), clamp)
    if WITH_DROPOUT & FEATURES:
        if KEPT_FROM_MASK & FEATURES:
            kept = strip.load_mask(io, PASSED)
        else:
            kept = strip.draw_kept(io, dropout[0], dropout[1])
        y = tl.where(kept, y * keep_scale, 0.0)
    if WITH_PASSED & FEATURES:
        byte = strip.packed(passed)
        if WITH_DROPOUT & FEATURES:
            byte &= strip.packed(kept)
        strip.store_mask(io, PASSED, byte)
    if WITH_SKIP & FEATURES:
        y += strip.load(io, SKIP)
    strip.store(io, OUTPUT, y)


@triton.jit
def _backward(
    io: tl.tuple,
    tables: tl.tuple,
    scalars: tl.tuple,
    ACTIVATION: tl.constexpr,
    MORE: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Returns the two sums' terms. With FROM_OUTPUT, ACTIVATION is the `_at_output` function."""
    p, gain, clamp, keep_scale = scalars
    a = p[0]
    grad = strip.load(io, GRAD)
    if WITH_DROPOUT & FEATURES:
        grad *= keep_scale
    if WITH_PASSED & FEATURES:
        passed = strip.load_mask(io, PASSED)

    if FROM_OUTPUT & FEATURES:
        grad *= ACTIVATION(strip.load(io, INPUT), p, NARROW)[1]
    elif FROM_MASKS & FEATURES:
        if WITH_GAIN & FEATURES:
            grad *= gain
        if SHAPE == LEAKY:
            grad = tl.where(strip.load_mask(io, POSITIVE), grad, grad * a)
        elif SHAPE == FLAT:
            grad = tl.zeros_like(grad)
    else:
        z = _pre_activation(io, tables, FEATURES)
        y, derivative, active = ACTIVATION(z, p, NARROW)
        y *= gain
        gate = m.constant(y, 1.0)
        if WITH_GATE & FEATURES:
            gate = _load_gate(io, FEATURES, NARROW)
        if WITH_CLAMP & FEATURES:
            grad = tl.where(tl.abs(y * gate) <= clamp, grad, 0.0)
        if WANT_GATE & FEATURES:
            grad_gate = grad * y
            if WITH_SIGMOID_GATE & FEATURES:
                grad_gate *= (1 - gate) * gate
            if WITH_PASSED & FEATURES:
                grad_gate = tl.where(passed, grad_gate, 0.0)
            strip.store(io, GRAD_GATE, grad_gate)
        grad *= gate
        if WITH_GAIN & FEATURES:
            grad *= gain
        if WITH_LEARNED & FEATURES:
            terms = MORE(z, p, grad, NARROW)
            if WITH_PASSED & FEATURES:
                terms = [tl.where(passed, term, 0.0) for term in terms]
        grad = _through_activation(grad, derivative, active, a, SHAPE)
    if WITH_PASSED & FEATURES:
        grad = tl.where(passed, grad, 0.0)

    grad_input, weighted = grad, grad
    if WITH_NORM & FEATURES:
        if WANT_RESIDUAL & FEATURES:
            strip.store(io, GRAD_RESIDUAL, grad)
        x = strip.load(io, INPUT) - tables[CENTER]
        weighted = grad * x
        if THROUGH_STATISTICS & FEATURES:
            grad_input = tl.fma(
                grad, tables[SCALE], tl.fma(x, tables[GRAD_LINEAR], tables[GRAD_CONSTANT])
            )
        else:
            grad_input = grad * tables[SCALE]
    if WANT_INPUT & FEATURES:
        strip.store(io, OUTPUT, grad_input)
    if WITH_LEARNED & FEATURES:
        weighted = terms[0]
        if SUMS_APART & FEATURES:
            grad = terms[1]
        elif len(terms) > 1:
            weighted += terms[1]
    return grad, weighted


@triton.jit
def _double_backward(
    io: tl.tuple,
    scalars: tl.tuple,
    ACTIVATION: tl.constexpr,
    MORE: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    p, gain, _clamp, _keep_scale = scalars
    a = p[0]
    upstream = strip.load(io, UPSTREAM)
    if WITH_GAIN & FEATURES:
        upstream *= gain
    both = strip.load(io, GRAD) * upstream
    z = strip.load(io, INPUT)
    value, derivative, active = ACTIVATION(z, p, NARROW)

    gate = m.constant(both, 1.0)
    gate_derivative = gate
    if WITH_GATE & FEATURES:
        gate = _load_gate(io, FEATURES, NARROW)
    if WITH_SIGMOID_GATE & FEATURES:
        gate_derivative = (1 - gate) * gate
    crossed = _through_activation(both * gate_derivative, derivative, active, a, SHAPE)
    if OF_GATE & FEATURES:
        grad_input, grad_grad = crossed, upstream * value * gate_derivative
        grad_gate = both * gate_derivative * (value * (1 - (gate + gate)))
    else:
        grad_input, grad_gate = tl.zeros_like(both), crossed
        grad_grad = _through_activation(upstream * gate, derivative, active, a, SHAPE)
        if SHAPE >= SMOOTH:
            grad_input = _through_activation(both * gate, MORE(z, p, NARROW), active, a, SHAPE)
    if WANT_INPUT & FEATURES:
        strip.store(io, OUTPUT, grad_input)
    if WANT_GATE & FEATURES:
        strip.store(io, GRAD_GATE, grad_gate)
    if WANT_GRAD & FEATURES:
        strip.store(io, GRAD_GRAD, grad_grad)


@triton.jit
def run(
    io: tl.tuple,
    tables: tl.tuple,
    scalars: tl.tuple,
    dropout: tl.tuple,
    PASS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    MORE: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Returns the two sums' terms."""
    if PASS == BACKWARD:
        return _backward(io, tables, scalars, ACTIVATION, MORE, SHAPE, FEATURES, NARROW)
    elif PASS == MOMENTS:
        offset = strip.load(io, INPUT) - tables[CENTER]
        return offset, offset * offset
    else:
        if PASS == FORWARD:
            _forward(io, tables, scalars, dropout, ACTIVATION, SHAPE, FEATURES, NARROW)
        else:
            _double_backward(io, scalars, ACTIVATION, MORE, SHAPE, FEATURES, NARROW)
        return 0.0, 0.0

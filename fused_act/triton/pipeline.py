"""csrc/pipeline.h in Triton, for the kernels of `flat` and `tiled`.

A block is packs x 8 lanes, so that a pack is a mask byte and a 16-byte access. FEATURES is a
compile-time constant: what a call does not use is not in its kernel.

`io` is the operands' pointers and gaps, each pack's first element, the lanes, the gaps before each
element, and which elements and which packs exist.
"""

import triton
import triton.language as tl

from ..extension import native
from . import elementary as m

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

# The enumerations of csrc/launch.h and csrc/activations.h.
FORWARD, BACKWARD, MOMENTS, SECOND = map(tl.constexpr, range(4))
INPUT, RESIDUAL, GATE, GRAD, OUTPUT, GRAD_RESIDUAL, GRAD_GATE = map(tl.constexpr, range(7))
UPSTREAM, GRAD_GRAD = RESIDUAL, GRAD_RESIDUAL
CENTER, SCALE, BIAS, GRAD_TILT, GRAD_SHIFT = map(tl.constexpr, range(5))
PASSED, POSITIVE = map(tl.constexpr, range(2))
FLAT, LINEAR, RECTIFIED, LEAKY, SMOOTH, SMOOTH_RECTIFIED = map(tl.constexpr, range(6))

DENSE, STRIDED, REPEATED = map(tl.constexpr, range(3))


@triton.jit
def _address(io: tl.tuple, SLOT: tl.constexpr, FORMS: tl.constexpr) -> tl.tensor:
    pointers, gaps, first, lane, gaps_before, _live, _live_pack = io
    if FORMS[SLOT] == REPEATED:
        return pointers[SLOT] + (first * 0 + lane)
    elif FORMS[SLOT] == STRIDED:
        return pointers[SLOT] + (first + gaps_before * gaps[SLOT] + lane)
    else:
        return pointers[SLOT] + (first + lane)


@triton.jit
def _load(io: tl.tuple, SLOT: tl.constexpr, FORMS: tl.constexpr) -> tl.tensor:
    return m.widen(tl.load(_address(io, SLOT, FORMS), io[5], other=0.0))


@triton.jit
def _store(io: tl.tuple, SLOT: tl.constexpr, FORMS: tl.constexpr, values: tl.tensor) -> None:
    m.store_rounded(_address(io, SLOT, FORMS), values, io[5])


@triton.jit
def _load_mask(mask: tl.tensor, io: tl.tuple) -> tl.tensor:
    _pointers, _gaps, first, lane, _gaps_before, _live, live_pack = io
    return (tl.load(mask + (first >> 3), live_pack, other=0).to(tl.int32) >> lane & 1) != 0


@triton.jit
def _store_mask(mask: tl.tensor, io: tl.tuple, bits: tl.tensor) -> None:
    _pointers, _gaps, first, lane, _gaps_before, _live, live_pack = io
    byte = tl.sum(tl.where(bits, 1 << lane, 0), 1, keep_dims=True)
    tl.store(mask + (first >> 3), byte.to(tl.uint8), live_pack)


@triton.jit
def _draw_kept(seed: tl.tensor, drop_below: tl.tensor, io: tl.tuple) -> tl.tensor:
    """The stream of csrc/philox.h."""
    byte, lane = io[2] >> 3, io[3]
    low = byte.to(tl.uint32)
    w0, w1, w2, w3 = tl.philox(seed, low, (byte >> 32).to(tl.uint32), low * 0, low * 0)
    word = tl.where(lane < 4, tl.where(lane < 2, w0, w1), tl.where(lane < 6, w2, w3))
    return tl.where((lane & 1) == 0, word & 0xFFFF, word >> 16).to(tl.int32) >= drop_below


@triton.jit
def _pre_activation(
    io: tl.tuple, tables: tl.tuple, FEATURES: tl.constexpr, FORMS: tl.constexpr
) -> tl.tensor:
    z = _load(io, INPUT, FORMS)
    if WITH_NORM & FEATURES:
        z = tl.fma(z - tables[CENTER], tables[SCALE], tables[BIAS])
    elif WITH_BIAS & FEATURES:
        z += tables[BIAS]
    if WITH_RESIDUAL & FEATURES:
        z += _load(io, RESIDUAL, FORMS)
    return z


@triton.jit
def _load_gate(
    io: tl.tuple, FEATURES: tl.constexpr, FORMS: tl.constexpr, NARROW: tl.constexpr
) -> tl.tensor:
    gate = _load(io, GATE, FORMS)
    if WITH_SIGMOID_GATE & FEATURES:
        gate = m.sigmoid(gate, NARROW)
    return gate


@triton.jit
def _through_activation(
    grad: tl.tensor, slope: tl.tensor, active: tl.tensor, a: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    if SHAPE == FLAT:
        return tl.zeros_like(grad)
    else:
        return tl.where(active, grad * slope, grad * a if SHAPE == LEAKY else 0.0)


@triton.jit
def _forward(
    io: tl.tuple,
    tables: tl.tuple,
    masks: tl.tuple,
    scalars: tl.tuple,
    seed: tl.tensor,
    drop_below: tl.tensor,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    FORMS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    a, b, gain, clamp, keep_scale = scalars
    y, _slope, active = ACTIVATION(_pre_activation(io, tables, FEATURES, FORMS), a, b, NARROW)
    passed = tl.full(y.shape, 1, tl.int1)
    if FROM_MASKS & FEATURES and SHAPE == RECTIFIED:
        passed = active
    if WITH_POSITIVE & FEATURES:
        _store_mask(masks[POSITIVE], io, active)
    if WITH_GAIN & FEATURES:
        y *= gain
    if WITH_GATE & FEATURES:
        y *= _load_gate(io, FEATURES, FORMS, NARROW)
    if WITH_CLAMP & FEATURES:
        if FROM_MASKS & FEATURES:
            passed &= tl.abs(y) <= clamp
        y = m.at_most(m.at_least(y, -clamp), clamp)
    if WITH_DROPOUT & FEATURES:
        kept = _draw_kept(seed, drop_below, io)
        y = tl.where(kept, y * keep_scale, 0.0)
        passed &= kept
    if WITH_PASSED & FEATURES:
        _store_mask(masks[PASSED], io, passed)
    _store(io, OUTPUT, FORMS, y)


@triton.jit
def _backward(
    io: tl.tuple,
    tables: tl.tuple,
    masks: tl.tuple,
    scalars: tl.tuple,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    FORMS: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Returns the two sums' terms. With FROM_OUTPUT, ACTIVATION is the slope at the output."""
    a, b, gain, clamp, keep_scale = scalars
    grad = _load(io, GRAD, FORMS)
    if WITH_DROPOUT & FEATURES:
        grad *= keep_scale
    if WITH_PASSED & FEATURES:
        passed = _load_mask(masks[PASSED], io)

    if FROM_OUTPUT & FEATURES:
        grad *= ACTIVATION(_load(io, INPUT, FORMS), a, b)
    elif FROM_MASKS & FEATURES:
        if WITH_GAIN & FEATURES:
            grad *= gain
        if SHAPE == LEAKY:
            grad = tl.where(_load_mask(masks[POSITIVE], io), grad, grad * a)
        elif SHAPE == FLAT:
            grad = tl.zeros_like(grad)
    else:
        y, slope, active = ACTIVATION(_pre_activation(io, tables, FEATURES, FORMS), a, b, NARROW)
        y *= gain
        gate = m.constant(y, 1.0)
        if WITH_GATE & FEATURES:
            gate = _load_gate(io, FEATURES, FORMS, NARROW)
        if WITH_CLAMP & FEATURES:
            grad = tl.where(tl.abs(y * gate) <= clamp, grad, 0.0)
        if WANT_GATE & FEATURES:
            grad_gate = grad * y
            if WITH_SIGMOID_GATE & FEATURES:
                grad_gate *= (1 - gate) * gate
            if WITH_PASSED & FEATURES:
                grad_gate = tl.where(passed, grad_gate, 0.0)
            _store(io, GRAD_GATE, FORMS, grad_gate)
        grad *= gate
        if WITH_GAIN & FEATURES:
            grad *= gain
        grad = _through_activation(grad, slope, active, a, SHAPE)
    if WITH_PASSED & FEATURES:
        grad = tl.where(passed, grad, 0.0)

    grad_input, weighted = grad, grad
    if WITH_NORM & FEATURES:
        if WANT_RESIDUAL & FEATURES:
            _store(io, GRAD_RESIDUAL, FORMS, grad)
        x = _load(io, INPUT, FORMS) - tables[CENTER]
        weighted = grad * x
        if THROUGH_STATISTICS & FEATURES:
            grad_input = tl.fma(
                grad, tables[SCALE], tl.fma(x, tables[GRAD_TILT], tables[GRAD_SHIFT])
            )
        else:
            grad_input = grad * tables[SCALE]
    if WANT_INPUT & FEATURES:
        _store(io, OUTPUT, FORMS, grad_input)
    return grad, weighted


@triton.jit
def _second(
    io: tl.tuple,
    scalars: tl.tuple,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    FORMS: tl.constexpr,
    NARROW: tl.constexpr,
) -> None:
    """A smooth ACTIVATION is its `_curvature` function."""
    a, b, gain, _clamp, _keep_scale = scalars
    upstream = _load(io, UPSTREAM, FORMS)
    if WITH_GAIN & FEATURES:
        upstream *= gain
    both = _load(io, GRAD, FORMS) * upstream
    if SHAPE >= SMOOTH:
        first, curvature = ACTIVATION(_load(io, INPUT, FORMS), a, b, NARROW)
    else:
        first = ACTIVATION(_load(io, INPUT, FORMS), a, b, NARROW)
    value, slope, active = first

    gate = m.constant(both, 1.0)
    gate_slope = gate
    if WITH_GATE & FEATURES:
        gate = _load_gate(io, FEATURES, FORMS, NARROW)
    if WITH_SIGMOID_GATE & FEATURES:
        gate_slope = (1 - gate) * gate
    crossed = _through_activation(both * gate_slope, slope, active, a, SHAPE)
    if OF_GATE & FEATURES:
        grad_input, grad_grad = crossed, upstream * value * gate_slope
        grad_gate = both * gate_slope * (value * (1 - (gate + gate)))
    else:
        grad_input, grad_gate = tl.zeros_like(both), crossed
        grad_grad = _through_activation(upstream * gate, slope, active, a, SHAPE)
        if SHAPE >= SMOOTH:
            grad_input = _through_activation(both * gate, curvature, active, a, SHAPE)
    if WANT_INPUT & FEATURES:
        _store(io, OUTPUT, FORMS, grad_input)
    if WANT_GATE & FEATURES:
        _store(io, GRAD_GATE, FORMS, grad_gate)
    if WANT_GRAD & FEATURES:
        _store(io, GRAD_GRAD, FORMS, grad_grad)


@triton.jit
def run(
    io: tl.tuple,
    tables: tl.tuple,
    state: tl.tuple,
    PASS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    FORMS: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Returns the two sums' terms."""
    masks, scalars, seed, drop_below = state
    if PASS == BACKWARD:
        return _backward(io, tables, masks, scalars, ACTIVATION, SHAPE, FEATURES, FORMS, NARROW)
    elif PASS == MOMENTS:
        offset = _load(io, INPUT, FORMS).to(tl.float64) - tables[CENTER].to(tl.float64)
        return offset, offset * offset
    else:
        if PASS == FORWARD:
            _forward(
                io, tables, masks, scalars, seed, drop_below,
                ACTIVATION, SHAPE, FEATURES, FORMS, NARROW,
            )  # fmt: skip
        else:
            _second(io, scalars, ACTIVATION, SHAPE, FEATURES, FORMS, NARROW)
        return 0.0, 0.0


@triton.jit
def rounded_scalars(scalars: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """From fp64 to the type that DTYPE is computed in."""
    wide: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32
    a, b, gain, clamp, keep_scale = scalars
    return (
        tl.full((), a, wide),
        tl.full((), b, wide),
        tl.full((), gain, wide),
        tl.full((), clamp, wide),
        tl.full((), keep_scale, wide),
    )

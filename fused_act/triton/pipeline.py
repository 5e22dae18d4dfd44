"""csrc/pipeline.h in Triton, over the tiles of csrc/tiling.h.

A block is packs x 8 lanes, so that a pack is a mask byte and a 16-byte access; its packs are
several steps of the tile, one after another. FEATURES is a compile-time constant: what a call does
not use is not in its kernel.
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

# The enumerations of csrc/launch.h and csrc/activations.h.
FORWARD, BACKWARD, MOMENTS = map(tl.constexpr, range(3))
INPUT, RESIDUAL, GATE, GRAD, OUTPUT, GRAD_RESIDUAL, GRAD_GATE = map(tl.constexpr, range(7))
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
        grad = tl.where(active, grad * slope, grad * a if SHAPE == LEAKY else 0.0)
    if SHAPE == FLAT:
        grad = tl.zeros_like(grad)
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
def _load_table(pointer: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    if pointer is None:
        return 0.0
    else:
        return m.widen(tl.load(pointer + offsets))


@triton.jit
def _channels(
    start: tl.tensor,
    offset: tl.tensor,
    inner: tl.tensor,
    channels: tl.tensor,
    WIDE_PLANES: tl.constexpr,
) -> tl.tensor:
    """Of the columns `start + offset`, with no 64-bit division for each."""
    plane = start // inner
    in_plane = tl.minimum((plane + 1) * inner - start, 1 << 20).to(tl.int32)
    if WIDE_PLANES:
        planes_on = (offset >= in_plane).to(tl.int32)
    else:
        planes_on = (offset - in_plane + inner.to(tl.int32)) // inner.to(tl.int32)
        planes_on %= tl.minimum(channels, 1 << 20).to(tl.int32)
    channel = plane % channels + planes_on
    return tl.where(channel < channels, channel, channel - channels)


@triton.jit
def _write_sums(
    partials: tl.tensor,
    sums: tl.tensor,
    offset: tl.tensor,
    place: tl.tuple,
    WIDE_PLANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes where `tile_partials` in csrc/tiling.h says."""
    row_tile, column_tile, tile_columns, width, inner, pieces = place
    start = column_tile * tile_columns
    if WIDE_PLANES:
        plane = start // inner
        in_plane = (plane + 1) * inner - start
        partials += (row_tile * (width // inner) + plane) * pieces
        own = tl.sum(tl.where(offset < in_plane, sums, 0.0))
        tl.store(partials + (column_tile - plane * inner // tile_columns), own)
        if in_plane < tl.minimum(tile_columns, width - start):
            tl.store(partials + pieces, tl.sum(tl.where(offset < in_plane, 0.0, sums)))
    else:
        by_column = tl.sum(tl.reshape(sums, (sums.shape[0] * 8 // COLUMNS, COLUMNS)), 0)
        column = start + tl.arange(0, COLUMNS)
        tl.store(partials + (row_tile * width + column), by_column, column < width)


_SIZES = (
    *("size", "channels", "inner", "row", "width", "tile_columns", "tile_rows", "column_tiles"),
    *("steps", "stride", "pieces", "partials_size", "center_stride", "bias_stride", "drop_below"),
    *("input_gap", "residual_gap", "gate_gap", "grad_gap", "output_gap", "grad_gate_gap"),
    "ragged_tile",
)


# Sizes never specialise the kernel, so that new shapes do not compile it again.
@triton.jit(do_not_specialize=_SIZES)
def elementwise_kernel(
    input: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    grad_residual: tl.tensor,
    grad_gate: tl.tensor,
    input_gap: tl.int64,
    residual_gap: tl.int64,
    gate_gap: tl.int64,
    grad_gap: tl.int64,
    output_gap: tl.int64,
    grad_gate_gap: tl.int64,
    center: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    grad_tilt: tl.tensor,
    grad_shift: tl.tensor,
    center_stride: tl.int64,
    bias_stride: tl.int64,
    passed: tl.tensor,
    positive: tl.tensor,
    a: tl.float64,
    b: tl.float64,
    gain: tl.float64,
    clamp: tl.float64,
    keep_scale: tl.float64,
    seed: tl.tensor,
    drop_below: tl.int32,
    size: tl.int64,
    channels: tl.int64,
    inner: tl.int64,
    row: tl.int64,
    width: tl.int64,
    tile_columns: tl.int64,
    tile_rows: tl.int32,
    column_tiles: tl.int32,
    steps: tl.int32,
    stride: tl.int64,
    partials: tl.tensor,
    partials_size: tl.int64,
    pieces: tl.int64,
    ragged_tile: tl.int32,
    PASS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    FORMS: tl.constexpr,
    HAS_ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    WIDE_PLANES: tl.constexpr,
    DTYPE: tl.constexpr,
    STEPS_AT_ONCE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """UNIT is 8 if no pack is cut short or holds a gap, and otherwise 1.

    Unless it is negative, `ragged_tile` is the one tile that needs UNIT = 1, and is run apart.
    """
    tile = tl.program_id(0)
    if UNIT == 1:
        tile += tl.maximum(ragged_tile, 0)
    elif tile == ragged_tile:
        return
    wide: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32
    narrow: tl.constexpr = DTYPE.primitive_bitwidth == 16
    # Dividing and multiplying shows the compiler the alignment that 16-byte accesses need.
    size, stride = size // UNIT * UNIT, stride // UNIT * UNIT
    even_width = width // UNIT * UNIT
    gaps = (
        input_gap // UNIT * UNIT,
        residual_gap // UNIT * UNIT,
        gate_gap // UNIT * UNIT,
        grad_gap // UNIT * UNIT,
        output_gap // UNIT * UNIT,
        0,
        grad_gate_gap // UNIT * UNIT,
    )
    pointers = (input, residual, gate, grad, output, grad_residual, grad_gate)
    scalars = (
        tl.full((), a, wide),
        tl.full((), b, wide),
        tl.full((), gain, wide),
        tl.full((), clamp, wide),
        tl.full((), keep_scale, wide),
    )
    key = 0 if seed is None else tl.load(seed)

    row_tile = (tile // column_tiles).to(tl.int64)
    column_tile = (tile % column_tiles).to(tl.int64)
    start = column_tile * (tile_columns // 8) * 8
    packs = tl.arange(0, STEPS_AT_ONCE * COLUMNS // 8)[:, None]
    lane = tl.arange(0, 8)[None, :]
    pack = packs % (COLUMNS // 8) * 8
    checked = pack if UNIT == 8 else pack + lane
    channel = _channels(start, pack + lane, inner, channels, WIDE_PLANES)
    tables = (
        _load_table(center, channel * center_stride),
        _load_table(scale, channel),
        _load_table(bias, channel * bias_stride),
        _load_table(grad_tilt, channel),
        _load_table(grad_shift, channel),
    )
    gaps_in_row = (start + checked) // row if HAS_ROWS else 0
    gaps_per_row = width // row if HAS_ROWS else 0

    sums = tl.zeros((packs.shape[0], 8), tl.float64 if PASS == MOMENTS else wide)
    second_sums = sums
    for first_step in range(0, steps, STEPS_AT_ONCE):
        step = first_step + packs // (COLUMNS // 8)
        step_start = row_tile * tile_rows * even_width + start + step * stride
        left = tl.minimum(tl.minimum(even_width - start, COLUMNS), size - step_start)
        left = tl.where(step < steps, tl.maximum(left, 0), 0).to(tl.int32)
        live = tl.broadcast_to(checked < left, sums.shape)
        gaps_before = (row_tile * tile_rows + step) * gaps_per_row + gaps_in_row
        io = (pointers, gaps, step_start + pack, lane, gaps_before, live, pack < left)
        if PASS == FORWARD:
            _forward(
                io, tables, (passed, positive), scalars, key, drop_below,
                ACTIVATION, SHAPE, FEATURES, FORMS, narrow,
            )  # fmt: skip
        else:
            if PASS == BACKWARD:
                term, second_term = _backward(
                    io,
                    tables,
                    (passed, positive),
                    scalars,
                    ACTIVATION,
                    SHAPE,
                    FEATURES,
                    FORMS,
                    narrow,
                )
            else:
                term = _load(io, INPUT, FORMS).to(tl.float64) - tables[CENTER].to(tl.float64)
                second_term = term * term
            sums += tl.where(live, term, 0.0)
            second_sums += tl.where(live, second_term, 0.0)

    if partials is not None:
        place = (row_tile, column_tile, tile_columns, width, inner, pieces)
        _write_sums(partials, sums, pack + lane, place, WIDE_PLANES, COLUMNS)
        if PASS == MOMENTS or WITH_NORM & FEATURES:
            partials += partials_size
            _write_sums(partials, second_sums, pack + lane, place, WIDE_PLANES, COLUMNS)

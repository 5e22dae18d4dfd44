"""The pipeline over the tiles of csrc/tiling.h. A block's packs are several steps of one tile."""

import triton
import triton.language as tl

from . import elementary as m
from . import pipeline
from .pipeline import MOMENTS, WITH_NORM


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
        piece = column_tile - plane * inner // tile_columns
        tl.store(partials + piece, own)
        if (in_plane <= tile_columns) & (piece + 1 < pieces):
            tl.store(partials + piece + 1, 0.0)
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
def tiled_kernel(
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
    DTYPE: tl.constexpr,
    HAS_ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    WIDE_PLANES: tl.constexpr,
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
    scalars = pipeline.rounded_scalars((a, b, gain, clamp, keep_scale), DTYPE)
    state = ((passed, positive), scalars, 0 if seed is None else tl.load(seed), drop_below)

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
        term, second_term = pipeline.run(
            io, tables, state, PASS, ACTIVATION, SHAPE, FEATURES, FORMS, narrow
        )
        if partials is not None:
            sums += tl.where(live, term, 0.0)
            second_sums += tl.where(live, second_term, 0.0)

    if partials is not None:
        place = (row_tile, column_tile, tile_columns, width, inner, pieces)
        _write_sums(partials, sums, pack + lane, place, WIDE_PLANES, COLUMNS)
        if PASS == MOMENTS or WITH_NORM & FEATURES:
            partials += partials_size
            _write_sums(partials, second_sums, pack + lane, place, WIDE_PLANES, COLUMNS)

"""The pipeline over the tiles of csrc/kernel/gpu_plan.h.

A program takes TURNS steps of one tile at a time.
"""

import triton
import triton.language as tl

from .._core.extension import native
from . import by_channel, pipeline, strip
from . import elementary as m
from .by_channel import COLUMNS, quotient
from .jit import kernel
from .pipeline import (
    BACKWARD,
    KEPT_FROM_MASK,
    LEARNED_A,
    LEARNED_B,
    MOMENTS,
    WITH_LEARNED,
    WITH_NORM,
)

FLAT, ALIGNED, ANY = map(tl.constexpr, range(3))
OFFSET_WEIGHT = tl.constexpr(native.OFFSET_WEIGHT)
BYTES_IN_FLIGHT = tl.constexpr(native.BYTES_IN_FLIGHT)


@triton.jit
def _count_steps(
    rows_left: tl.tensor, turn: tl.tensor, tile_steps: tl.tuple, TURNS: tl.constexpr
) -> tl.tensor:
    tile_rows, steps_per_row = tile_steps
    rows = tl.minimum(tl.maximum(rows_left, 0).to(tl.uint64), tl.cast(tile_rows, tl.uint64))
    steps = rows.to(tl.int32) * steps_per_row + (TURNS - 1 - turn)
    return (steps.to(tl.uint32) // TURNS).to(tl.int32)


@triton.jit
def _rounded(scalars: tl.tuple, ITEM_BYTES: tl.constexpr) -> tl.tuple:
    """From fp64 to the type that the elements are computed in."""
    return [tl.full((), x, tl.float64 if ITEM_BYTES == 8 else tl.float32) for x in scalars]


@triton.constexpr_function
def _depth(streams: int, is_heavy: bool, form: int) -> int:
    """The steps whose loads are in flight. Heavy kernels have fewer threads to hold them."""
    if form == ANY or m.INTERPRETED:
        return 2
    return -(-BYTES_IN_FLIGHT.value * (3 if is_heavy else 2) // (32 * streams))


@kernel
def elementwise_kernel(
    input: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    grad_residual: tl.tensor,
    grad_gate: tl.tensor,
    center: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    grad_linear: tl.tensor,
    grad_constant: tl.tensor,
    passed: tl.tensor,
    positive: tl.tensor,
    generator_seed: tl.tensor,
    generator_offset: tl.tensor,
    partials: tl.tensor,
    a: tl.float64,
    b: tl.float64,
    c: tl.float64,
    gain: tl.float64,
    clamp: tl.float64,
    keep_scale: tl.float64,
    input_gap: tl.int64,
    residual_gap: tl.int64,
    gate_gap: tl.int64,
    grad_gap: tl.int64,
    output_gap: tl.int64,
    grad_residual_gap: tl.int64,
    grad_gate_gap: tl.int64,
    seed: tl.int64,
    drop_below: tl.int32,
    pivot_stride: tl.int64,
    first_tile: tl.int32,
    width: tl.int64,
    tile_rows: tl.int32,
    tile_columns: tl.int32,
    steps_per_row: tl.int32,
    whole_rows: tl.int64,
    last_row_width: tl.int64,
    column_tiles: tl.int32,
    by_column_tiles: tl.int64,
    row_tiles: tl.int32,
    by_row_tiles: tl.int64,
    inner: tl.int64,
    by_inner: tl.int64,
    channels: tl.int64,
    by_channels: tl.int64,
    row: tl.int64,
    by_row: tl.int64,
    partials_size: tl.int64,
    pieces: tl.int64,
    sample_size: tl.int64,
    ACTIVATION: tl.constexpr,
    MORE: tl.constexpr,
    SHAPE: tl.constexpr,
    HAS_SAMPLES: tl.constexpr,
    PASS: tl.constexpr,
    FEATURES: tl.constexpr,
    LAYOUTS: tl.constexpr,
    FORM: tl.constexpr,
    BY_PLANE: tl.constexpr,
    ITEM_BYTES: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    index: tl.constexpr = tl.int64 if FORM == ANY else tl.int32
    lanes: tl.constexpr = 16 // ITEM_BYTES
    shape: tl.constexpr = (TURNS * COLUMNS // lanes, lanes)
    # Dividing and multiplying by this shows the compiler the alignment of 16-byte accesses.
    unit: tl.constexpr = 1 if FORM == ANY else lanes

    # element = sample * sample_size + row * width + column
    tile = first_tile + tl.program_id(0)
    if FORM == FLAT:
        row_tile, tile_column, step_stride = tile, 0, COLUMNS
        row_width, steps_per_row = COLUMNS, 1
    else:
        row_tile = quotient(tile, (column_tiles, by_column_tiles))
        tile_column = (tile - row_tile * column_tiles).to(index) * (tile_columns // 8 * 8)
        row_width = tl.cast(width, index) // unit * unit
        step_stride = tl.where(steps_per_row > 1, COLUMNS, row_width)
    thread, lane = tl.arange(0, shape[0])[:, None], tl.arange(0, lanes)[None, :]
    turn = thread // (COLUMNS // lanes)
    column = tile_column + thread % (COLUMNS // lanes) * lanes
    tiles_above, first_channel, sample_start = row_tile, 0, 0
    if HAS_SAMPLES:
        sample = quotient(row_tile, (row_tiles, by_row_tiles))
        tiles_above -= sample * row_tiles
        first_channel = sample.to(tl.int64) * channels
        sample_start = sample.to(tl.int64) * (sample_size // unit * unit)
    first_row = tiles_above.to(index) * tile_rows
    first = sample_start + first_row.to(tl.int64) * row_width + (column + turn * step_stride)

    rows_left, tile_steps = tl.cast(whole_rows, index) - first_row, (tile_rows, steps_per_row)
    last_width = tl.cast(last_row_width, index)
    steps = _count_steps(rows_left + (tile_column < last_width), 0, tile_steps, TURNS)
    thread_steps = _count_steps(rows_left + (column < last_width), turn, tile_steps, TURNS)
    thread_steps = tl.where(column < tl.cast(width, index), thread_steps, 0)
    lane_steps = thread_steps
    if FORM == ANY:
        lane_steps = _count_steps(rows_left + (column + lane < last_width), turn, tile_steps, TURNS)
        lane_steps = tl.where(column + lane < width, lane_steps, 0)

    gaps_before, gaps_per_step = 0, 0
    if LAYOUTS & 0x1555:  # Some operand is strided.
        in_row = quotient(column + lane if FORM == ANY else column, (row, by_row))
        gaps_per_row = quotient(row_width, (row, by_row)).to(tl.int64)
        gaps_before, gaps_per_step = (
            (first_row + turn) * gaps_per_row + in_row,
            TURNS * gaps_per_row,
        )
    place = (first, TURNS * step_stride, gaps_before, gaps_per_step)
    pointers = (input, residual, gate, grad, output, grad_residual, grad_gate)
    gaps = (
        input_gap, residual_gap, gate_gap, grad_gap, output_gap, grad_residual_gap, grad_gate_gap,
    )  # fmt: skip
    operands = ()
    for slot in tl.static_range(7):
        operands += (
            strip.operand(pointers[slot], gaps[slot], place, LAYOUTS >> 2 * slot & 3, unit),
        )
    masks, step_elements = (passed, positive), TURNS * step_stride
    done = tl.full((), 0, tl.int64)
    own = strip.Strip(operands, masks, first, lane, step_elements, thread_steps, lane_steps, done)

    streams: tl.constexpr = (
        (input is not None) + (residual is not None) + (gate is not None) + (grad is not None)
    )
    has_tables: tl.constexpr = bias is not None or center is not None
    depth: tl.constexpr = _depth(streams, PASS == BACKWARD and streams > 1 and has_tables, FORM)
    reads_masks: tl.constexpr = PASS == BACKWARD or KEPT_FROM_MASK & FEATURES != 0
    batch = strip.fetch_batch(own, 0, depth, reads_masks)

    planes, periods = (inner, by_inner), (channels, by_channels)
    in_first_plane = None
    if BY_PLANE:
        plane_end = (quotient(tile_column, planes) + 1) * tl.cast(inner, index)
        in_first_plane = column + lane < plane_end
    zeros = tl.zeros(shape, tl.float64 if ITEM_BYTES == 8 else tl.float32)
    if PASS == MOMENTS:
        # See csrc/cuda/moments.cuh.
        starts = tl.where(lane_steps > 0, strip.load((own, 0, batch[0]), strip.INPUT), zeros)
        started = by_channel.totals(tl.where(lane_steps > 0, 1.0, zeros), in_first_plane)
        centers = by_channel.totals(starts, in_first_plane) / tl.maximum(started, 1.0)
        tables = (by_channel.spread(centers, in_first_plane, shape),)
    elif not has_tables:
        tables = ()
    else:
        columns = tl.cast(tile_column, index) + tl.arange(0, COLUMNS)
        channel = first_channel + by_channel.channel_of(columns, planes, periods)
        tables = (
            by_channel.load_table(center, channel, shape),
            by_channel.load_table(scale, channel, shape),
            by_channel.load_table(bias, channel, shape),
            by_channel.load_table(grad_linear, channel, shape),
            by_channel.load_table(grad_constant, channel, shape),
        )
    parameters = _rounded((a, b, c), ITEM_BYTES)
    if WITH_LEARNED & FEATURES:
        parameters = (tables[LEARNED_A], tables[LEARNED_B], 0.0)
    tail = _rounded((gain, clamp, keep_scale), ITEM_BYTES)
    scalars = (parameters, tail[0], tail[1], tail[2])
    call_seed = tl.cast(seed, tl.int64).to(tl.uint64)
    if generator_seed is not None:
        call_seed += tl.load(generator_seed).to(tl.uint64)
        call_seed += tl.load(generator_offset).to(tl.uint64) * tl.full((), OFFSET_WEIGHT, tl.uint64)

    sums, second_sums = zeros, zeros
    all_lane_steps = lane_steps
    while steps > 0:
        rest = strip.Strip(
            operands, masks, first, lane, step_elements, thread_steps, lane_steps, done
        )
        current = strip.arrived(batch)
        batch = strip.fetch_batch(rest, depth, depth, reads_masks)
        # Always true, but ptxas would put the loads off until late in a block that they share.
        if strip.copied(steps) > 0:
            for step in tl.static_range(depth):
                if step == 0 or (FORM == FLAT and ITEM_BYTES == 2) or step < steps:
                    term, second_term = pipeline.run(
                        (rest, step, current[step]), tables, scalars, (call_seed, drop_below),
                        PASS, ACTIVATION, MORE, SHAPE, FEATURES, ITEM_BYTES == 2,
                    )  # fmt: skip
                    if partials is not None:
                        sums = tl.where(step < lane_steps, sums + term, sums)
                        second_sums = tl.where(
                            step < lane_steps, second_sums + second_term, second_sums
                        )
        steps, thread_steps, lane_steps = steps - depth, thread_steps - depth, lane_steps - depth
        done += depth

    if partials is not None:
        corner = (row_tile, tl.cast(tile_column, index), tile_columns, tl.cast(width, index))
        places = by_channel.places(corner, planes, pieces, BY_PLANE)
        total = by_channel.totals(sums, in_first_plane)
        if PASS == MOMENTS or (WITH_NORM | WITH_LEARNED) & FEATURES:
            second_total = by_channel.totals(second_sums, in_first_plane)
            if PASS == MOMENTS:
                count = by_channel.totals(zeros + all_lane_steps, in_first_plane).to(tl.float64)
                own_channel = first_channel + by_channel.channel_of(places[0], planes, periods)
                pivots = center + own_channel * pivot_stride
                shift = centers.to(tl.float64) - m.widen(tl.load(pivots)).to(tl.float64)
                unshifted = total.to(tl.float64)
                total = tl.fma(count, shift, unshifted)
                second_total = tl.fma(shift, unshifted + total, second_total.to(tl.float64))
            by_channel.write(partials + partials_size, places, second_total)
        by_channel.write(partials, places, total)

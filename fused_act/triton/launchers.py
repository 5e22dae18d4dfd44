"""Starts the kernels for csrc/python/triton.cpp. Its tensors are only typed pointers."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..extension import native
from . import activations, channels, flat, pipeline, tiled
from . import softmax as softmax_kernels

Pointer = Tensor | None

_DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}


_BIAS, _GRAD_RESIDUAL = pipeline.BIAS.value, pipeline.GRAD_RESIDUAL.value
_DENSE, _STRIDED, _REPEATED = (
    c.value for c in (pipeline.DENSE, pipeline.STRIDED, pipeline.REPEATED)
)

_WITH_TABLES = pipeline.WITH_BIAS.value | pipeline.WITH_NORM.value

# What a block takes of each operand.
_FLAT_BYTES, _FLAT_WARPS = 4096, 4
_AT_ONCE, _PACKS_PER_THREAD = 8, 2

_compiled: dict[Any, Any] = {}


def _kind(argument: Any) -> Any:
    """All that Triton specialises on. The kernels exempt their numbers, except inside tuples."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.get_device(), argument.data_ptr() % 16 == 0
    if isinstance(argument, tuple):
        return tuple(
            (item == 1, item % 16 == 0, item >> 31 == 0) if isinstance(item, int) else _kind(item)
            for item in argument
        )
    return argument is None


def _start(kernel: Any, programs: int, warps: int, *arguments: Any, **constants: Any) -> None:
    """`constants` are in the kernel's order. Triton's own look-up outlasts most kernels."""
    names = (getattr(value, "__name__", value) for value in constants.values())
    key = (kernel.__name__, warps, *map(_kind, arguments), *names)
    if (compiled := _compiled.get(key)) is not None:
        compiled[programs, 1, 1](*arguments, *constants.values())
        return
    # Fused multiply-adds are spelled out, so that backward recomputes what forward computed.
    _compiled[key] = kernel[(programs,)](
        *arguments, **constants, num_warps=warps, enable_fp_fusion=False
    )


@functools.cache
def _function(activation: str, direction: int, features: int) -> Any:
    at_output = "_at_output" * bool(features & pipeline.FROM_OUTPUT.value)
    if direction == pipeline.SECOND and native.KERNELS[activation] >= pipeline.SMOOTH:
        return getattr(activations, f"{activation}_curvature{at_output}")
    if direction == pipeline.BACKWARD and at_output:
        return getattr(activations, f"{activation}_slope{at_output}")
    return getattr(activations, activation)


def elementwise(
    direction: int,
    activation: str,
    features: int,
    *,
    scalars: tuple[float, ...],
    box: tuple[int, int, int, int],
    tiling: tuple[int, ...],
    operands: Sequence[tuple[Pointer, int, bool]],
    tables: Sequence[tuple[Pointer, int]],
    masks: Sequence[Pointer],
    dropout: tuple[Pointer, int],
    sums: tuple[Pointer, int, int, bool],
) -> None:
    size, _, _, row = box
    width, tile_columns, _, column_tiles, steps, _, tiles, step_columns = tiling
    partials, partials_size, pieces, wide_planes = sums
    pointers, gaps, _ = zip(*operands, strict=True)
    dtype = next(pointer for pointer in pointers if pointer is not None).dtype
    formula = {
        "PASS": direction,
        "ACTIVATION": _function(activation, direction, features),
        "SHAPE": native.KERNELS[activation],
        "FEATURES": features,
        "FORMS": tuple(
            _REPEATED if repeated else _STRIDED if gap else _DENSE for _, gap, repeated in operands
        ),
        "DTYPE": _DTYPES[dtype],
    }
    if not row and partials is None and not features & _WITH_TABLES:
        packs = _FLAT_BYTES // (8 * dtype.itemsize)
        arguments = (*pointers, *masks, *scalars, *dropout, size)
        _start(
            flat.flat_kernel,
            triton.cdiv(size, 8 * packs),
            _FLAT_WARPS,
            *arguments,
            **formula,
            PACKS=packs,
        )
        return

    at_once = min(_AT_ONCE, 1 << (steps - 1).bit_length())

    def start(programs: int, unit: int, ragged_tile: int = -1) -> None:
        _start(
            tiled.tiled_kernel,
            programs,
            max(1, at_once // _PACKS_PER_THREAD),
            *pointers,
            *gaps[:_GRAD_RESIDUAL],
            gaps[-1],
            *(pointer for pointer, _ in tables),
            tables[0][1],
            tables[_BIAS][1],
            *masks,
            *scalars,
            *dropout,
            *box,
            *tiling[:6],
            *(partials, partials_size, pieces, ragged_tile),
            **formula,
            HAS_ROWS=row != 0,
            UNIT=unit,
            WIDE_PLANES=wide_planes,
            STEPS_AT_ONCE=at_once,
            COLUMNS=step_columns,
        )

    if any(length % 8 for length in (row, *gaps)) or (size % 8 and tiles <= 4):
        start(tiles, 1)
    elif size % 8:
        ragged_tile = tiles - column_tiles + (size - 1) % width // tile_columns
        start(tiles, 8, ragged_tile)
        start(1, 1, ragged_tile)
    else:
        start(tiles, 8)


def finish_channels(
    step: int,
    partials: Pointer,
    tables: Sequence[tuple[Pointer, int]],
    statistics: Pointer,
    count: int,
    *numbers: float,
) -> None:
    """There are `count` channels. `numbers` are the rest of the kernel's arguments."""
    programs = triton.cdiv(count, channels.BLOCK.value)
    arguments = (partials, tuple(tables), statistics, count, *numbers)
    _start(channels.channels_kernel, programs, 8, *arguments, STEP=step)


# Elements in a softmax block, and in each of its warps.
_SMALLEST, _ROUND, _FITTING, _PER_WARP = 2048, 8192, 16384, 1024


class _SoftmaxPlan(NamedTuple):
    lines: int
    chunk: int
    rounds: int
    shares: int


def _plan_softmax(outer: int, length: int, inner: int) -> _SoftmaxPlan:
    fewest_lines = min(32, triton.next_power_of_2(inner))
    chunk = triton.next_power_of_2(length)
    if chunk * fewest_lines > _FITTING:
        chunk = _ROUND // fewest_lines
    lines, chunks = max(fewest_lines, _SMALLEST // chunk), triton.cdiv(length, chunk)
    if outer * inner // lines >= native.FEWEST_WHOLE_LINES:
        return _SoftmaxPlan(lines, chunk, chunks, 1)
    return _SoftmaxPlan(lines, chunk, 1, chunks)


def softmax_workspace(outer: int, length: int, inner: int) -> int:
    shares = _plan_softmax(outer, length, inner).shares
    return 0 if shares == 1 else 2 * outer * inner * shares


def softmax(
    input: Tensor,
    grad: Pointer,
    output: Tensor,
    summaries: Pointer,
    outer: int,
    length: int,
    inner: int,
) -> None:
    plan = _plan_softmax(outer, length, inner)
    lines = outer * inner

    def run_stage(stage: tl.constexpr) -> None:
        _start(
            softmax_kernels.softmax_kernel,
            triton.cdiv(lines, plan.lines) * plan.shares,
            max(4, plan.lines * plan.chunk // _PER_WARP),
            *(input, grad, output, summaries, lines, length, inner, plan.shares, plan.rounds),
            STAGE=stage.value,
            AS_ROWS=inner == 1,
            IN_ROUNDS=plan.rounds > 1,
            UNIT=1 if (length if inner == 1 else inner) % 8 else 8,
            LINES=plan.lines,
            CHUNK=plan.chunk,
        )

    if plan.shares == 1:
        run_stage(softmax_kernels.WHOLE)
        return
    run_stage(softmax_kernels.SUMMARISE)
    _start(softmax_kernels.merge_summaries_kernel, lines, 1, summaries, plan.shares)
    run_stage(softmax_kernels.APPLY)

"""Starts the kernels for csrc/python/triton.cpp. Its tensors are only typed pointers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..extension import native
from . import activations, normalization, pipeline
from . import softmax as softmax_kernels

Pointer = Tensor | None

_DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
}


def _start(kernel: Any, programs: int, warps: int, *arguments: Any, **constants: Any) -> None:
    # Fused multiply-adds are spelled out, so that backward recomputes what forward computed.
    kernel[(programs,)](*arguments, **constants, num_warps=warps, enable_fp_fusion=False)


def elementwise(
    direction: int,
    activation: str,
    features: int,
    *,
    scalars: tuple[float, ...],
    box: tuple[int, int, int, int],
    tiling: tuple[int, int, int, int, int],
    operands: Sequence[tuple[Pointer, int, bool]],
    tables: Sequence[tuple[Pointer, int]],
    masks: Sequence[Pointer],
    dropout: tuple[Pointer, int],
    sums: tuple[Pointer, int, int, bool],
) -> None:
    size, _, _, row = box
    width, tile_columns, tile_rows, column_tiles, row_tiles = tiling
    partials, partials_size, pieces, by_plane = sums
    pointers, gaps, _ = zip(*operands, strict=True)
    forms = tuple(
        (pipeline.REPEATED if repeated else pipeline.STRIDED if gap else pipeline.DENSE).value
        for _, gap, repeated in operands
    )
    from_output = direction == pipeline.BACKWARD and features & pipeline.FROM_OUTPUT.value
    rows = min(8, triton.next_power_of_2(tile_rows))
    _start(
        pipeline.elementwise_kernel,
        column_tiles * row_tiles,
        max(1, rows // 2),
        *pointers,
        *(gap for slot, gap in enumerate(gaps) if slot != pipeline.GRAD_RESIDUAL),
        *(pointer for pointer, _ in tables),
        tables[pipeline.CENTER][1],
        tables[pipeline.BIAS][1],
        *masks,
        *scalars,
        *dropout,
        *box,
        *(width, tile_rows, column_tiles, partials, partials_size, pieces),
        PASS=direction,
        ACTIVATION=getattr(activations, activation + "_slope_at_output" * bool(from_output)),
        SHAPE=native.KERNELS[activation],
        FEATURES=features,
        FORMS=forms,
        HAS_ROWS=row != 0,
        UNIT=1 if any(length % 8 for length in (size, row, *gaps)) else 8,
        BY_PLANE=by_plane and partials is not None,
        DTYPE=_DTYPES[next(pointer for pointer in pointers if pointer is not None).dtype],
        ROWS=rows,
        COLUMNS=tile_columns,
    )


def prepare_norm(
    forward: bool,
    tables: Sequence[tuple[Pointer, int]],
    statistics: Tensor,
    channels: int,
    count: float,
    momentum: float,
    eps: float,
) -> None:
    programs = triton.cdiv(channels, normalization.BLOCK.value)
    arguments = (tuple(tables), statistics, channels, count)
    if forward:
        _start(normalization.prepare_forward_kernel, programs, 4, *arguments, momentum, eps)
    else:
        _start(normalization.prepare_backward_kernel, programs, 4, *arguments)


class _SoftmaxPlan(NamedTuple):
    lines: int
    chunk: int
    chunks: int


def _plan_softmax(length: int, inner: int) -> _SoftmaxPlan:
    """A block holds at least 2,048 elements, and at most 32,768."""
    fewest_lines = min(32, triton.next_power_of_2(inner))
    chunk = triton.next_power_of_2(length)
    if chunk * fewest_lines > 32768:
        chunk = 8192 // fewest_lines
    return _SoftmaxPlan(max(fewest_lines, 2048 // chunk), chunk, triton.cdiv(length, chunk))


def softmax_workspace(outer: int, length: int, inner: int) -> int:
    chunks = _plan_softmax(length, inner).chunks
    return 0 if chunks == 1 else 2 * outer * inner * chunks


def softmax(
    input: Tensor,
    grad: Pointer,
    output: Tensor,
    summaries: Pointer,
    outer: int,
    length: int,
    inner: int,
) -> None:
    plan = _plan_softmax(length, inner)
    lines = outer * inner

    def run_stage(stage: tl.constexpr) -> None:
        _start(
            softmax_kernels.softmax_kernel,
            triton.cdiv(lines, plan.lines) * plan.chunks,
            max(4, plan.lines * plan.chunk // 1024),
            *(input, grad, output, summaries, lines, length, inner, plan.chunks),
            STAGE=stage.value,
            AS_ROWS=inner == 1,
            UNIT=1 if (length if inner == 1 else inner) % 8 else 8,
            LINES=plan.lines,
            CHUNK=plan.chunk,
        )

    if plan.chunks == 1:
        run_stage(softmax_kernels.WHOLE)
        return
    run_stage(softmax_kernels.SUMMARISE)
    _start(softmax_kernels.merge_summaries_kernel, lines, 1, summaries, plan.chunks)
    run_stage(softmax_kernels.APPLY)

"""Softmax in the stages of csrc/cuda/softmax.cuh. A block is LINES x a CHUNK of each."""

import triton
import triton.language as tl

from . import elementary as m
from .jit import kernel

WHOLE, SUMMARISE, APPLY = map(tl.constexpr, range(3))
MERGED_AT_ONCE = tl.constexpr(128)


@triton.jit
def _lowest(like: tl.tensor) -> tl.tensor:
    """Maxima start finite, so that a chunk that is all -inf adds 0 to its line and not NaN."""
    wide: tl.constexpr = like.dtype == tl.float64
    return m.constant(like, -1.7976931348623157e308 if wide else -3.4028234663852886e38)


@triton.jit
def _read(io: tl.tuple, chunk: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """The chunk's offsets, which of them exist, its input and, in backward, its gradient."""
    input, grad, line_start, spacing, length, real, sign = io
    position = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    offsets, live = line_start + position * spacing, real & (position < length)
    x = m.widen(tl.load(input + offsets, live, other=0.0))
    if grad is None:
        return offsets, live, tl.where(live, x * sign, float("-inf")), x
    else:
        return offsets, live, x, m.widen(tl.load(grad + offsets, live, other=0.0)) * sign


@triton.jit
def _summarise(
    x: tl.tensor,
    upstream: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    FORWARD: tl.constexpr,
    LOG: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tuple:
    """Adds a chunk to its line's summary."""
    if FORWARD:
        new_top = m.at_least(tl.max(x, 1, keep_dims=True), top)
        total *= m.exp(top - new_top, NARROW)
        return new_top, total + tl.sum(m.exp(x - new_top, NARROW), 1, keep_dims=True)
    else:
        return top, total + tl.sum(upstream if LOG else x * upstream, 1, keep_dims=True)


@triton.jit
def _result(
    x: tl.tensor,
    upstream: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    FORWARD: tl.constexpr,
    LOG: tl.constexpr,
    NARROW: tl.constexpr,
) -> tl.tensor:
    if LOG and FORWARD:
        return x - top - tl.log(total)
    elif LOG:
        return upstream - m.exp(x, NARROW) * total
    elif FORWARD:
        return m.exp(x - top, NARROW) * m.divide(m.constant(x, 1.0), total, NARROW)
    else:
        return x * (upstream - total)


@kernel
def softmax_kernel(
    input: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    summaries: tl.tensor,
    lines: tl.int64,
    length: tl.int64,
    inner: tl.int64,
    shares: tl.int32,
    rounds: tl.int32,
    LOG: tl.constexpr,
    SIGN: tl.constexpr,
    STAGE: tl.constexpr,
    AS_ROWS: tl.constexpr,
    IN_ROUNDS: tl.constexpr,
    UNIT: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Backward if there is a `grad`. UNIT divides the contiguous dimension."""
    narrow: tl.constexpr = output.dtype.element_ty.primitive_bitwidth == 16
    forward: tl.constexpr = grad is None
    share = (tl.program_id(0) % shares).to(tl.int64)
    line = (tl.program_id(0) // shares).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    if AS_ROWS:
        length, real = length // UNIT * UNIT, line < lines
        io = (input, grad, line * length, 1, length, real, SIGN)
    else:
        inner, real = inner // UNIT * UNIT, line < lines // UNIT * UNIT
        io = (input, grad, line // inner * (length - 1) * inner + line, inner, length, real, SIGN)

    total = m.widen(tl.zeros((LINES, 1), input.dtype.element_ty))
    top = total + _lowest(total)
    last = share + rounds - 1
    if IN_ROUNDS:
        for chunk in range(last):
            _offsets, _live, early, early_upstream = _read(io, chunk, CHUNK)
            top, total = _summarise(early, early_upstream, top, total, forward, LOG, narrow)
    offsets, live, x, upstream = _read(io, last, CHUNK)
    if STAGE == APPLY:
        top = tl.load(summaries + 2 * shares * line, real, other=0.0)
        total = tl.load(summaries + 2 * shares * line + 1, real, other=1.0)
    else:
        top, total = _summarise(x, upstream, top, total, forward, LOG, narrow)

    if STAGE == SUMMARISE:
        tl.store(summaries + 2 * (shares * line + share), top, real)
        tl.store(summaries + 2 * (shares * line + share) + 1, total, real)
    else:
        m.store_rounded(
            output + offsets, _result(x, upstream, top, total, forward, LOG, narrow), live
        )
    if IN_ROUNDS:
        for back in range(last):
            offsets, live, x, upstream = _read(io, last - 1 - back, CHUNK)
            result = _result(x, upstream, top, total, forward, LOG, narrow)
            m.store_rounded(output + offsets, result, live)


@kernel
def merge_summaries_kernel(summaries: tl.tensor, chunks: tl.int32) -> None:
    """Replaces one line's first summary with that of the whole line."""
    summaries += tl.program_id(0).to(tl.int64) * 2 * chunks
    total = tl.zeros((MERGED_AT_ONCE,), summaries.dtype.element_ty)
    top = total + _lowest(total)
    for first in range(0, chunks, MERGED_AT_ONCE):
        chunk = first + tl.arange(0, MERGED_AT_ONCE)
        live = chunk < chunks
        chunk_top = tl.load(summaries + 2 * chunk, live, other=float("-inf"))
        chunk_total = tl.load(summaries + 2 * chunk + 1, live, other=0.0)
        new_top = m.at_least(top, chunk_top)
        total = total * m.exp(top - new_top, False) + chunk_total * m.exp(
            chunk_top - new_top, False
        )
        top = new_top
    line_top = tl.max(top, 0)
    line_total = tl.sum(total * m.exp(top - line_top, False), 0)
    tl.store(summaries, line_top)
    tl.store(summaries + 1, line_total)

"""Softmax in the stages of csrc/cuda/softmax.cuh. A block is LINES x a CHUNK of each."""

import triton
import triton.language as tl

from . import elementary as m

WHOLE, SUMMARISE, APPLY = map(tl.constexpr, range(3))
MERGED_AT_ONCE = tl.constexpr(128)


@triton.jit
def _lowest(like: tl.tensor) -> tl.tensor:
    """Maxima start finite, so that a chunk that is all -inf adds 0 to its line and not NaN."""
    wide: tl.constexpr = like.dtype == tl.float64
    return m.constant(like, -1.7976931348623157e308 if wide else -3.4028234663852886e38)


@triton.jit(do_not_specialize=["lines", "length", "inner", "chunks"])
def softmax_kernel(
    input: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    summaries: tl.tensor,
    lines: tl.int64,
    length: tl.int64,
    inner: tl.int64,
    chunks: tl.int32,
    STAGE: tl.constexpr,
    AS_ROWS: tl.constexpr,
    UNIT: tl.constexpr,
    LINES: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Backward if there is a `grad`. UNIT divides the contiguous dimension."""
    narrow: tl.constexpr = input.dtype.element_ty.primitive_bitwidth == 16
    chunk = (tl.program_id(0) % chunks).to(tl.int64)
    line = (tl.program_id(0) // chunks).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    position = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    if AS_ROWS:
        length = length // UNIT * UNIT
        offsets = line * length + position
    else:
        inner, lines = inner // UNIT * UNIT, lines // UNIT * UNIT
        offsets = (line // inner * (length - 1) + position) * inner + line
    real = line < lines
    live = real & (position < length)
    x = m.widen(tl.load(input + offsets, live, other=0.0))

    if grad is None:
        x = tl.where(live, x, float("-inf"))
        if STAGE == APPLY:
            top = tl.load(summaries + 2 * chunks * line, real, other=0.0)
        else:
            top = m.at_least(tl.max(x, 1, keep_dims=True), _lowest(x))
        terms = m.exp(x - top, narrow)
    else:
        upstream = m.widen(tl.load(grad + offsets, live, other=0.0))
        top = tl.zeros((LINES, 1), x.dtype)
        terms = x * upstream
    if STAGE == APPLY:
        total = tl.load(summaries + 2 * chunks * line + 1, real, other=1.0)
    else:
        total = tl.sum(terms, 1, keep_dims=True)

    if STAGE == SUMMARISE:
        tl.store(summaries + 2 * (chunks * line + chunk), top, real)
        tl.store(summaries + 2 * (chunks * line + chunk) + 1, total, real)
    elif grad is None:
        m.store_rounded(output + offsets, terms * m.divide(m.constant(x, 1.0), total, narrow), live)
    else:
        m.store_rounded(output + offsets, x * (upstream - total), live)


@triton.jit(do_not_specialize=["chunks"])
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

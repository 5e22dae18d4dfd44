"""csrc/cuda/by_channel.cuh in Triton: the table entries that a tile reads, and the sums it leaves.

A divisor is its value and the packed multiplier and shift of csrc/kernel/gpu_tiling.h.
"""

import triton
import triton.language as tl

from .._core.extension import native
from . import elementary as m

COLUMNS = tl.constexpr(native.STEP_COLUMNS)


@triton.jit
def quotient(n: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    value, packed = divisor
    if n.dtype == tl.int64:
        return n // value
    else:
        unsigned = n.to(tl.uint32)
        high = tl.umulhi(unsigned, packed.to(tl.uint32))
        return ((high + unsigned) >> (packed >> 32).to(tl.uint32)).to(tl.int32)


@triton.jit
def channel_of(column: tl.tensor, inner: tl.tuple, channels: tl.tuple) -> tl.tensor:
    plane = quotient(column, inner)
    return plane - quotient(plane, channels) * channels[0].to(column.dtype)


@triton.jit
def _down_the_columns(values: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    turns: tl.constexpr = SHAPE[0] * SHAPE[1] // COLUMNS
    return tl.reshape(tl.broadcast_to(values[None, :], (turns, COLUMNS)), SHAPE)


@triton.jit
def load_table(pointer: tl.tensor, channel: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """`channel` is each column's."""
    if pointer is None:
        return 0.0
    else:
        return _down_the_columns(m.widen(tl.load(pointer + channel)), SHAPE)


@triton.jit
def totals(values: tl.tensor, in_first_plane: tl.tensor) -> tl.tensor:
    """One for each of the tile's two planes or, if `in_first_plane` is None, for each column."""
    if in_first_plane is None:
        return tl.sum(tl.reshape(values, (values.numel // COLUMNS, COLUMNS)), 0)
    else:
        first = tl.sum(tl.where(in_first_plane, values, 0.0))
        return tl.where(tl.arange(0, 2) == 0, first, tl.sum(tl.where(in_first_plane, 0.0, values)))


@triton.jit
def spread(totals: tl.tensor, in_first_plane: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Gives each element its own one of `totals`."""
    if in_first_plane is None:
        return _down_the_columns(totals, SHAPE)
    else:
        is_first = tl.arange(0, 2) == 0
        first, second = (
            tl.sum(tl.where(is_first, totals, 0.0)),
            tl.sum(tl.where(is_first, 0.0, totals)),
        )
        return tl.where(in_first_plane, first, second)


@triton.jit
def places(tile: tl.tuple, inner: tl.tuple, pieces: tl.tensor, BY_PLANE: tl.constexpr) -> tl.tuple:
    """Each total's column, its place in `tile_partials`, whether it is written there, and whether
    a zero follows it."""
    row_tile, tile_column, tile_columns, width = tile
    if BY_PLANE:
        is_first = tl.arange(0, 2) == 0
        plane = quotient(tile_column, inner)
        plane_start = plane * inner[0].to(plane.dtype)
        plane_end, tile_end = plane_start + inner[0].to(plane.dtype), tile_column + tile_columns
        piece = tile_column // tile_columns - plane_start // tile_columns
        place = (row_tile.to(tl.int64) * quotient(width, inner) + plane) * pieces
        column, slot = tl.where(is_first, tile_column, plane_end), tl.where(is_first, piece, pieces)
        # Triton's interpreter cannot combine a scalar condition with a vector's.
        ends_here = tl.broadcast_to(plane_end, (2,)) <= tile_end
        is_written = is_first | (column < tl.minimum(tile_end, width))
        return column, place + slot, is_written, ends_here & (slot + 1 < pieces)
    else:
        column = tile_column + tl.arange(0, COLUMNS)
        return column, row_tile.to(tl.int64) * width + column, column < width, False


@triton.jit
def write(partials: tl.tensor, places: tl.tuple, totals: tl.tensor) -> None:
    _column, place, is_written, is_padded = places
    tl.store(partials + place, totals, is_written)
    if totals.numel == 2:
        tl.store(partials + place + 1, 0.0, is_padded)

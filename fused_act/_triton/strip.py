"""csrc/cuda/strip.cuh in Triton: how a program's threads reach memory.

A block is threads x lanes, and a thread's lanes are 16 bytes. Every access then has the same
layout, which keeps Triton from passing values through shared memory.

`io` is a `Strip`, a step, and that step's part of a batch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .._core.extension import native
from . import elementary as m

# The enumerations of csrc/kernel/launch.h, and the layouts of csrc/python/triton.cpp.
INPUT, RESIDUAL, GATE, GRAD, OUTPUT, GRAD_RESIDUAL, GRAD_GATE = map(tl.constexpr, range(7))
UPSTREAM, GRAD_GRAD, SKIP = RESIDUAL, GRAD_RESIDUAL, GRAD
PASSED, POSITIVE = map(tl.constexpr, range(2))
DENSE, STRIDED, REPEATED = map(tl.constexpr, range(3))

PHILOX_KEY = tl.constexpr(native.PHILOX_KEY)


class Strip(NamedTuple):
    operands: tl.tuple
    """For each slot, each thread's address in step 0 and its advance, or else nothing."""
    masks: tl.tuple
    first: tl.tensor
    """Each thread's element in step 0."""
    lane: tl.tensor
    step_elements: tl.tensor
    thread_steps: tl.tensor
    lane_steps: tl.tensor
    """A single column, like `thread_steps`, if accesses are whole and aligned."""
    steps_done: tl.tensor
    """Steps count from here on, and so do the two above."""


@triton.jit
def operand(
    pointer: tl.tensor, gap: tl.tensor, place: tl.tuple, LAYOUT: tl.constexpr, UNIT: tl.constexpr
) -> tl.tuple:
    """Element i is at pointer + i + i // row * gap. UNIT divides the gap."""
    first, step_elements, gaps_before, gaps_per_step = place
    if pointer is None:
        return ()
    elif LAYOUT == REPEATED:
        return pointer + first * 0, 0
    elif LAYOUT == STRIDED:
        gap = gap // UNIT * UNIT
        return pointer + (first + gaps_before * gap), step_elements + gaps_per_step * gap
    else:
        return pointer + first, step_elements


@triton.jit
def _address(strip: Strip, step: tl.constexpr, SLOT: tl.constexpr) -> tl.tensor:
    address, advance = strip.operands[SLOT]
    return address + (strip.steps_done + step) * advance


@triton.jit
def _mask_byte(strip: Strip, step: tl.constexpr) -> tl.tensor:
    return (strip.first >> 3) + (strip.steps_done + step) * (strip.step_elements >> 3)


@triton.jit
def _bits_in_byte(strip: Strip) -> tl.tensor:
    """Threads with fewer than 8 lanes share a mask byte."""
    if strip.lane.shape[1] == 8:
        return strip.lane
    else:
        return (strip.first & 7).to(tl.int32) + strip.lane


@triton.jit
def _fetch_operand(strip: Strip, step: tl.constexpr, SLOT: tl.constexpr) -> tl.tensor:
    if len(strip.operands[SLOT]) == 0:
        return tl.full((), 0, tl.int32)
    else:
        address = _address(strip, step, SLOT)
        if strip.lane.numel == 8 and strip.lane_steps.shape[1] == 1:
            # In pairs, or each half would take a register of its own.
            address = address.to(tl.pointer_type(tl.uint32)) + tl.arange(0, 4)[None, :]
        else:
            address += strip.lane
        return tl.load(address, step < strip.lane_steps)


@triton.jit
def _fetch_mask(
    strip: Strip, step: tl.constexpr, MASK: tl.constexpr, IS_READ: tl.constexpr
) -> tl.tensor:
    if IS_READ and strip.masks[MASK] is not None:
        return tl.load(strip.masks[MASK] + _mask_byte(strip, step), step < strip.thread_steps)
    else:
        return tl.full((), 0, tl.int32)


@triton.jit
def _fetch(strip: Strip, step: tl.constexpr, READS_MASKS: tl.constexpr) -> tl.tuple:
    """Starts a step's loads. Nothing is converted, which would wait for them."""
    operands = (
        _fetch_operand(strip, step, INPUT),
        _fetch_operand(strip, step, RESIDUAL),
        _fetch_operand(strip, step, GATE),
        _fetch_operand(strip, step, GRAD),
    )
    masks = (
        _fetch_mask(strip, step, PASSED, READS_MASKS),
        _fetch_mask(strip, step, POSITIVE, READS_MASKS),
    )
    return operands, masks


@triton.jit
def fetch_batch(
    strip: Strip, first: tl.constexpr, STEPS: tl.constexpr, READS_MASKS: tl.constexpr
) -> tl.tuple:
    """See csrc/cuda/prefetch.cuh."""
    batch = ()
    for i in tl.static_range(STEPS):
        batch += (_fetch(strip, first + i, READS_MASKS),)
    return batch


@triton.jit
def copied(word: tl.tensor) -> tl.tensor:
    """A copy that stays where it is written."""
    if m.takes_ptx() and word.dtype.primitive_bitwidth == 32:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [word], word.dtype, False, 1)
    else:
        return word


@triton.jit
def _arrived(fetched: tl.tuple) -> tl.tuple:
    operands, masks = fetched
    return (
        [copied(words) if words.numel > 1 else words for words in operands],
        [copied(byte.to(tl.int32)) if byte.numel > 1 else byte for byte in masks],
    )


@triton.jit
def arrived(batch: tl.tuple) -> tl.tuple:
    """A copy, made before the next loads start: its wait would otherwise be for those too."""
    return [_arrived(fetched) for fetched in batch]


@triton.jit
def load(io: tl.tuple, SLOT: tl.constexpr) -> tl.tensor:
    strip, _step, fetched = io
    raw = fetched[0][SLOT]
    if raw.dtype != tl.uint32:
        return m.widen(raw)
    elif strip.operands[SLOT][0].dtype.element_ty == tl.bfloat16:
        # The copy keeps LLVM from taking signs off in integers, where that is not free.
        return copied(tl.interleave(raw << 16, raw & 0xFFFF0000).to(tl.float32, bitcast=True))
    else:
        halves = tl.interleave(raw, raw >> 16).to(tl.uint16)
        return halves.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def store(io: tl.tuple, SLOT: tl.constexpr, values: tl.tensor) -> None:
    strip, step, _fetched = io
    values = copied(values)  # Or LLVM moves a last selection past the rounding, and repacks.
    m.store_rounded(_address(strip, step, SLOT) + strip.lane, values, step < strip.lane_steps)


@triton.jit
def load_mask(io: tl.tuple, MASK: tl.constexpr) -> tl.tensor:
    return (io[2][1][MASK] & (1 << _bits_in_byte(io[0]))) != 0


@triton.jit
def _with_bits(
    byte: tl.tensor, bits: tl.tensor, FIRST: tl.constexpr, APART: tl.constexpr
) -> tl.tensor:
    """One predicated instruction for each lane. A sum would select, and then add as a tree."""
    if bits.shape[1] == 1:
        return tl.where(bits, byte | (1 << FIRST), byte)
    else:
        even, odd = tl.split(tl.reshape(bits, (bits.shape[0], bits.shape[1] // 2, 2)))
        return _with_bits(_with_bits(byte, even, FIRST, 2 * APART), odd, FIRST + APART, 2 * APART)


@triton.jit
def packed(bits: tl.tensor) -> tl.tensor:
    """Each thread's lanes as one number, which frees their predicate registers."""
    return _with_bits(tl.zeros((bits.shape[0], 1), tl.int32), bits, 0, 1)


@triton.jit
def store_mask(io: tl.tuple, MASK: tl.constexpr, byte: tl.tensor) -> None:
    strip, step, _fetched = io
    writes = step < strip.thread_steps
    sharers: tl.constexpr = 8 // strip.lane.shape[1]
    if sharers > 1:
        parts = tl.reshape(
            byte << (strip.first & 7).to(tl.int32), (byte.shape[0] // sharers, sharers)
        )
        whole = tl.broadcast_to(tl.sum(parts, 1, keep_dims=True), parts.shape)
        byte = tl.reshape(whole, byte.shape)
        writes &= (strip.first & 7) == 0
    tl.store(strip.masks[MASK] + _mask_byte(strip, step), byte.to(tl.uint8), writes)


@triton.constexpr_function
def _round_key(half: int, increment: int, rounds: int) -> int:
    return ((PHILOX_KEY.value >> 32 * half) + rounds * increment) % 2**32


@triton.jit
def _wide_product(word: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """See csrc/math/scalar.h."""
    if m.takes_ptx():
        factors = [word, tl.full(word.shape, FACTOR, tl.uint32)]
        return tl.inline_asm_elementwise(
            "mul.wide.u32 $0, $1, $2;", "=l,r,r", factors, tl.uint64, True, 1
        )
    else:
        return word.to(tl.uint64) * FACTOR


@triton.jit
def draw_kept(io: tl.tuple, seed: tl.tensor, drop_below: tl.tensor) -> tl.tensor:
    """The stream of csrc/math/philox.h."""
    byte, bit = _mask_byte(io[0], io[1]), _bits_in_byte(io[0])
    w0, w1 = byte.to(tl.uint32), (byte >> 32).to(tl.uint32)
    w2, w3 = w0 * 0 + seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    # `tl.philox` takes two multiplications for each of these.
    for i in tl.static_range(10):
        product0, product1 = _wide_product(w0, 0xD2511F53), _wide_product(w2, 0xCD9E8D57)
        w0 = (product1 >> 32).to(tl.uint32) ^ w1 ^ _round_key(0, 0x9E3779B9, i)
        w2 = (product0 >> 32).to(tl.uint32) ^ w3 ^ _round_key(1, 0xBB67AE85, i)
        w1, w3 = product1.to(tl.uint32), product0.to(tl.uint32)
    word = tl.where(bit < 4, tl.where(bit < 2, w0, w1), tl.where(bit < 6, w2, w3))
    # A high half is compared where it lies.
    kept = tl.where((bit & 1) == 0, word << 16, word) >= drop_below.to(tl.uint32) << 16
    return kept & (tl.broadcast_to(drop_below, kept.shape) <= 0xFFFF)

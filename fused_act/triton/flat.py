"""The pipeline where there are no channels, sums or gaps, and so nothing to set up."""

import triton
import triton.language as tl

from . import pipeline


@triton.jit(do_not_specialize=["drop_below", "size"])
def flat_kernel(
    input: tl.tensor,
    residual: tl.tensor,
    gate: tl.tensor,
    grad: tl.tensor,
    output: tl.tensor,
    grad_residual: tl.tensor,
    grad_gate: tl.tensor,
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
    PASS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHAPE: tl.constexpr,
    FEATURES: tl.constexpr,
    FORMS: tl.constexpr,
    DTYPE: tl.constexpr,
    PACKS: tl.constexpr,
) -> None:
    narrow: tl.constexpr = DTYPE.primitive_bitwidth == 16
    pointers = (input, residual, gate, grad, output, grad_residual, grad_gate)
    scalars = pipeline.rounded_scalars((a, b, gain, clamp, keep_scale), DTYPE)
    state = ((passed, positive), scalars, 0 if seed is None else tl.load(seed), drop_below)
    start = tl.program_id(0).to(tl.int64) * (8 * PACKS)
    pack, lane = 8 * tl.arange(0, PACKS)[:, None], tl.arange(0, 8)[None, :]
    # Only the last block has to check its elements, which rules out 16-byte accesses.
    if start + 8 * PACKS <= size:
        everywhere = tl.full((PACKS, 1), 1, tl.int1)
        whole = (pointers, 0, start + pack, lane, 0, everywhere, everywhere)
        pipeline.run(whole, None, state, PASS, ACTIVATION, SHAPE, FEATURES, FORMS, narrow)
    else:
        left = (size - start).to(tl.int32)
        ragged = (pointers, 0, start + pack, lane, 0, pack + lane < left, pack < left)
        pipeline.run(ragged, None, state, PASS, ACTIVATION, SHAPE, FEATURES, FORMS, narrow)

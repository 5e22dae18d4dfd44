"""The kernels' bit masks in plain torch ops. Bits follow the output's memory order."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Attach = Callable[[Tensor], Tensor]
"""Ties a constant to the input's history, so that the next derivative is 0 and not an error."""


def detached(constant: Tensor) -> Tensor:
    return constant


def to_bits(flags: Tensor) -> Tensor:
    """Of contiguous booleans. A product gathers the low bits of a word's bytes in its top byte."""
    padded = F.pad(flags, (0, -len(flags) % 8)) if len(flags) % 8 else flags
    return (padded.view(torch.int64) * 0x0102040810204080 >> 56).to(torch.uint8)


def from_bits(
    mask: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    one: Tensor | None = None,
) -> Tensor:
    """`one` for a set bit and 0 for a clear one, by looking up eight at a time."""
    values = torch.arange(256, device=mask.device)
    table = (values[:, None] >> values[:8] & 1).to(dtype)
    table = table if one is None else table * one
    return table.index_select(0, mask.int()).as_strided(shape, strides)


def pack(bits: Tensor, order: Tensor, mask: Tensor) -> None:
    flat = torch.empty_like(order, dtype=torch.bool).copy_(bits).as_strided((bits.numel(),), (1,))
    mask.copy_(to_bits(flat))


def unpack(mask: Tensor, like: Tensor, strides: Sequence[int]) -> Tensor:
    return from_bits(mask, like.shape, strides, like.dtype)


def backward(
    grad: Tensor,
    strides: Sequence[int],
    passed: Tensor | None,
    positive: Tensor | None,
    slope: float,
    attach: Attach = detached,
) -> Tensor:
    if positive is not None:
        signs = attach(unpack(positive, grad, strides))
        grad = torch.ops.aten.leaky_relu_backward(grad, signs, slope, False)
    if passed is not None:
        grad = torch.ops.aten.threshold_backward(grad, attach(unpack(passed, grad, strides)), 0)
    return grad

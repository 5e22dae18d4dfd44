"""The kernels' bit masks in plain torch ops. Bits follow the output's memory order."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Attach = Callable[[Tensor], Tensor]
"""Ties a constant to the input's history, so that the next derivative is 0 and not an error."""


def detached(constant: Tensor) -> Tensor:
    return constant


def pack(bits: Tensor, order: Tensor, mask: Tensor) -> None:
    flat = torch.empty_like(order, dtype=torch.uint8).copy_(bits).as_strided((bits.numel(),), (1,))
    by_byte = F.pad(flat, (0, -len(flat) % 8)).view(-1, 8)
    mask.copy_((by_byte << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(1))


def unpack(mask: Tensor, like: Tensor, strides: Sequence[int]) -> Tensor:
    """1 for a set bit and 0 for a clear one, by looking up eight at a time."""
    values = torch.arange(256, device=mask.device)
    table = (values[:, None] >> values[:8] & 1).to(like.dtype)
    return table.index_select(0, mask.int()).as_strided(like.shape, strides)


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

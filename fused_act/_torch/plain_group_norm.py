"""What plain.py does for the elementwise formula, for group norm. See csrc/kernel/groups.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import masks, plain, reference


def _normalised(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Also each group's mean and inverse deviation. All three are samples x groups x the rest."""
    grouped = x.reshape(x.size(0), groups, -1)
    mean = grouped.mean(-1, keepdim=True)
    centered = grouped - mean
    inv_std = (centered.square().mean(-1, keepdim=True) + eps).rsqrt()
    return centered * inv_std, mean, inv_std


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * reference.along(weight, 1, x)
    return x if bias is None else x + reference.along(bias, 1, x)


def forward(
    formula: plain.Formula,
    groups: int,
    eps: float,
    inputs: Sequence[Any],
    output: Tensor,
    statistics: Tensor,
) -> None:
    input, weight, bias, _ = inputs
    normalised, *by_group = _normalised(input.double(), groups, eps)
    mean, inv_std = (each.expand(-1, -1, input.size(1) // groups).flatten(1) for each in by_group)
    scale, error = _affine(inv_std, weight), mean - mean.to(statistics.dtype)
    shift = _affine(-error * scale, None, bias)
    statistics.copy_(torch.stack((mean, error, inv_std, scale, shift)).flatten())
    z = _affine(normalised.view(input.shape), weight, bias).to(statistics.dtype)
    output.copy_(formula.value(z))


def backward(
    formula: plain.Formula,
    groups: int,
    eps: float,
    grad: Tensor,
    saved: Sequence[Any],
    on_kernels: plain.KernelDerivative | None,
) -> tuple[Tensor | None, ...]:
    """dx = inv_std (w - mean(w) - n mean(w n)), where n is x normalised and w = weight dz."""
    input, weight, bias, *_, statistics = saved
    normalised, _, inv_std = _normalised(input.to(statistics.dtype), groups, eps)
    n = normalised.view(input.shape)
    operands = plain.Saved(_affine(n, weight, bias))
    grad_z = plain.backward(formula, (), masks.detached, grad, operands, False, on_kernels)[0]
    w = _affine(grad_z, weight).reshape(normalised.shape)
    along_n = (w * normalised).mean(-1, keepdim=True)
    grad_input = inv_std * (w - w.mean(-1, keepdim=True) - normalised * along_n)
    others = [0, *range(2, input.dim())]
    return grad_input.view(input.shape), (grad_z * n).sum(others), grad_z.sum(others), None

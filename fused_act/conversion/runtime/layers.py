"""Layers that end by adding a bias, which a fused call can add instead."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.extension import native

Unbiased = tuple[Tensor, Tensor, int]
"""A layer's result before its bias, the bias, and the dimension that it runs along."""

Split = Callable[[Any, Tensor], Unbiased | None]
"""None if the layer is better run whole."""


def _weight_and_bias(layer: nn.Module, width: int) -> tuple[Tensor, Tensor] | None:
    attributes, own = layer.__dict__, layer._parameters
    is_shadowed = "weight" in attributes or "bias" in attributes
    if "weight" in own and "bias" in own and not is_shadowed:
        found: Any = own["weight"], own["bias"]  # Module.__getattr__ is slow.
    else:
        found = layer.weight, layer.bias
    is_usual = found[1] is not None and native.is_eager(*found) and found[1].shape == (width,)
    return found if is_usual else None


def _product(multiply: Callable[[Tensor, Tensor], Tensor], width: str) -> Split:
    def split(layer: Any, x: Tensor) -> Unbiased | None:
        # A GEMM adds its bias for nothing. Moving it only spares the pass that sums its gradient.
        found = torch.is_grad_enabled() and _weight_and_bias(layer, getattr(layer, width))
        return (multiply(x, found[0]), found[1], -1) if found and found[1].requires_grad else None

    return split


def _convolution(layer: Any, x: Tensor) -> Unbiased | None:
    found = _weight_and_bias(layer, layer.out_channels)
    return found and (layer._conv_forward(x, found[0], None), found[1], 1 - found[0].dim())


def _transposed(function: Callable[..., Tensor]) -> Split:
    def split(m: Any, x: Tensor) -> Unbiased | None:
        found = _weight_and_bias(m, m.out_channels)
        settings = (m.stride, m.padding, m.output_padding, m.groups, m.dilation)
        return found and (function(x, found[0], None, *settings), found[1], 1 - found[0].dim())

    return split


def frozen_norm(norm: Any, x: Tensor) -> Unbiased | None:
    """x * scale + shift. Unlike batch norm's kernels, that does not keep x for backward."""
    tensors = weight, bias, mean, variance = (
        *(norm.weight, norm.bias),
        *(norm.running_mean, norm.running_var),
    )
    if x.dim() != 4 or not native.is_eager(*tensors):
        return None
    if any((t.shape, t.dtype) != (x.shape[1:2], weight.dtype) for t in tensors):
        return None
    scale = weight * (variance + getattr(norm, "eps", 1e-5)).rsqrt()
    return x * scale.view(1, -1, 1, 1), bias - mean * scale, 1


transposed_linear = _product(torch.matmul, "nf")

# With the function of torch.nn.functional that each one calls.
LAYERS: dict[type, tuple[Split, str]] = {
    nn.Linear: (_product(F.linear, "out_features"), "linear"),
    nn.Conv1d: (_convolution, "conv1d"),
    nn.Conv2d: (_convolution, "conv2d"),
    nn.Conv3d: (_convolution, "conv3d"),
    nn.ConvTranspose1d: (_transposed(F.conv_transpose1d), "conv_transpose1d"),
    nn.ConvTranspose2d: (_transposed(F.conv_transpose2d), "conv_transpose2d"),
    nn.ConvTranspose3d: (_transposed(F.conv_transpose3d), "conv_transpose3d"),
}

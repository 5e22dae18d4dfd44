"""Inputs that torch saves whole, though backward reads only their shape and layout."""

import math
from types import FrameType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core import internals
from .values import Recipe, is_dense, is_plain

# A hook is not told which op is saving. Each of these functions runs one, and nothing else.
_POOLS_AND_PADS = frozenset(
    function.__code__
    for function in (
        *(getattr(F, f"_max_pool{n}d") for n in (1, 2, 3)),
        *(getattr(F, f"max_pool{n}d_with_indices") for n in (1, 2, 3)),
        *(nn.AvgPool1d.forward, nn.AvgPool2d.forward, nn.AvgPool3d.forward),
        *(F.adaptive_avg_pool2d, F.adaptive_avg_pool3d, F.pad),
    )
)
_CONVOLUTIONS = frozenset(kind._conv_forward.__code__ for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d))
_NODES = frozenset(
    f"{name}Backward0"
    for name in (
        *(f"MaxPool{n}DWithIndices" for n in (2, 3)),
        *(f"{kind}Pool{n}D" for kind in ("Avg", "AdaptiveAvg") for n in (2, 3)),
        *(f"{kind}Pad{n}D" for kind in ("Reflection", "Replication") for n in (1, 2, 3)),
    )
)


def is_saved_for_its_shape(tensor: Tensor, caller: FrameType) -> bool:
    if caller.f_code in _CONVOLUTIONS:
        if caller.f_locals["weight"].requires_grad:
            return False
    elif caller.f_code not in _POOLS_AND_PADS:
        return False
    if internals.is_in_forward_ad():  # A tangent's formula runs other ops.
        return False
    # Other devices have derivatives of their own: MPS's max pooling reads the values.
    is_known = tensor.is_cpu or tensor.is_cuda
    return is_known and tensor.requires_grad and is_plain(tensor) and is_dense(tensor)


def blank_like(tensor: Tensor) -> Recipe:
    return Recipe(_blank, [tensor.shape, tensor.stride(), tensor.dtype, tensor.device])


def _blank(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    blank = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    node = internals.running_node()
    if node is None:  # Someone is looking at the graph, and must not take these for the values.
        return blank.fill_(math.nan)
    name = node.name()
    is_frozen = name == "ConvolutionBackward0" and node.next_functions[1][0] is None
    if not (is_frozen or name in _NODES):
        raise RuntimeError(
            f"{name} reads the input of a pooling, a padding or a frozen convolution, of "
            "which fused_act kept only the shape. Convert the model with recompute=False."
        )
    return blank

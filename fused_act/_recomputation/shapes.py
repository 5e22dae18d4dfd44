"""Inputs that torch saves whole, though backward reads only their shape and layout."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._core import internals
from .callers import Caller
from .values import Recipe, is_dense, is_plain, stream_of

# Each of these functions runs one op, and nothing else.
_POOLS_AND_PADS = frozenset(
    name.format(n)
    for name in (
        *("_max_pool{}d", "max_pool{}d_with_indices"),
        *("AvgPool{}d.forward", "adaptive_avg_pool{}d", "pad"),
    )
    for n in (1, 2, 3)
)
_CONVOLUTIONS = frozenset(f"Conv{n}d._conv_forward" for n in (1, 2, 3))
_NODES = frozenset(
    f"{name}Backward0"
    for name in (
        *(f"MaxPool{n}DWithIndices" for n in (2, 3)),
        *(f"{kind}Pool{n}D" for kind in ("Avg", "AdaptiveAvg") for n in (2, 3)),
        *(f"{kind}Pad{n}D" for kind in ("Reflection", "Replication") for n in (1, 2, 3)),
    )
)

_storages = weakref.WeakValueDictionary[Hashable, torch.UntypedStorage]()


def is_saved_for_its_shape(tensor: Tensor, caller: Caller) -> bool:
    if caller.name in _CONVOLUTIONS:
        if caller.variables["weight"].requires_grad:
            return False
    elif caller.name not in _POOLS_AND_PADS:
        return False
    if internals.is_in_forward_ad():  # A tangent's formula runs other ops.
        return False
    # Other devices have derivatives of their own: MPS's max pooling reads the values.
    is_known = tensor.is_cpu or tensor.is_cuda
    return is_known and tensor.requires_grad and is_plain(tensor) and is_dense(tensor)


def may_be_saving_a_blank() -> bool:
    """A forward may take a gradient. What that saves again has the input's history."""
    node = internals.running_node()
    return node is not None and _reads_only_a_shape(node)


def blank_like(tensor: Tensor) -> Recipe:
    original = weakref.ref(tensor.untyped_storage())
    return Recipe(_blank, [original, tensor.shape, tensor.stride(), tensor.dtype, tensor.device])


def _reads_only_a_shape(node: Any) -> bool:
    name = node.name()
    return name in _NODES or (name == "ConvolutionBackward0" and node.next_functions[1][0] is None)


def _blank(
    original: weakref.ref[torch.UntypedStorage],
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    node = internals.running_node()
    if node is None:  # Someone is looking at the graph, and must not take these for the values.
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(math.nan)
    if not _reads_only_a_shape(node):
        raise RuntimeError(
            f"{node.name()}, or a hook on it, reads the input of a pooling, a padding or a frozen "
            "convolution, of which fused_act kept only the shape. Convert the model with "
            "recompute=False."
        )
    size, storage = shape.numel() * dtype.itemsize, original()
    if storage is None or storage.nbytes() < size:  # Else another reader has kept it, at no cost.
        storage = _shared_storage(size, device)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def _shared_storage(size: int, device: torch.device) -> torch.UntypedStorage:
    """The graph of a convolution's gradient keeps its blank, and many may stand for one tensor."""
    key = size, device, stream_of(device)
    storage = _storages.get(key)
    if storage is None:
        storage = _storages[key] = torch.UntypedStorage(size, device=device)
    return storage

"""Saved tensors with no history that fit in fewer bytes: dropout's masks and pooling's indices."""

import math
from collections.abc import Callable
from functools import partial
from types import FrameType

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch import masks
from .values import Recipe, Value, has_the_same_bits, is_dense, is_plain

Compactor = Callable[[Value], Recipe | None]

_DROPOUT = F.dropout.__code__
# The forms that do not return their indices, with the dimensions that an index spans.
_POOLS = {getattr(F, f"_max_pool{n}d").__code__: n for n in (1, 2, 3)}


def compactor(tensor: Tensor, caller: FrameType | None) -> Compactor | None:
    """It is to be called later, once the op that is saving `tensor` has filled it."""
    if tensor.requires_grad or tensor._base is not None or not is_plain(tensor):
        return None
    if tensor.storage_offset() or not is_dense(tensor):
        return None
    if tensor.is_floating_point():
        # On a CPU, torch's dropout saves numbers that it wrote twice, also inside attention.
        return _scaled_bits if tensor.is_cpu and tensor._version == 2 else None
    if caller is None:
        return None
    if tensor.dtype == torch.int64 and caller.f_code in _POOLS:
        plane = math.prod(caller.f_locals["input"].shape[-_POOLS[caller.f_code] :])
        if plane <= 1 << 31:
            return partial(_narrowed, torch.uint16 if plane <= 1 << 16 else torch.int32)
    return _bits if tensor.dtype == torch.bool and caller.f_code is _DROPOUT else None


def _bits(value: Value, scale: Tensor | None = None) -> Recipe:
    mask = value.peek()
    bits = Value(masks.to_bits(mask.as_strided((mask.numel(),), (1,)).bool()))
    return Recipe(masks.from_bits, [bits, mask.shape, mask.stride(), mask.dtype, scale])


def _scaled_bits(value: Value) -> Recipe | None:
    noise = value.peek()
    recipe = _bits(value, noise.max())
    return recipe if has_the_same_bits(value.replacement(recipe).peek(), noise) else None


def _narrowed(dtype: torch.dtype, value: Value) -> Recipe:
    return Recipe(Tensor.long, [Value(value.peek().to(dtype))])

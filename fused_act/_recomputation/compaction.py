"""Saved tensors with no history that fit in fewer bytes: dropout's masks and pooling's indices."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._torch import masks
from .callers import Caller
from .values import Recipe, Value, has_the_same_bits, is_dense, is_plain

Compactor = Callable[[Value], Recipe | None]

# The forms that do not return their indices, with the dimensions that an index spans.
_POOLS = {f"_max_pool{n}d": n for n in (1, 2, 3)}


def compactor(tensor: Tensor, caller: Caller) -> Compactor | None:
    """It is to be called later, once the op that is saving `tensor` has filled it."""
    if tensor.requires_grad or tensor._base is not None or not is_plain(tensor):
        return None
    if tensor.storage_offset() or not is_dense(tensor):
        return None
    if tensor.is_floating_point():
        # On a CPU, torch's dropout saves numbers that it wrote twice, also inside attention.
        return _scaled_bits if tensor.is_cpu and tensor._version == 2 else None
    if tensor.dtype == torch.int64 and caller.name in _POOLS:
        plane = math.prod(caller.variables["input"].shape[-_POOLS[caller.name] :])
        if plane <= 1 << 31:
            return partial(_narrowed, torch.uint16 if plane <= 1 << 16 else torch.int32)
    return _bits if tensor.dtype == torch.bool and caller.name == "dropout" else None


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

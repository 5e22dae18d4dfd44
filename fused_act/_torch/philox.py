"""The kernels' dropout stream (csrc/math/philox.h) in plain torch ops."""

import math

import torch
from torch import Tensor

from .._core.extension import native

_WORD = 0xFFFFFFFF


def philox(
    key: tuple[Tensor | int, Tensor | int], counter: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Philox4x32-10, on 32-bit words held in int64."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((p1 >> 32) ^ c1 ^ k0) & _WORD, ((p0 >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = p1 & _WORD, p0 & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


def keep_mask(like: Tensor, p: float) -> Tensor:
    """Draws the elements that dropout keeps, in the memory order of `empty_like(like)`."""
    keep = torch.zeros_like(like, dtype=torch.bool)
    if p == 1 or like.numel() == 0:
        return keep
    seed = native.draw_seed(like.device)
    pack = torch.arange((like.numel() + 7) // 8, device=like.device)
    counter = (pack & _WORD, pack >> 32, seed & _WORD, seed >> 32 & _WORD)
    words = torch.stack(philox((native.PHILOX_KEY & _WORD, native.PHILOX_KEY >> 32), counter), 1)
    draws = torch.stack((words & 0xFFFF, words >> 16), 2).flatten()
    return (draws >= math.floor(p * 65536 + 0.5)).as_strided(keep.shape, keep.stride())

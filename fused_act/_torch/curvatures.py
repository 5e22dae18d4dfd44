"""The curvatures of csrc/math/activations.h, in differentiable ops."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def _elu(x: Tensor, alpha: float, scale: float) -> Tensor:
    return torch.where(x >= 0, 0, x.clamp(max=0).exp() * (alpha * scale))


def _gelu(x: Tensor, a: float, b: float) -> Tensor:
    return (2 - x * x) * torch.exp(x * x / -2) / math.sqrt(2 * math.pi)


def _self_gated(t: Tensor, lever: Tensor | float, base: Tensor | float) -> Tensor:
    gate, rest = torch.sigmoid(t), torch.sigmoid(-t)  # 1 - gate would cancel.
    return gate * rest * (base + lever * (rest - gate))


def _gelu_tanh(x: Tensor, a: float, b: float) -> Tensor:
    linear = math.sqrt(8 / math.pi)
    square = 0.044715 * linear * x * x
    rate = linear + 3 * square
    return _self_gated(x * (linear + square), x * rate * rate, 2 * linear + 12 * square)


def _tanh(x: Tensor, a: float, b: float) -> Tensor:
    y = torch.tanh(x)
    return -2 * y * (1 - y * y)


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    t = x * beta
    return torch.where(t >= threshold, 0, torch.sigmoid(t) * torch.sigmoid(-t) * beta)


CURVATURES: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "squared_relu": lambda x, a, b: torch.full_like(x, 2),
    "sigmoid": lambda x, a, b: _self_gated(x, 1, 0),
    "tanh": _tanh,
    "elu": _elu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x, a, b: _self_gated(x, x, 2),
    "softplus": _softplus,
}

CURVATURES_AT_OUTPUT: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": lambda y: 1 - 2 * y,
    "tanh": lambda y: -2 * y,
    "elu": lambda y: y < 0,
}

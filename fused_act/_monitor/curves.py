"""Where each activation's curve is flat, and when a unit fires, as told from its outputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.activations import Activation


class Curve(NamedTuple):
    is_flat: Callable[[Tensor], Tensor]
    fires_above: float | None = None
    """None where a unit has no resting state."""
    can_die: bool = False
    """A unit that never fires gets next to no gradient."""
    is_stuck: Callable[[Tensor], Tensor] | None = None
    """The flat part that counts towards the problem "saturated": a rectifier's zeros do not."""


def _nowhere(y: Tensor) -> Tensor:
    return torch.zeros_like(y, dtype=torch.bool)


def _bounded(is_flat: Callable[[Tensor], Tensor]) -> Curve:
    return Curve(is_flat, is_stuck=is_flat)


def curve_of(activation: Activation) -> Curve:
    """A smooth curve counts as flat where its slope is under about 8% of its peak."""
    name, a, b = activation
    if name == "sigmoid":
        return _bounded(lambda y: (y - 0.5).abs() > 0.48)
    if name == "tanh":
        return _bounded(lambda y: y.abs() > 0.96)
    if name == "relu6":
        return Curve(lambda y: (y <= 0) | (y >= 6), 0.0, True, lambda y: y >= 6)
    if name in ("relu", "squared_relu", "gelu", "gelu_tanh", "silu"):
        return Curve(lambda y: y <= 0, 0.0, True)
    if name == "threshold":
        return Curve(lambda y: y == b, b if b <= a else None, True)
    if name in ("elu", "selu") and a > 0:
        return Curve(lambda y: y < -0.92 * a * b, -0.92 * a * b, True)
    if name == "softplus" and a > 0:
        return Curve(lambda y: y < 0.083 / a, 0.083 / a, True)
    if name.startswith("step"):
        return Curve(_nowhere, 0.0, True)
    return Curve(_nowhere, 0.0 if name == "leaky_relu" and a >= 0 else None)

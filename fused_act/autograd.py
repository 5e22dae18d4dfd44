"""The core four as `torch.autograd.Function`s, on every back end.

A Python node would double the cost of a small call, so `apply` records the C++ node that
`functional` does. `forward` and `backward` serve torch.compile, and subclasses that extend them.
"""

from typing import Any

import torch
from torch import Tensor

from ._core.activation import Activation
from ._core.records import NAMED, RECORDS
from ._core.routing import activate
from ._torch import plain

__all__ = ["LeakyReLUFunction", "ReLUFunction", "SigmoidFunction", "TanhFunction"]


class _ActivationFunction(torch.autograd.Function):
    @classmethod
    def _apply(cls, activation: Activation, input: Tensor, *others: float) -> Tensor:
        is_ours = cls.__module__ == __name__
        return activate(activation, input) if is_ours else super().apply(input, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (at,) = ctx.saved_tensors
        at_output = RECORDS[ctx.activation.name].backward_from_output is not None
        return plain.derivative(ctx.activation, grad, at, at_output), *[None] * ctx.other_arguments


def _forward(ctx: Any, activation: Activation, input: Tensor, other_arguments: int = 0) -> Tensor:
    ctx.activation, ctx.other_arguments = activation, other_arguments
    # An exported graph keeps only `forward`, so that has to be differentiable by itself.
    with torch.set_grad_enabled(torch.compiler.is_exporting()):
        output = activate(activation, input)
    # What torch keeps. ReLU's output is positive where its input is.
    ctx.save_for_backward(input if RECORDS[activation.name].torch_saves_input else output)
    return output


class ReLUFunction(_ActivationFunction):
    """`ReLUFunction.apply(x)` is `max(x, 0)`."""

    @classmethod
    def apply(cls, input: Tensor) -> Tensor:
        return cls._apply(NAMED["relu"], input)

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return _forward(ctx, NAMED["relu"], input)


class LeakyReLUFunction(_ActivationFunction):
    """`LeakyReLUFunction.apply(x, negative_slope)` is `x` above 0, else `negative_slope * x`."""

    @classmethod
    def apply(cls, input: Tensor, negative_slope: float = 0.01) -> Tensor:
        return cls._apply(Activation("leaky_relu", negative_slope), input, negative_slope)

    @staticmethod
    def forward(ctx: Any, input: Tensor, slope: float | None = None) -> Tensor:
        activation = NAMED["leaky_relu"] if slope is None else Activation("leaky_relu", slope)
        return _forward(ctx, activation, input, int(slope is not None))


class SigmoidFunction(_ActivationFunction):
    """`SigmoidFunction.apply(x)` is `1 / (1 + exp(-x))`."""

    @classmethod
    def apply(cls, input: Tensor) -> Tensor:
        return cls._apply(NAMED["sigmoid"], input)

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return _forward(ctx, NAMED["sigmoid"], input)


class TanhFunction(_ActivationFunction):
    """`TanhFunction.apply(x)` is `tanh(x)`."""

    @classmethod
    def apply(cls, input: Tensor) -> Tensor:
        return cls._apply(NAMED["tanh"], input)

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        return _forward(ctx, NAMED["tanh"], input)

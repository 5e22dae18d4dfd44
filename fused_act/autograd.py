"""The core four as `torch.autograd.Function`s, on every back end.

`functional` reaches the same forward and backward through a C++ node, which costs less per call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._core.activation import Activation
from ._core.backends import choice
from ._core.extension import native
from ._core.records import NAMED
from ._core.routing import activate

__all__ = ["LeakyReLUFunction", "ReLUFunction", "SigmoidFunction", "TanhFunction"]


class _ActivationFunction(torch.autograd.Function):
    @classmethod
    def _apply(cls, activation: Activation, input: Tensor) -> Tensor:
        if native is not None and not is_dynamo_compiling():
            operation = native.plan(choice.backend, activation, input)
            if operation is not None:
                # `plan` has ruled out the transforms that Function.apply would look for.
                return super(torch.autograd.Function, cls).apply(input, activation.a, operation)  # type: ignore[misc]
        return activate(activation, input)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.operation is not None:
            return ctx.operation.backward(grad, ctx.saved_tensors), None, None
        pullback = torch.func.vjp(lambda x: activate(ctx.activation, x), *ctx.saved_tensors)[1]
        return *pullback(grad), *[None] * ctx.other_arguments


def _forward(
    ctx: Any, activation: Activation, input: Tensor, operation: Any, other_arguments: int = 0
) -> Tensor:
    ctx.operation = operation
    if operation is not None:
        output, saved = operation.forward(input, ctx.needs_input_grad[0])
        ctx.save_for_backward(*saved)
        return output
    # torch.compile skips `apply`, and traces `forward` and `backward` with the caller's arguments.
    ctx.activation, ctx.other_arguments = activation, other_arguments
    ctx.save_for_backward(input)
    # An exported graph keeps only `forward`, so that has to be differentiable by itself.
    with torch.set_grad_enabled(torch.compiler.is_exporting()):
        return activate(activation, input)


class ReLUFunction(_ActivationFunction):
    """`ReLUFunction.apply(x)` is `max(x, 0)`."""

    @classmethod
    def apply(cls, input: Tensor) -> Tensor:
        return cls._apply(NAMED["relu"], input)

    @staticmethod
    def forward(ctx: Any, input: Tensor, _: float = 0.0, operation: Any = None) -> Tensor:
        return _forward(ctx, NAMED["relu"], input, operation)


class LeakyReLUFunction(_ActivationFunction):
    """`LeakyReLUFunction.apply(x, negative_slope)` is `x` above 0, else `negative_slope * x`."""

    @classmethod
    def apply(cls, input: Tensor, negative_slope: float = 0.01) -> Tensor:
        return cls._apply(Activation("leaky_relu", negative_slope), input)

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, slope: float | None = None, operation: Any = None
    ) -> Tensor:
        activation = NAMED["leaky_relu"] if slope is None else Activation("leaky_relu", slope)
        return _forward(ctx, activation, input, operation, int(slope is not None))


class SigmoidFunction(_ActivationFunction):
    """`SigmoidFunction.apply(x)` is `1 / (1 + exp(-x))`."""

    @classmethod
    def apply(cls, input: Tensor) -> Tensor:
        return cls._apply(NAMED["sigmoid"], input)

    @staticmethod
    def forward(ctx: Any, input: Tensor, _: float = 0.0, operation: Any = None) -> Tensor:
        return _forward(ctx, NAMED["sigmoid"], input, operation)


class TanhFunction(_ActivationFunction):
    """`TanhFunction.apply(x)` is `tanh(x)`."""

    @classmethod
    def apply(cls, input: Tensor) -> Tensor:
        return cls._apply(NAMED["tanh"], input)

    @staticmethod
    def forward(ctx: Any, input: Tensor, _: float = 0.0, operation: Any = None) -> Tensor:
        return _forward(ctx, NAMED["tanh"], input, operation)

"""The activations with parameters that are learned for each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import Activation, Foreign, Record

_SNAKE_EPS = 1e-9


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    """In x's dtype, and shaped to broadcast along its dimension 1. torch.fx can trace this."""
    is_scalar = isinstance(x, Tensor) and x.dim() == 0
    return values.to(x.dtype).reshape(() if is_scalar else (-1,) + (1,) * (x.dim() - 2))


def _prelu_backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
    return torch.ops.aten._prelu_kernel_backward(grad, x, _by_channel(p.a, x))[0]


def _snake_terms(x: Tensor, p: Activation) -> tuple[Tensor, Tensor, Tensor]:
    """y = x + r sin^2(alpha x). These are alpha, alpha x and r."""
    alpha = _by_channel(p.a, x)
    return alpha, alpha * x, 1 / (_by_channel(p.b, x) + _SNAKE_EPS)


def _snake(x: Tensor, p: Activation) -> Tensor:
    _, angle, r = _snake_terms(x, p)
    sine = torch.sin(angle)
    return x + sine * sine * r


def _snake_backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
    alpha, angle, r = _snake_terms(x, p)
    return grad * (1 + torch.sin(2 * angle) * (alpha * r))


def _snake_gradients(grad: Tensor, x: Tensor, p: Activation) -> tuple[Tensor, Tensor]:
    _, angle, r = _snake_terms(x, p)
    return grad * x * torch.sin(2 * angle) * r, grad * torch.sin(angle).square() * (r * -r)


LEARNED = {
    "prelu": Record(
        kernel="prelu",
        parameters=lambda weight: (weight,),
        examples=({"weight": 0.25},),
        function="prelu",
        module="PReLU",
        form={},
        calls=("prelu",),
        foreign=(Foreign("timm.layers.activations.PReLU"),),
        forward=lambda x, p: F.prelu(x, p.a.to(x.dtype)),
        in_place=None,
        backward=_prelu_backward,
        backward_from_output=None,
        active=None,
        parameter_gradients=lambda grad, x, p: (torch.where(x > 0, 0, x * grad),),
        autocast="lower",
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=True,
        rests=None,
        saturates=None,
    ),
    "snake": Record(
        kernel="snake",
        parameters=lambda alpha, beta=None: (alpha, alpha if beta is None else beta),
        examples=({"alpha": 0.75},),
        function="snake",
        module="Snake",
        form={},
        calls=("sin",),
        foreign=(
            Foreign("transformers.models.dac.modeling_dac.Snake1d", is_widened_by_autocast=True),
        ),
        forward=_snake,
        in_place=None,
        backward=_snake_backward,
        backward_from_output=None,
        active=None,
        parameter_gradients=_snake_gradients,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=True,
        rests=None,
        saturates=None,
    ),
}

"""Activations with the arguments of `torch.nn.functional`, and keywords to fuse neighbours."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Unpack

import torch
from torch import Tensor

from ._core import norms, routing
from ._core.activation import Activation
from ._core.chain import Chain, Fusion
from ._core.observers import hooks, observed
from ._core.records import NAMED, bind, form_of
from ._core.routing import activate
from ._core.softmax import LOG_SOFTMAX, SOFTMAX, SOFTMIN, along_lines
from ._core.spellings import resolve

__all__ = [
    "batch_norm_act",
    "celu",
    "dropout",
    "elu",
    "gated_tanh",
    "gelu",
    "glu",
    "group_norm_act",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "identity",
    "leaky_relu",
    "leaky_relu_",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "quick_gelu",
    "relu",
    "relu6",
    "relu_",
    "selu",
    "sigmoid",
    "sigmoid_",
    "silu",
    "snake",
    "softcap",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "step",
    "tanh",
    "tanh_",
    "tanhshrink",
    "threshold",
]

_KEYWORDS = Fusion.__optional_keys__
_FUSION = """
The keywords fuse its neighbours, in one pass forward and one backward:

    skip + dropout(clamp(gain * act(input + bias + residual) * gate))

Keyword Args:
    bias, bias_dim: a 1-D tensor, and the dimension to add it along (-1).
    residual, gate, skip: tensors that broadcast to the input.
    gain, clamp: a factor (1.0), and a limit on the magnitude (None).
    dropout, training: the probability of a zero (0.0), and whether it applies (True).
"""


def _elementwise[Function: Callable[..., Tensor]](function: Function) -> Function:
    """Documents the arguments that all of these share."""
    formula, _, own = (inspect.getdoc(function) or "").partition("\n\nArgs:")
    in_place = "\n    inplace: whether to write the result over the input."
    rest = own + in_place * ("inplace" in function.__annotations__)
    function.__doc__ = f"{formula}\n\nArgs:\n    input: x, of any shape.{rest}\n{_FUSION}"
    return function


def _fused(activation: Activation, input: Tensor, inplace: bool, fusion: Fusion) -> Tensor:
    if not (fusion or hooks):
        return activate(activation, input, inplace)
    if not _KEYWORDS.issuperset(fusion):
        unknown = min(fusion.keys() - _KEYWORDS)
        raise TypeError(f"{activation.name}() got an unexpected keyword argument {unknown!r}")
    chain = Chain(**fusion)
    if not hooks:
        return activate(activation, input, inplace, chain)
    compute = partial(activate, activation, input, inplace, chain if fusion else None)
    return observed(compute, activation, input, chain)


@_elementwise
def identity(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`x`: the fused neighbours with no activation between them."""
    return _fused(NAMED["identity"], input, inplace, fusion)


@_elementwise
def relu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`max(x, 0)`."""
    return _fused(NAMED["relu"], input, inplace, fusion)


@_elementwise
def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`x` where `x > 0`, else `negative_slope * x`.

    Args:
        negative_slope: the derivative below 0.
    """
    return _fused(Activation("leaky_relu", negative_slope), input, inplace, fusion)


@_elementwise
def threshold(
    input: Tensor, threshold: float, value: float, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`value` where `x <= threshold`, else `x`.

    Args:
        threshold: the largest input that is replaced.
        value: what replaces it.
    """
    return _fused(bind("threshold", threshold, value), input, inplace, fusion)


@_elementwise
def relu6(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`min(max(x, 0), 6)`."""
    return _fused(NAMED["relu6"], input, inplace, fusion)


@_elementwise
def hardtanh(
    input: Tensor,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    **fusion: Unpack[Fusion],
) -> Tensor:
    """`min(max(x, min_val), max_val)`.

    Args:
        min_val: the lower limit.
        max_val: the upper limit.
    """
    return _fused(bind("hardtanh", min_val, max_val), input, inplace, fusion)


@_elementwise
def hardshrink(input: Tensor, lambd: float = 0.5, **fusion: Unpack[Fusion]) -> Tensor:
    """`x` where `abs(x) > lambd`, else 0.

    Args:
        lambd: half the width of the zeroed band.
    """
    return _fused(bind("hardshrink", lambd), input, False, fusion)


@_elementwise
def softshrink(input: Tensor, lambd: float = 0.5, **fusion: Unpack[Fusion]) -> Tensor:
    """`x - lambd * sign(x)` where `abs(x) > lambd`, else 0.

    Args:
        lambd: half the width of the zeroed band; at least 0.
    """
    return _fused(bind("softshrink", lambd), input, False, fusion)


@_elementwise
def squared_relu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`max(x, 0) ** 2`."""
    return _fused(NAMED["squared_relu"], input, inplace, fusion)


@_elementwise
def step(input: Tensor, straight_through: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """1 where `x >= 0`, else 0.

    Args:
        straight_through: whether the gradient passes where `abs(x) <= 1`. Otherwise it is 0.
    """
    return _fused(form_of("step", straight_through), input, False, fusion)


@_elementwise
def hardsigmoid(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`min(max(x + 3, 0), 6) / 6`."""
    return _fused(NAMED["hardsigmoid"], input, inplace, fusion)


@_elementwise
def hardswish(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`x * min(max(x + 3, 0), 6) / 6`."""
    return _fused(NAMED["hardswish"], input, inplace, fusion)


@_elementwise
def sigmoid(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _fused(NAMED["sigmoid"], input, inplace, fusion)


@_elementwise
def tanh(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`(exp(x) - exp(-x)) / (exp(x) + exp(-x))`."""
    return _fused(NAMED["tanh"], input, inplace, fusion)


@_elementwise
def softcap(input: Tensor, cap: float, **fusion: Unpack[Fusion]) -> Tensor:
    """`cap * tanh(x / cap)`.

    Args:
        cap: the positive bound on the result.
    """
    return _fused(bind("softcap", cap), input, False, fusion)


@_elementwise
def tanhshrink(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`x - tanh(x)`."""
    if torch.is_grad_enabled() and not fusion and getattr(input, "requires_grad", None) is True:
        input = input.clone()  # torch's op does not save it, so the caller may change it later.
    return _fused(NAMED["tanhshrink"], input, False, fusion)


@_elementwise
def softsign(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`x / (1 + abs(x))`."""
    return _fused(NAMED["softsign"], input, False, fusion)


@_elementwise
def elu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`x` where `x > 0`, else `alpha * (exp(x) - 1)`.

    Args:
        alpha: the depth of the floor.
    """
    return _fused(bind("elu", alpha), input, inplace, fusion)


@_elementwise
def selu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, which makes a network self-normalising."""
    return _fused(NAMED["selu"], input, inplace, fusion)


@_elementwise
def celu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`x` where `x > 0`, else `alpha * (exp(x / alpha) - 1)`.

    Args:
        alpha: the depth of the floor; not 0. A negative one runs on torch's op.
    """
    return _fused(bind("celu", alpha), input, inplace, fusion)


@_elementwise
def gelu(input: Tensor, approximate: str = "none", **fusion: Unpack[Fusion]) -> Tensor:
    """`x * Φ(x)`, where Φ is the normal distribution function.

    Args:
        approximate: "none", or "tanh" for the usual approximation of Φ.
    """
    return _fused(form_of("gelu", approximate), input, False, fusion)


@_elementwise
def silu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`x * sigmoid(x)`."""
    return _fused(NAMED["silu"], input, inplace, fusion)


@_elementwise
def quick_gelu(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return _fused(NAMED["quick_gelu"], input, False, fusion)


@_elementwise
def softplus(
    input: Tensor, beta: float = 1.0, threshold: float = 20.0, **fusion: Unpack[Fusion]
) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`.

    Args:
        beta: the sharpness of the bend.
        threshold: where the curve becomes a line.
    """
    return _fused(bind("softplus", beta, threshold), input, False, fusion)


@_elementwise
def logsigmoid(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`-log(1 + exp(-x))`."""
    return _fused(NAMED["logsigmoid"], input, False, fusion)


@_elementwise
def mish(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _fused(NAMED["mish"], input, inplace, fusion)


@_elementwise
def prelu(input: Tensor, weight: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`x` where `x > 0`, else `weight * x`.

    Args:
        weight: one slope, or one for each channel along dimension 1.
    """
    return _fused(bind("prelu", weight), input, False, fusion)


@_elementwise
def snake(
    input: Tensor, alpha: Tensor, beta: Tensor | None = None, **fusion: Unpack[Fusion]
) -> Tensor:
    """`x + sin(alpha * x) ** 2 / (beta + 1e-9)`.

    Args:
        alpha: one frequency, or one for each channel along dimension 1.
        beta: likewise, the inverse of the amplitude. It defaults to `alpha`.
    """
    return _fused(bind("snake", alpha, beta), input, False, fusion)


@_elementwise
def relu_(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`relu` in place."""
    return relu(input, True, **fusion)


@_elementwise
def leaky_relu_(input: Tensor, negative_slope: float = 0.01, **fusion: Unpack[Fusion]) -> Tensor:
    """`leaky_relu` in place."""
    return leaky_relu(input, negative_slope, True, **fusion)


@_elementwise
def sigmoid_(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`sigmoid` in place."""
    return sigmoid(input, True, **fusion)


@_elementwise
def tanh_(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`tanh` in place."""
    return tanh(input, True, **fusion)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """0 with probability `p`, else `x / (1 - p)`. Backward keeps one bit an element.

    Args:
        input: x.
        p: between 0 and 1.
        training: if false, the input is returned.
        inplace: whether to write the result over the input.
    """
    return routing.dropout(input, p, training, inplace)


def gated_tanh(input: Tensor, gate: Tensor) -> Tensor:
    """`tanh(input) * sigmoid(gate)`.

    Args:
        input: a tensor of any shape.
        gate: broadcasts to the input.
    """
    if gate is None:
        raise TypeError("gate must be a tensor, got None")
    chain = Chain(gate=gate, sigmoid_gate=True)
    if not hooks:
        return activate(NAMED["tanh"], input, False, chain)
    return observed(
        partial(activate, NAMED["tanh"], input, False, chain), NAMED["tanh"], input, chain
    )


def glu(input: Tensor, dim: int = -1, activation: str | torch.nn.Module = "sigmoid") -> Tensor:
    """`first * act(second)`, of the two halves of the input.

    Args:
        input: a tensor whose size along `dim` is even.
        dim: the dimension to halve.
        activation: a name, or an elementwise activation module.
    """
    return routing.glu(resolve(activation), input, dim)


def softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))`.

    Args:
        input: x.
        dim: the dimension to sum along.
        dtype: what to cast the input to first.
    """
    return along_lines(SOFTMAX, input, dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`x - log(sum(exp(x)))`.

    Args:
        input: x.
        dim: the dimension to sum along.
        dtype: what to cast the input to first.
    """
    return along_lines(LOG_SOFTMAX, input, dim, dtype)


def softmin(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`exp(-x) / sum(exp(-x))`.

    Args:
        input: x.
        dim: the dimension to sum along.
        dtype: what to cast the input to first.
    """
    return along_lines(SOFTMIN, input, dim, dtype)


def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | torch.nn.Module = "relu",
    residual: Tensor | None = None,
) -> Tensor:
    """`act(batch_norm(input) + residual)`, without writing or saving the normalised tensor.

    Args:
        input: a tensor with its channels along dimension 1.
        running_mean, running_var: used if not `training`, and otherwise updated unless None.
        weight, bias: by channel, or None.
        training: whether to use the batch's own statistics.
        momentum: the batch's share in the running statistics.
        eps: added to the variance.
        activation: a name, or an elementwise activation module.
        residual: broadcasts to the input.
    """
    known, running = resolve(activation), (running_mean, running_var)
    settings = (weight, bias, training, momentum, eps, residual)
    return observed(
        lambda: norms.batch_norm_act(known, input, running, *settings), known, input, None
    )


def group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | torch.nn.Module = "silu",
) -> Tensor:
    """`act(group_norm(input))`, without writing or saving the normalised tensor.

    Args:
        input: samples x channels x any other dimensions, contiguous or channels_last.
        num_groups: a divisor of the channels. One group for each channel gives instance norm.
        weight, bias: by channel, or None.
        eps: added to the variance.
        activation: a name, or an elementwise activation module.
    """
    known, settings = resolve(activation), (num_groups, weight, bias, eps)
    return observed(lambda: norms.group_norm_act(known, input, *settings), known, input, None)

"""Activations with the arguments of `torch.nn.functional`, and keywords that fuse their neighbours.

Each elementwise function computes, in one pass forward and one backward:

    skip + dropout(clamp(gain * act(input + bias + residual) * gate))

    bias, bias_dim     None, -1    1-D, added along that dimension
    residual           None        added before the activation; broadcasts to the input
    gate               None        multiplies the activation; broadcasts to the input
    gain, clamp        1.0, None   scale, then limit to [-clamp, clamp]
    dropout, training  0.0, True   drop probability, and whether it applies
    skip               None        added last; broadcasts to the input
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from ._core import routing
from ._core.activations import NAMED, Activation, gelu_form, resolve, step_form
from ._core.chain import Chain, Fusion
from ._core.routing import activate

_KEYWORDS = Fusion.__optional_keys__


def _fused(activation: Activation, input: Tensor, inplace: bool, fusion: Fusion) -> Tensor:
    if not fusion:
        return activate(activation, input, inplace)
    if not _KEYWORDS.issuperset(fusion):
        unknown = min(fusion.keys() - _KEYWORDS)
        raise TypeError(f"{activation.name}() got an unexpected keyword argument {unknown!r}")
    return activate(activation, input, inplace, Chain(**fusion))


def identity(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """The fused neighbours with no activation between them."""
    return _fused(NAMED["identity"], input, inplace, fusion)


def relu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`max(x, 0)`."""
    return _fused(NAMED["relu"], input, inplace, fusion)


def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`x` where `x > 0`, else `negative_slope * x`."""
    return _fused(Activation("leaky_relu", negative_slope), input, inplace, fusion)


def threshold(
    input: Tensor, threshold: float, value: float, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`value` where `x <= threshold`, else `x`."""
    return _fused(Activation("threshold", threshold, value), input, inplace, fusion)


def relu6(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`min(max(x, 0), 6)`."""
    return _fused(NAMED["relu6"], input, inplace, fusion)


def squared_relu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`relu(x) ** 2`."""
    return _fused(NAMED["squared_relu"], input, inplace, fusion)


def step(input: Tensor, straight_through: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """1 where `x >= 0`, else 0. Its gradient is 0, or with `straight_through` 1 on [-1, 1]."""
    return _fused(step_form(straight_through), input, False, fusion)


def sigmoid(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _fused(NAMED["sigmoid"], input, inplace, fusion)


def tanh(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """The hyperbolic tangent."""
    return _fused(NAMED["tanh"], input, inplace, fusion)


def elu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, **fusion: Unpack[Fusion]
) -> Tensor:
    """`x` where `x > 0`, else `alpha * (exp(x) - 1)`."""
    return _fused(Activation("elu", alpha, 1.0), input, inplace, fusion)


def selu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """ELU with the alpha and scale that make a network self-normalising."""
    return _fused(NAMED["selu"], input, inplace, fusion)


def gelu(input: Tensor, approximate: str = "none", **fusion: Unpack[Fusion]) -> Tensor:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    return _fused(gelu_form(approximate), input, False, fusion)


def silu(input: Tensor, inplace: bool = False, **fusion: Unpack[Fusion]) -> Tensor:
    """`x * sigmoid(x)`."""
    return _fused(NAMED["silu"], input, inplace, fusion)


def softplus(
    input: Tensor, beta: float = 1.0, threshold: float = 20.0, **fusion: Unpack[Fusion]
) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`."""
    return _fused(Activation("softplus", beta, threshold), input, False, fusion)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """0 with probability `p`, else `x / (1 - p)`. Backward keeps one bit an element."""
    return routing.dropout(input, p, training, inplace)


def relu_(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`relu` in place."""
    return relu(input, True, **fusion)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01, **fusion: Unpack[Fusion]) -> Tensor:
    """`leaky_relu` in place."""
    return leaky_relu(input, negative_slope, True, **fusion)


def sigmoid_(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`sigmoid` in place."""
    return sigmoid(input, True, **fusion)


def tanh_(input: Tensor, **fusion: Unpack[Fusion]) -> Tensor:
    """`tanh` in place."""
    return tanh(input, True, **fusion)


def gated_tanh(input: Tensor, gate: Tensor) -> Tensor:
    """`tanh(input) * sigmoid(gate)`."""
    if gate is None:
        raise TypeError("gate must be a tensor, got None")
    return activate(NAMED["tanh"], input, False, Chain(gate=gate, sigmoid_gate=True))


def glu(input: Tensor, dim: int = -1, activation: str | torch.nn.Module = "sigmoid") -> Tensor:
    """The first half of `input` along `dim`, times the activation of the second half."""
    return routing.glu(resolve(activation), input, dim)


def softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`, after casting the input to `dtype`."""
    if dim is None:
        dim = F._get_softmax_dim("softmax", input.dim(), 3)  # type: ignore[attr-defined]
    return routing.softmax(input, dim, dtype)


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
    """`act(batch_norm(input) + residual)`, without writing or saving the normalised tensor."""
    running = (running_mean, running_var)
    return routing.batch_norm_act(
        resolve(activation), input, running, weight, bias, training, momentum, eps, residual
    )

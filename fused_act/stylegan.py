"""The call signatures of the StyleGAN family's fused ops."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import functional
from ._core.activation import Activation
from ._core.chain import Chain, check
from ._core.records import NAMED
from ._core.routing import activate
from ._torch import reference

__all__ = ["FusedLeakyReLU", "activation_funcs", "bias_act", "fused_leaky_relu"]

_SQRT2 = math.sqrt(2)


class ActivationSpec(NamedTuple):
    activation: Activation
    def_gain: float = 1.0
    def_alpha: float = 0.0


activation_funcs = {
    "linear": ActivationSpec(NAMED["identity"]),
    "relu": ActivationSpec(NAMED["relu"], _SQRT2),
    "lrelu": ActivationSpec(NAMED["leaky_relu"], _SQRT2, 0.2),
    "tanh": ActivationSpec(NAMED["tanh"]),
    "sigmoid": ActivationSpec(NAMED["sigmoid"]),
    "elu": ActivationSpec(NAMED["elu"]),
    "selu": ActivationSpec(NAMED["selu"]),
    "softplus": ActivationSpec(NAMED["softplus"]),
    "swish": ActivationSpec(NAMED["silu"], _SQRT2),
}


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    impl: str = "cuda",
) -> Tensor:
    """`clamp(gain * act(x + b))`, with `b` along `dim`.

    Args:
        x: a tensor of any shape.
        b, dim: a 1-D bias or None, and its dimension.
        act: a key of `activation_funcs`, which has the defaults of the next two.
        alpha: lrelu's slope.
        gain, clamp: a factor, and a limit on the magnitude.
        impl: "cuda" for the kernels, on whichever device `x` is, or "ref" for plain ops.
    """
    if act not in activation_funcs:
        raise ValueError(f"act must be one of {', '.join(activation_funcs)}; got {act!r}")
    if impl not in ("cuda", "ref"):
        raise ValueError(f"impl must be 'cuda' or 'ref', got {impl!r}")
    activation, default_gain, default_alpha = activation_funcs[act]
    if act == "lrelu":
        activation = Activation("leaky_relu", default_alpha if alpha is None else float(alpha))
    gain = default_gain if gain is None else float(gain)
    chain = Chain(b, dim, None, None, gain, None if clamp is None else float(clamp))
    if impl == "cuda":
        return activate(activation, x, False, chain)
    check(x, chain)
    return reference.activate(activation, x, chain)


def fused_leaky_relu(
    input: Tensor, bias: Tensor | None = None, negative_slope: float = 0.2, scale: float = _SQRT2
) -> Tensor:
    """`scale * leaky_relu(input + bias)`.

    Args:
        input: a tensor with its channels along dimension 1.
        bias: by channel, or None.
        negative_slope: the derivative below 0.
        scale: the gain.
    """
    return functional.leaky_relu(input, negative_slope, bias=bias, bias_dim=1, gain=scale)


class FusedLeakyReLU(nn.Module):
    """`scale * leaky_relu(input + bias)`, with a bias that starts at 0.

    Args:
        channel: the input's size along dimension 1.
        bias: whether it has one.
        negative_slope: the derivative below 0.
        scale: the gain.
    """

    def __init__(
        self, channel: int, bias: bool = True, negative_slope: float = 0.2, scale: float = _SQRT2
    ) -> None:
        super().__init__()
        if not isinstance(bias, int):
            raise TypeError(
                f"bias must be True or False, got {bias!r}. Unlike BasicSR's, this class takes the "
                f"slope third: write FusedLeakyReLU({channel}, negative_slope={bias!r})"
            )
        self.bias = nn.Parameter(torch.zeros(channel)) if bias else None
        self.negative_slope = negative_slope
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        activation, input, chain = self.formula(input)
        return activate(activation, input, False, chain)

    def formula(self, input: Tensor) -> tuple[Activation, Tensor, Chain]:
        """What `forward` computes."""
        return (
            Activation("leaky_relu", self.negative_slope),
            input,
            Chain(self.bias, 1, gain=self.scale),
        )

    def extra_repr(self) -> str:
        return f"negative_slope={self.negative_slope}, scale={self.scale}"

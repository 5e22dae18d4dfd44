"""What is timed: each pattern through our interfaces, and in eager PyTorch's best spelling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import autograd, functional, nn, stylegan
from ..conversion import convert
from . import converted

Function = Callable[..., Tensor]

GAIN = math.sqrt(2)
SLOPE = 0.2
DROPOUT = 0.1


class Pattern(NamedTuple):
    group: str
    eager: Function
    interfaces: dict[str, Function]
    """Ours, with the one that the targets refer to first."""
    streams: tuple[int, int]
    """The fewest input-sized tensors that forward and backward must each move."""
    mask_bits: int = 0
    operands: tuple[str, ...] = ()
    """After the input: "channel" (along dimension 1), "same", "mean" or "variance"."""
    keeps_shape: bool = True
    is_random: bool = False

    @property
    def usual_interface(self) -> str:
        return next(iter(self.interfaces))


def _plain(
    name: str, module: str, *arguments: float, mask: bool = False, **keywords: Any
) -> Pattern:
    function = getattr(functional, name)
    interfaces: dict[str, Function] = {
        "nn": getattr(nn, module)(*arguments, **keywords),
        "functional": (lambda x: function(x, *arguments))
        if arguments
        else partial(function, **keywords),
    }
    eager = getattr(torch.nn, module)(*arguments, **keywords)
    if hasattr(autograd, f"{module}Function"):
        interfaces["autograd"] = getattr(autograd, f"{module}Function").apply
    return Pattern("plain", eager, interfaces, (2, 2 if mask else 3), int(mask))


def _along_channels(bias: Tensor, x: Tensor) -> Tensor:
    return bias if x.dim() == 2 else bias.view(-1, *[1] * (x.dim() - 2))


def _add_bias(x: Tensor, bias: Tensor) -> Tensor:
    return x + _along_channels(bias, x)


def _by_channel(model: torch.nn.Module) -> Function:
    convert(model)
    return lambda x, bias: model(x, _along_channels(bias, x))


def _bias_act(activation: str | torch.nn.Module, **keywords: float) -> Function:
    module = nn.BiasAct(0, activation, bias_dim=1, **keywords)  # type: ignore[arg-type]

    def call(x: Tensor, bias: Tensor) -> Tensor:
        module._parameters["bias"] = bias  # type: ignore[assignment]
        return module(x)

    return call


def _batch_norm(activation: str, eager_activation: Function, residual: bool = False) -> Pattern:
    def eager(x: Tensor, *operands: Tensor) -> Tensor:
        y = F.batch_norm(x, *operands[:4], training=True)  # type: ignore[misc, arg-type]
        return eager_activation(y.add_(operands[4]) if residual else y)

    def ours(x: Tensor, *operands: Tensor) -> Tensor:
        mean, variance, weight, bias, *added = operands
        return functional.batch_norm_act(
            *(x, mean, variance, weight, bias, True),
            activation=activation,
            residual=added[0] if added else None,
        )

    operands = ("mean", "variance", "channel", "channel", *["same"] * residual)
    streams = (3 + residual, 5 + residual)
    return Pattern("batch_norm", eager, {"functional": ours}, streams, int(residual), operands)


def _eager_swiglu_packed(x: Tensor) -> Tensor:
    gate, input = x.chunk(2, 1)
    return gate * F.silu(input)


PATTERNS: dict[str, Pattern] = {
    "relu": _plain("relu", "ReLU", mask=True),
    "leaky_relu": _plain("leaky_relu", "LeakyReLU", mask=True),
    "sigmoid": _plain("sigmoid", "Sigmoid"),
    "tanh": _plain("tanh", "Tanh"),
    "elu": _plain("elu", "ELU"),
    "selu": _plain("selu", "SELU"),
    "threshold": _plain("threshold", "Threshold", 0.1, -1.0, mask=True),
    "relu6": _plain("relu6", "ReLU6", mask=True),
    "gelu": _plain("gelu", "GELU"),
    "gelu_tanh": _plain("gelu", "GELU", approximate="tanh"),
    "silu": _plain("silu", "SiLU"),
    "softplus": _plain("softplus", "Softplus"),
    "squared_relu": Pattern(
        "fused", lambda x: F.relu(x).square(), {"nn": nn.SquaredReLU()}, (2, 3)
    ),
    "step": Pattern(
        "fused",
        lambda x: (
            (clipped := F.hardtanh(x, -1.0001, 1.0001)) + ((x >= 0).to(x.dtype) - clipped.detach())
        ),
        {"nn": nn.Step(straight_through=True)},
        *((2, 2), 1),
    ),
    "residual_relu": Pattern(
        "fused",
        lambda x, residual: (x + residual).relu_(),
        {
            "functional": lambda x, residual: functional.relu(x, residual=residual),
            "convert": convert(converted.ResidualReLU()),
        },
        *((3, 2), 1, ("same",)),
    ),
    "bias_relu": Pattern(
        "fused",
        lambda x, bias: _add_bias(x, bias).relu_(),
        {
            "functional": lambda x, bias: functional.relu(x, bias=bias, bias_dim=1),
            "nn": _bias_act("relu"),
            "convert": _by_channel(converted.ResidualReLU()),
            "stylegan": partial(stylegan.bias_act, act="relu", gain=1),
        },
        *((2, 2), 1, ("channel",)),
    ),
    "bias_gelu": Pattern(
        "fused",
        lambda x, bias: F.gelu(_add_bias(x, bias)),
        {"functional": lambda x, bias: functional.gelu(x, bias=bias, bias_dim=1)},
        *((2, 3), 0, ("channel",)),
    ),
    "bias_leaky_relu_gain": Pattern(
        "fused",
        lambda x, bias: F.leaky_relu_(_add_bias(x, bias), SLOPE) * GAIN,
        {
            "functional": lambda x, bias: functional.leaky_relu(
                x, SLOPE, bias=bias, bias_dim=1, gain=GAIN
            ),
            "nn": _bias_act(nn.LeakyReLU(SLOPE), gain=GAIN),
            "stylegan": partial(stylegan.bias_act, act="lrelu"),
            "convert": _by_channel(converted.LeakyGain(SLOPE, GAIN)),
        },
        *((2, 2), 1, ("channel",)),
    ),
    "bias_relu_dropout": Pattern(
        "fused",
        lambda x, bias: F.dropout(_add_bias(x, bias).relu_(), DROPOUT),
        {
            "functional": lambda x, bias: functional.relu(
                x, bias=bias, bias_dim=1, dropout=DROPOUT
            ),
            "nn": _bias_act("relu", dropout=DROPOUT),
            "convert": _by_channel(converted.ReLUDropout(DROPOUT)),
        },
        *((2, 2), 1, ("channel",)),
        is_random=True,
    ),
    "gated_tanh": Pattern(
        "fused",
        lambda x, gate: torch.tanh(x) * torch.sigmoid(gate),
        {"functional": functional.gated_tanh, "convert": convert(converted.GatedTanh())},
        *((3, 5), 0, ("same",)),
    ),
    "swiglu": Pattern(
        "fused",
        lambda x, gate: F.silu(x) * gate,
        {
            "functional": lambda x, gate: functional.silu(x, gate=gate),
            "convert": convert(converted.SwiGLU()),
        },
        *((3, 5), 0, ("same",)),
    ),
    "swiglu_packed": Pattern(
        "fused",
        _eager_swiglu_packed,
        {"functional": lambda x: functional.glu(x, 1, "silu")},
        (3, 5),
        keeps_shape=False,
    ),
    "glu": Pattern("plain", torch.nn.GLU(1), {"nn": nn.GLU(1)}, (3, 5), keeps_shape=False),
    "softmax": Pattern("softmax", torch.nn.Softmax(1), {"nn": nn.Softmax(1)}, (2, 3)),
    "batch_norm_relu": _batch_norm("relu", torch.relu_),
    "batch_norm_residual_relu": _batch_norm("relu", torch.relu_, residual=True),
    "batch_norm_silu": _batch_norm("silu", F.silu),
}


IN_PLACE = ("relu", "leaky_relu", "sigmoid", "tanh", "elu", "selu", "relu6", "silu")


def in_place(name: str) -> tuple[Function, Function]:
    """Eager's and our in-place forms of a plain pattern, each after the copy that it needs."""
    if name not in IN_PLACE:
        raise ValueError(f"{name} has no in-place form to time")
    eager = getattr(torch, f"{name}_", None) or partial(getattr(F, name), inplace=True)
    ours = partial(getattr(functional, name), inplace=True)
    return lambda x: eager(x.clone()), lambda x: ours(x.clone())

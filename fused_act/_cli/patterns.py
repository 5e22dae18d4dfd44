"""What is timed: each pattern through our interfaces, and in eager PyTorch's best spelling."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import autograd, functional, nn, stylegan
from .._core.records import LEARNED, NAMED, RECORDS, bind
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
    """After the input: "channel" (along dimension 1), "parameter" (positive), "same", "mean" or
    "variance"."""
    keeps_shape: bool = True
    is_random: bool = False

    @property
    def usual_interface(self) -> str:
        return next(iter(self.interfaces))


def _alone(name: str) -> Pattern:
    """Beside torch's module or, if it has none, the plain ops."""
    record = RECORDS[name]
    keywords = record.form | record.examples[0]
    if name in LEARNED:
        return Pattern(
            "plain" if hasattr(F, name) else "fused",
            lambda x, values: record.forward(x, bind(name, values)),
            {"functional": getattr(functional, name)},
            *((2, 3), 0, ("parameter",)),
        )
    kind = record.module or ""
    interfaces: dict[str, Function] = {
        "nn": getattr(nn, kind)(**keywords),
        "functional": partial(getattr(functional, record.function), **keywords),
    }
    if hasattr(autograd, f"{kind}Function"):
        interfaces["autograd"] = getattr(autograd, f"{kind}Function").apply
    saves_bits = record.active is not None
    streams = ((2, 2 if saves_bits else 3), int(saves_bits))
    if hasattr(torch.nn, kind):
        return Pattern("plain", getattr(torch.nn, kind)(**keywords), interfaces, *streams)
    activation = bind(name, **record.examples[0])
    eager = _BEST_SPELLINGS.get(name, lambda x: record.forward(x, activation))
    return Pattern("fused", eager, interfaces, *streams)


def _straight_through(x: Tensor) -> Tensor:
    clipped = F.hardtanh(x, -1.0001, 1.0001)
    return clipped + ((x >= 0).to(x.dtype) - clipped.detach())


_BEST_SPELLINGS: dict[str, Function] = {
    "squared_relu": lambda x: F.relu(x).square(),
    "step_straight_through": _straight_through,
}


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
    return Pattern("norm", eager, {"functional": ours}, streams, int(residual), operands)


def _bias_dropout_skip(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return functional.identity(x, bias=bias, bias_dim=1, dropout=DROPOUT, skip=skip)


def _groups(x: Tensor) -> int:
    return math.gcd(x.size(1), 32)


def _eager_swiglu_packed(x: Tensor) -> Tensor:
    gate, input = x.chunk(2, 1)
    return gate * F.silu(input)


PATTERNS: dict[str, Pattern] = {
    **{name: _alone(name) for name in RECORDS if not name.startswith(("identity", "step"))},
    "step": _alone("step_straight_through"),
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
    "bias_dropout_skip": Pattern(
        "fused",
        lambda x, bias, skip: F.dropout(_add_bias(x, bias), DROPOUT).add_(skip),
        {"functional": _bias_dropout_skip},
        *((3, 2), 1, ("channel", "same")),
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
    "log_softmax": Pattern("softmax", torch.nn.LogSoftmax(1), {"nn": nn.LogSoftmax(1)}, (2, 3)),
    "softmin": Pattern("softmax", torch.nn.Softmin(1), {"nn": nn.Softmin(1)}, (2, 3)),
    "group_norm_silu": Pattern(
        "norm",
        lambda x, weight, bias: F.silu(F.group_norm(x, _groups(x), weight, bias)),
        {"functional": lambda x, *affine: functional.group_norm_act(x, _groups(x), *affine)},
        *((3, 5), 0, ("channel", "channel")),
    ),
    "batch_norm_relu": _batch_norm("relu", torch.relu_),
    "batch_norm_residual_relu": _batch_norm("relu", torch.relu_, residual=True),
    "batch_norm_silu": _batch_norm("silu", F.silu),
}


IN_PLACE = [name for name in PATTERNS if name in NAMED and RECORDS[name].in_place]


def has_mode(name: str, mode: str) -> bool:
    """Eager must have it too, and torch cannot differentiate its hardsigmoid twice."""
    if mode == "inplace":
        return name in IN_PLACE
    return (name, mode) != ("hardsigmoid", "double_backward")


def in_place(name: str) -> tuple[Function, Function]:
    """Eager's and our in-place forms of a plain pattern, each after the copy that it needs."""
    eager = getattr(torch, f"{name}_", None) or partial(getattr(F, name), inplace=True)
    ours = partial(getattr(functional, name), inplace=True)
    return lambda x: eager(x.clone()), lambda x: ours(x.clone())

"""How to repeat each of torch's cheap operations, by the name of its autograd node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch.reference import keep_scale

_aten = torch.ops.aten


class Rule(NamedTuple):
    function: Callable[..., Tensor]
    """It takes the inputs, then the settings, then the arguments. Its result is cast as needed."""
    inputs: tuple[str, ...] | None = ("self",)
    """By the names that the node would save them under. None for any number that it never saves."""
    settings: tuple[str, ...] = ()
    """What else the node has saved, or "shape" for its output's."""
    arguments: tuple[str, ...] = ()
    """What it has not, and is read from the call in `NORMS`."""


# A norm's node lacks its eps or its bias. But it saves its input while one of these is running.
NORMS = frozenset(("batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"))


def _as_the_weight(bias: Tensor | None, weight: Tensor | None) -> Tensor | None:
    """Autocast may have widened both."""
    return bias if bias is None or weight is None else bias.to(weight.dtype)


def _batch_norm(
    x: Tensor, weight: Any, mean: Any, variance: Any, from_batch: bool, eps: float, bias: Any
) -> Tensor:
    """Instance norm is a batch norm over every sample's channels."""
    if bias is not None and len(bias) != x.size(1):
        bias = bias.repeat(x.size(1) // len(bias))
    bias, cudnn = _as_the_weight(bias, weight), torch.backends.cudnn.enabled
    return torch.batch_norm(x, weight, bias, mean, variance, from_batch, 0.0, eps, cudnn)


def _group_norm(x: Tensor, weight: Any, groups: int, bias: Any, eps: float) -> Tensor:
    return torch.group_norm(x, groups, weight, _as_the_weight(bias, weight), eps)


def _dropout(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return _aten.native_dropout_backward(x, kept, keep_scale(p))


def _signed(dim: int) -> int:
    """A node shows a negative dimension as an unsigned number."""
    return dim - (dim >> 63 << 64) if dim > 0 else dim


_PAIR = ("self", "other")
_RESHAPES = ("View", "UnsafeView", "ReshapeAlias", "Unsqueeze")

CAST, CLONE = "ToCopyBackward0", "CloneBackward0"

RULES: dict[str, Rule] = {
    "ReluBackward0": Rule(torch.relu),
    "SigmoidBackward0": Rule(torch.sigmoid),
    "TanhBackward0": Rule(torch.tanh),
    "SiluBackward0": Rule(F.silu),
    "MishBackward0": Rule(F.mish),
    "HardswishBackward0": Rule(F.hardswish),
    "HardsigmoidBackward0": Rule(F.hardsigmoid),
    "LogSigmoidBackward0": Rule(F.logsigmoid),
    "GeluBackward0": Rule(lambda x, form: F.gelu(x, approximate=form), settings=("approximate",)),
    "HardtanhBackward0": Rule(F.hardtanh, settings=("min_val", "max_val")),
    "ClampBackward1": Rule(torch.clamp, settings=("min", "max")),
    "SoftplusBackward0": Rule(F.softplus, settings=("beta", "threshold")),
    "HardshrinkBackward0": Rule(F.hardshrink, settings=("lambd",)),
    "SoftshrinkBackward0": Rule(F.softshrink, settings=("lambd",)),
    "PreluKernelBackward0": Rule(_aten._prelu_kernel, ("self", "weight")),
    "GluBackward0": Rule(lambda x, dim: F.glu(x, _signed(dim)), settings=("dim",)),
    **{
        f"{name}Backward{in_place}": rule
        for in_place in (0, 1)
        for name, rule in {
            "LeakyRelu": Rule(F.leaky_relu, settings=("negative_slope",)),
            "Elu": Rule(_aten.elu, settings=("alpha", "scale", "input_scale")),
            "Celu": Rule(F.celu, settings=("alpha",)),
        }.items()
    },
    "NativeDropoutBackward0": Rule(_dropout, settings=("result1", "p")),
    "MulBackward0": Rule(torch.mul, _PAIR),
    "MulBackward1": Rule(torch.mul, settings=("other",)),
    "DivBackward0": Rule(torch.div, _PAIR),
    "PowBackward0": Rule(torch.pow, settings=("exponent",)),
    "AddBackward0": Rule(lambda x, y, alpha: torch.add(x, y, alpha=alpha), _PAIR, ("alpha",)),
    "SubBackward0": Rule(lambda x, y, alpha: torch.sub(x, y, alpha=alpha), _PAIR, ("alpha",)),
    "CatBackward0": Rule(lambda *all: torch.cat(all[:-1], _signed(all[-1])), None, ("dim",)),
    **{
        f"{name}BatchNormBackward0": Rule(
            _batch_norm,
            ("input",),
            ("weight", "running_mean", "running_var", "training", eps),
            ("bias",),
        )
        for name, eps in {"Native": "eps", "Cudnn": "epsilon", "Miopen": "epsilon"}.items()
    },
    "NativeGroupNormBackward0": Rule(_group_norm, ("input",), ("weight", "group"), ("bias", "eps")),
    "NativeLayerNormBackward0": Rule(
        torch.layer_norm, ("input",), ("normalized_shape", "weight", "bias"), ("eps",)
    ),
    "FusedRmsNormBackward0": Rule(
        torch.rms_norm, ("input",), ("normalized_shape", "weight"), ("eps",)
    ),
    CAST: Rule(lambda x: x),
    CLONE: Rule(torch.clone),
    "PermuteBackward0": Rule(lambda x, dims: x.permute(*map(_signed, dims)), settings=("dims",)),
    "TransposeBackward0": Rule(
        lambda x, *dims: x.transpose(*map(_signed, dims)), settings=("dim0", "dim1")
    ),
    **{f"{name}Backward0": Rule(torch.reshape, settings=("shape",)) for name in _RESHAPES},
}

"""The table of activations: each one in plain torch ops, and the kernel that computes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Activation(NamedTuple):
    """A row of `ROWS` and its parameters, whose meaning the row gives."""

    name: str
    a: float = 0.0
    b: float = 0.0


class Row(NamedTuple):
    kernel: str
    """The name of the functor in csrc/activations.h."""
    plain: Callable[[Tensor, float, float], Tensor]
    in_place: Callable[[Tensor, float, float], Tensor] | None = None
    backward_from_output: Callable[[Tensor, Tensor, float, float], Tensor] | None = None
    """Needed where the functor has `slope_at_output`."""
    active: Callable[[Tensor, float], Tensor] | None = None
    """Needed where the functor is piecewise linear and has `active`."""
    is_flat: bool = False


def _above(x: Tensor, threshold: float) -> Tensor:
    return ~(x <= threshold)


def _elu(x: Tensor, alpha: float, scale: float) -> Tensor:
    return F.elu(x, alpha) if scale == 1 else F.elu(x, alpha) * scale


def _squared_relu(x: Tensor, a: float, b: float) -> Tensor:
    rectified = F.relu(x)
    return rectified * rectified


def _with_slope(value: Tensor, x: Tensor, slope_is_one: Tensor) -> Tensor:
    passed = torch.where(slope_is_one, x, 0)
    return value + (passed - passed.detach())


def _step_value(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x.detach(), (x >= 0).type_as(x))


def _step(x: Tensor, a: float, b: float) -> Tensor:
    return _with_slope(_step_value(x), x, torch.zeros_like(x, dtype=torch.bool))


def _step_straight_through(x: Tensor, a: float, b: float) -> Tensor:
    return _with_slope(_step_value(x), x, x.abs() <= 1)


_aten = torch.ops.aten

ROWS: dict[str, Row] = {
    "identity": Row("identity", lambda x, a, b: x.clone(), lambda x, a, b: x),
    "relu": Row(
        "threshold", lambda x, a, b: F.relu(x), lambda x, a, b: F.relu(x, True), active=_above
    ),
    "threshold": Row(
        "threshold",
        F.threshold,
        lambda x, a, b: F.threshold(x, a, b, True),
        active=_above,
    ),
    "leaky_relu": Row(
        "leaky_relu",
        lambda x, a, b: F.leaky_relu(x, a),
        lambda x, a, b: F.leaky_relu(x, a, True),
        active=lambda x, a: x > 0,
    ),
    "relu6": Row(
        "relu6",
        lambda x, a, b: F.relu6(x),
        lambda x, a, b: F.relu6(x, True),
        active=lambda x, a: ~((x <= 0) | (x >= 6)),
    ),
    "step": Row("step", _step, is_flat=True),
    "step_straight_through": Row(
        "step_straight_through", _step_straight_through, active=lambda x, a: x.abs() <= 1
    ),
    "squared_relu": Row("squared_relu", _squared_relu),
    "sigmoid": Row(
        "sigmoid",
        lambda x, a, b: torch.sigmoid(x),
        lambda x, a, b: x.sigmoid_(),
        lambda grad, y, a, b: _aten.sigmoid_backward(grad, y),
    ),
    "tanh": Row(
        "tanh",
        lambda x, a, b: torch.tanh(x),
        lambda x, a, b: x.tanh_(),
        lambda grad, y, a, b: _aten.tanh_backward(grad, y),
    ),
    "elu": Row(
        "elu",
        _elu,
        lambda x, a, b: F.elu(x, a, True),
        lambda grad, y, a, b: _aten.elu_backward(grad, a, b, 1, True, y),
    ),
    "selu": Row("elu", lambda x, a, b: F.selu(x), lambda x, a, b: F.selu(x, True)),
    "gelu": Row("gelu", lambda x, a, b: F.gelu(x)),
    "gelu_tanh": Row("gelu_tanh", lambda x, a, b: F.gelu(x, approximate="tanh")),
    "silu": Row("silu", lambda x, a, b: F.silu(x), lambda x, a, b: F.silu(x, True)),
    "softplus": Row("softplus", lambda x, a, b: F.softplus(x, a, b)),
}

# Each activation with its default parameters. Threshold has none.
NAMED: dict[str, Activation] = {
    **{name: Activation(name) for name in ROWS if name != "threshold"},
    "leaky_relu": Activation("leaky_relu", 0.01),
    "elu": Activation("elu", 1.0, 1.0),
    "selu": Activation(
        "selu", 1.6732632423543772848170429916717, 1.0507009873554804934193349852946
    ),
    "softplus": Activation("softplus", 1.0, 20.0),
}


def gelu_form(approximate: str) -> Activation:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return NAMED["gelu" if approximate == "none" else "gelu_tanh"]


def step_form(straight_through: bool) -> Activation:
    return NAMED["step_straight_through" if straight_through else "step"]


# Keyed by exact type, as a subclass may compute anything. fused_act.nn adds its own modules.
MODULES: dict[type[nn.Module], Callable[[Any], Activation | None]] = {
    nn.Identity: lambda _: NAMED["identity"],
    nn.ReLU: lambda _: NAMED["relu"],
    nn.Threshold: lambda module: Activation("threshold", module.threshold, module.value),
    nn.LeakyReLU: lambda module: Activation("leaky_relu", module.negative_slope),
    nn.ReLU6: lambda module: NAMED["relu6"] if (module.min_val, module.max_val) == (0, 6) else None,
    nn.Sigmoid: lambda _: NAMED["sigmoid"],
    nn.Tanh: lambda _: NAMED["tanh"],
    nn.ELU: lambda module: Activation("elu", module.alpha, 1.0),
    nn.SELU: lambda _: NAMED["selu"],
    nn.GELU: lambda module: gelu_form(module.approximate),
    nn.SiLU: lambda _: NAMED["silu"],
    nn.Softplus: lambda module: Activation("softplus", module.beta, module.threshold),
}


# Named, so that transformers need not be installed.
_HUGGING_FACE = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "SiLUActivation": "silu",
    "ReLUSquaredActivation": "squared_relu",
}


def of_module(module: nn.Module) -> Activation | None:
    kind = type(module)
    if kind in MODULES:
        return MODULES[kind](module)
    if kind.__module__ == "transformers.activations" and kind.__name__ in _HUGGING_FACE:
        return NAMED[_HUGGING_FACE[kind.__name__]]
    return None


def resolve(activation: str | nn.Module | Activation) -> Activation:
    """The activation that a name or an activation module stands for."""
    if isinstance(activation, Activation):
        return activation
    found = NAMED.get(activation) if isinstance(activation, str) else of_module(activation)
    if found is None:
        raise ValueError(
            f"activation must be an elementwise activation module or one of {', '.join(NAMED)}; "
            f"got {activation!r}"
        )
    return found

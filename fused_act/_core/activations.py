"""The table of activations: each one in plain torch ops, and the kernel that computes it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_aten = torch.ops.aten


class Activation(NamedTuple):
    """A row of `ROWS` and its parameters, whose meaning the row gives."""

    name: str
    a: float = 0.0
    b: float = 0.0


Backward = Callable[[Tensor, Tensor, float, float], Tensor]


class Row(NamedTuple):
    kernel: str
    """The name of the functor in csrc/math/activations.h."""
    plain: Callable[[Tensor, float, float], Tensor]
    backward: Backward | None
    """From the gradient and the input, in differentiable ops. None if the output always serves."""
    in_place: Callable[[Tensor, float, float], Tensor] | None = None
    backward_from_output: Backward | None = None
    """Needed where the functor has `slope_at_output`."""
    active: Callable[[Tensor, float], Tensor] | None = None
    """Needed where the functor is piecewise linear and has `active`."""
    is_flat: bool = False
    is_widened_by_autocast: bool = False
    """CUDA's autocast runs torch's op in fp32."""

    def saves_operands(self, gated: bool, ends_the_chain: bool) -> bool:
        """Whether a fused call keeps its operands for backward, and not just bits or its output."""
        if self.active is not None or self.kernel == "identity" or self.is_flat:
            return gated
        return self.backward is not None or not ends_the_chain


def _above(x: Tensor, threshold: float) -> Tensor:
    return ~(x <= threshold)


def _inside_relu6(x: Tensor, a: float) -> Tensor:
    return ~((x <= 0) | (x >= 6))


def _near_zero(x: Tensor, a: float) -> Tensor:
    return x.abs() <= 1


def _nowhere(x: Tensor, a: float) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool)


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
    return _with_slope(_step_value(x), x, _nowhere(x, a))


def _step_straight_through(x: Tensor, a: float, b: float) -> Tensor:
    return _with_slope(_step_value(x), x, _near_zero(x, a))


def _passing_where(active: Callable[[Tensor, float], Tensor]) -> Backward:
    def backward(grad: Tensor, x: Tensor, a: float, b: float) -> Tensor:
        # Made from x, so that the next derivative is 0 and not an error.
        passes = active(x, a)
        return _aten.threshold_backward(grad, x.masked_fill(passes, 1).masked_fill(~passes, 0), 0)

    return backward


def _threshold_backward(grad: Tensor, x: Tensor, threshold: float, b: float) -> Tensor:
    return _aten.threshold_backward(grad, x, threshold)


def _elu_backward(grad: Tensor, x: Tensor, alpha: float, scale: float) -> Tensor:
    return _aten.elu_backward(grad, alpha, scale, 1, False, x)


def _silu_backward(grad: Tensor, x: Tensor, a: float, b: float) -> Tensor:
    gate = torch.sigmoid(x)  # torch's own silu_backward has no derivative.
    return grad * (gate + _aten.sigmoid_backward(x, gate))


ROWS: dict[str, Row] = {
    "identity": Row(
        "identity", lambda x, a, b: x.clone(), lambda grad, x, a, b: grad, lambda x, a, b: x
    ),
    "relu": Row(
        "threshold",
        lambda x, a, b: F.relu(x),
        _threshold_backward,
        lambda x, a, b: F.relu(x, True),
        active=_above,
    ),
    "threshold": Row(
        "threshold",
        F.threshold,
        _threshold_backward,
        lambda x, a, b: F.threshold(x, a, b, True),
        active=_above,
    ),
    "leaky_relu": Row(
        "leaky_relu",
        lambda x, a, b: F.leaky_relu(x, a),
        lambda grad, x, a, b: _aten.leaky_relu_backward(grad, x, a, False),
        lambda x, a, b: F.leaky_relu(x, a, True),
        active=lambda x, a: x > 0,
    ),
    "relu6": Row(
        "relu6",
        lambda x, a, b: F.relu6(x),
        _passing_where(_inside_relu6),
        lambda x, a, b: F.relu6(x, True),
        active=_inside_relu6,
    ),
    "step": Row("step", _step, _passing_where(_nowhere), is_flat=True),
    "step_straight_through": Row(
        "step_straight_through",
        _step_straight_through,
        _passing_where(_near_zero),
        active=_near_zero,
    ),
    "squared_relu": Row(
        "squared_relu",
        _squared_relu,
        lambda grad, x, a, b: _aten.threshold_backward(grad * (x + x), x, 0),
        is_widened_by_autocast=True,
    ),
    "sigmoid": Row(
        "sigmoid",
        lambda x, a, b: torch.sigmoid(x),
        None,
        lambda x, a, b: x.sigmoid_(),
        lambda grad, y, a, b: _aten.sigmoid_backward(grad, y),
    ),
    "tanh": Row(
        "tanh",
        lambda x, a, b: torch.tanh(x),
        None,
        lambda x, a, b: x.tanh_(),
        lambda grad, y, a, b: _aten.tanh_backward(grad, y),
    ),
    "elu": Row(
        "elu",
        _elu,
        _elu_backward,
        lambda x, a, b: F.elu(x, a, True),
        lambda grad, y, a, b: _aten.elu_backward(grad, a, b, 1, True, y),
    ),
    "selu": Row("elu", lambda x, a, b: F.selu(x), _elu_backward, lambda x, a, b: F.selu(x, True)),
    "gelu": Row(
        "gelu", lambda x, a, b: F.gelu(x), lambda grad, x, a, b: _aten.gelu_backward(grad, x)
    ),
    "gelu_tanh": Row(
        "gelu_tanh",
        lambda x, a, b: F.gelu(x, approximate="tanh"),
        lambda grad, x, a, b: _aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "silu": Row("silu", lambda x, a, b: F.silu(x), _silu_backward, lambda x, a, b: F.silu(x, True)),
    "softplus": Row(
        "softplus",
        lambda x, a, b: F.softplus(x, a, b),
        _aten.softplus_backward,
        is_widened_by_autocast=True,
    ),
}

WIDENED_BY_AUTOCAST = frozenset(name for name, row in ROWS.items() if row.is_widened_by_autocast)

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


# By module and name, so that their packages need not be installed.
_FOREIGN = {
    "transformers.activations": {
        "GELUActivation": "gelu",
        "GELUTanh": "gelu_tanh",
        "PytorchGELUTanh": "gelu_tanh",
        "NewGELUActivation": "gelu_tanh",
        "FastGELUActivation": "gelu_tanh",
        "AccurateGELUActivation": "gelu_tanh",
        "SiLUActivation": "silu",
        "ReLUSquaredActivation": "squared_relu",
    },
    "timm.layers.activations": {
        "GELU": "gelu",
        "GELUTanh": "gelu_tanh",
        "Swish": "silu",
        "Sigmoid": "sigmoid",
        "Tanh": "tanh",
    },
}
# These spell the cube with `torch.pow`.
_WIDENED_HUGGING_FACE = ("NewGELUActivation", "AccurateGELUActivation", "_gelu_tanh_python")


def is_widened_by_autocast(activation: Activation, callee: Any) -> bool:
    """Whether CUDA's autocast makes the result of `callee`, which computes `activation`, fp32."""
    spelling = getattr(callee, "__dict__", {}).get("act", type(callee))
    is_cubed = getattr(spelling, "__name__", None) in _WIDENED_HUGGING_FACE
    return is_cubed or activation.name in WIDENED_BY_AUTOCAST


def reader_of(kind: type) -> Callable[[Any], Activation | None] | None:
    """For an activation module's exact type, what tells which activation an instance computes."""
    name = _FOREIGN.get(kind.__module__, {}).get(kind.__name__)
    if name is None:
        return MODULES.get(kind)
    return lambda module: NAMED[name] if _calls_torchs_gelu_if_any(module, name) else None


def _calls_torchs_gelu_if_any(module: nn.Module, name: str) -> bool:
    """Some of transformers' GELUs call whatever their attribute `act` holds."""
    function = vars(module).get("act")
    if name == "gelu_tanh" and type(function) is partial:
        return function.func is F.gelu and function.keywords == {"approximate": "tanh"}
    return (
        function is None
        or (name == "gelu" and function is F.gelu)
        or (
            getattr(function, "__self__", None) is module and function.__name__ == f"_{name}_python"
        )
    )


def of_module(module: nn.Module) -> Activation | None:
    read = reader_of(type(module))
    return read(module) if read else None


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

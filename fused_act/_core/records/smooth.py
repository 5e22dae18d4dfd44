"""The activations whose backward needs their input or their output."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import Activation, Foreign, Record

_aten = torch.ops.aten

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946


def _squared_relu(x: Tensor, p: Activation) -> Tensor:
    rectified = F.relu(x)
    return rectified * rectified


def _hardsigmoid(x: Tensor, p: Activation) -> Tensor:
    """A recorded graph gets torch's op. That has no second derivative, and a 24-bit 1/6."""
    if not isinstance(x, Tensor) or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return F.hardsigmoid(x)
    return F.relu6(x + 3) / 6


def _hardsigmoid_backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
    """The zeros tie the result to x, whose derivative is then 0."""
    inside = x.abs() < 3
    return torch.where(inside, grad / 6 + torch.where(inside, x, 0) * 0, 0)


def _softcap_limit(cap: float) -> tuple[float, float]:
    if not 0 < cap < math.inf:
        raise ValueError(f"cap must be positive and finite, got {cap}")
    return cap, 1 / cap


def _celu_alpha(alpha: float = 1.0) -> tuple[float, float, float]:
    if alpha == 0:
        raise RuntimeError("alpha cannot be 0 for CELU")
    return alpha, 1.0, 1 / alpha


def _elu_backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
    return _aten.elu_backward(grad, p.a, p.b, p.c, False, x)


def _elu_backward_from_output(grad: Tensor, y: Tensor, p: Activation) -> Tensor:
    return _aten.elu_backward(grad, p.a, p.b, p.c, True, y)


def _silu_backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
    """torch's own has no derivative, and neither has that of Mish."""
    t = x if p.a == 1 else x * p.a
    gate = torch.sigmoid(t)
    return grad * (gate + _aten.sigmoid_backward(t, gate))


def _mish_backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
    gate = torch.tanh(F.softplus(x, 1, 40))
    return grad * (gate + _aten.tanh_backward(x * torch.sigmoid(x), gate))


def _at_the_floor(y: Tensor, p: Activation) -> Tensor:
    return (y <= -0.995 * p.a * p.b) & (p.a > 0)


def _in_the_tail(y: Tensor, p: Activation) -> Tensor:
    """Between the tail and 0, a self-gated unit's output dips, and it still learns."""
    return (y <= 0) & (y > -1e-3)


SMOOTH = {
    "squared_relu": Record(
        kernel="squared_relu",
        parameters=lambda: (),
        examples=({},),
        function="squared_relu",
        module="SquaredReLU",
        form={},
        calls=("relu", "square"),
        foreign=(Foreign("transformers.activations.ReLUSquaredActivation", saves_input=False),),
        forward=_squared_relu,
        in_place=None,
        backward=lambda grad, x, p: _aten.threshold_backward(grad * (x + x), x, 0),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast="fp32",
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=False,
        rests=lambda y, p: y <= 0,
        saturates=None,
    ),
    "hardsigmoid": Record(
        kernel="hardsigmoid",
        parameters=lambda: (),
        examples=({},),
        function="hardsigmoid",
        module="Hardsigmoid",
        form={},
        calls=("hardsigmoid", "relu6"),
        foreign=(Foreign("timm.layers.activations.HardSigmoid", saves_input=False),),
        forward=_hardsigmoid,
        in_place=lambda x, p: x.copy_(_hardsigmoid(x, p)),
        backward=_hardsigmoid_backward,
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=False,
        rests=None,
        saturates=lambda y, p: (y <= 0) | (y >= 1),
    ),
    "hardswish": Record(
        kernel="hardswish",
        parameters=lambda: (),
        examples=({},),
        function="hardswish",
        module="Hardswish",
        form={},
        calls=("hardswish", "relu6"),
        foreign=(Foreign("timm.layers.activations.HardSwish"),),
        forward=lambda x, p: F.hardswish(x),
        in_place=lambda x, p: F.hardswish(x, True),
        backward=lambda grad, x, p: _aten.hardswish_backward(grad, x),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=False,
        rests=lambda y, p: y == 0,
        saturates=None,
    ),
    "sigmoid": Record(
        kernel="sigmoid",
        parameters=lambda: (),
        examples=({},),
        function="sigmoid",
        module="Sigmoid",
        form={},
        calls=("sigmoid",),
        foreign=(Foreign("timm.layers.activations.Sigmoid", saves_input=False),),
        forward=lambda x, p: torch.sigmoid(x),
        in_place=lambda x, p: x.sigmoid_(),
        backward=None,
        backward_from_output=lambda grad, y, p: _aten.sigmoid_backward(grad, y),
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=False,
        rests=None,
        saturates=lambda y, p: (y - 0.5).abs() > 0.48,
    ),
    "tanh": Record(
        kernel="tanh",
        parameters=lambda: (1.0, 1.0),
        examples=({},),
        function="tanh",
        module="Tanh",
        form={},
        calls=("tanh",),
        foreign=(Foreign("timm.layers.activations.Tanh", saves_input=False),),
        forward=lambda x, p: torch.tanh(x),
        in_place=lambda x, p: x.tanh_(),
        backward=None,
        backward_from_output=lambda grad, y, p: _aten.tanh_backward(grad, y),
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=True,
        rests=None,
        saturates=lambda y, p: y.abs() > 0.96,
    ),
    "softcap": Record(
        kernel="tanh",
        parameters=_softcap_limit,
        examples=({"cap": 3.0},),
        function="softcap",
        module="Softcap",
        form={},
        calls=(),
        foreign=(),
        forward=lambda x, p: torch.tanh(x / p.a) * p.a,
        in_place=None,
        backward=lambda grad, x, p: _aten.tanh_backward(grad, torch.tanh(x / p.a)),
        backward_from_output=lambda grad, y, p: _aten.tanh_backward(grad, y / p.a),
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=False,
        is_costly=True,
        rests=None,
        saturates=lambda y, p: y.abs() > 0.96 * p.a,
    ),
    "tanhshrink": Record(
        kernel="tanhshrink",
        parameters=lambda: (),
        examples=({},),
        function="tanhshrink",
        module="Tanhshrink",
        form={},
        calls=("tanhshrink",),
        foreign=(),
        forward=lambda x, p: F.tanhshrink(x),
        in_place=None,
        backward=lambda grad, x, p: grad * torch.tanh(x).square(),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=False,
        is_costly=True,
        rests=None,
        saturates=None,
    ),
    "softsign": Record(
        kernel="softsign",
        parameters=lambda: (),
        examples=({},),
        function="softsign",
        module="Softsign",
        form={},
        calls=("softsign",),
        foreign=(),
        forward=lambda x, p: F.softsign(x),
        in_place=None,
        backward=lambda grad, x, p: grad / (x.abs() + 1).square(),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=True,
        rests=None,
        saturates=lambda y, p: y.abs() > 0.72,
    ),
    "elu": Record(
        kernel="elu",
        parameters=lambda alpha=1.0: (alpha, 1.0, 1.0),
        examples=({"alpha": 1.5}, {"alpha": -0.75}),
        function="elu",
        module="ELU",
        form={},
        calls=("elu",),
        foreign=(),
        forward=lambda x, p: F.elu(x, p.a),
        in_place=lambda x, p: F.elu(x, p.a, True),
        backward=_elu_backward,
        backward_from_output=_elu_backward_from_output,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=_at_the_floor,
        saturates=None,
    ),
    "selu": Record(
        kernel="elu",
        parameters=lambda: (_SELU_ALPHA, _SELU_SCALE, 1.0),
        examples=({},),
        function="selu",
        module="SELU",
        form={},
        calls=("selu",),
        foreign=(),
        forward=lambda x, p: F.selu(x),
        in_place=lambda x, p: F.selu(x, True),
        backward=_elu_backward,
        backward_from_output=_elu_backward_from_output,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=_at_the_floor,
        saturates=None,
    ),
    "celu": Record(
        kernel="elu",
        parameters=_celu_alpha,
        examples=({"alpha": 0.75},),
        function="celu",
        module="CELU",
        form={},
        calls=("celu",),
        foreign=(),
        forward=lambda x, p: F.celu(x, p.a),
        in_place=lambda x, p: F.celu(x, p.a, True),
        backward=_elu_backward,
        backward_from_output=_elu_backward_from_output,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=_at_the_floor,
        saturates=None,
    ),
    "gelu": Record(
        kernel="gelu",
        parameters=lambda: (),
        examples=({},),
        function="gelu",
        module="GELU",
        form={"approximate": "none"},
        calls=("gelu",),
        foreign=(
            Foreign("transformers.activations.GELUActivation"),
            Foreign("timm.layers.activations.GELU"),
        ),
        forward=lambda x, p: F.gelu(x),
        in_place=None,
        backward=lambda grad, x, p: _aten.gelu_backward(grad, x),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=_in_the_tail,
        saturates=None,
    ),
    "gelu_tanh": Record(
        kernel="gelu_tanh",
        parameters=lambda: (),
        examples=({},),
        function="gelu",
        module="GELU",
        form={"approximate": "tanh"},
        calls=("gelu",),
        foreign=(
            Foreign("transformers.activations.GELUTanh"),
            Foreign("transformers.activations.PytorchGELUTanh"),
            Foreign("transformers.activations.FastGELUActivation"),
            Foreign("transformers.activations.NewGELUActivation", is_widened_by_autocast=True),
            Foreign("transformers.activations.AccurateGELUActivation", is_widened_by_autocast=True),
            Foreign("timm.layers.activations.GELUTanh"),
        ),
        forward=lambda x, p: F.gelu(x, approximate="tanh"),
        in_place=None,
        backward=lambda grad, x, p: _aten.gelu_backward(grad, x, approximate="tanh"),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=_in_the_tail,
        saturates=None,
    ),
    "silu": Record(
        kernel="silu",
        parameters=lambda: (1.0,),
        examples=({},),
        function="silu",
        module="SiLU",
        form={},
        calls=("silu",),
        foreign=(
            Foreign("transformers.activations.SiLUActivation"),
            Foreign("timm.layers.activations.Swish"),
        ),
        forward=lambda x, p: F.silu(x),
        in_place=lambda x, p: F.silu(x, True),
        backward=_silu_backward,
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=False,
        rests=_in_the_tail,
        saturates=None,
    ),
    "quick_gelu": Record(
        kernel="silu",
        parameters=lambda: (1.702,),
        examples=({},),
        function="quick_gelu",
        module="QuickGELU",
        form={},
        calls=("sigmoid",),
        foreign=(
            Foreign("transformers.activations.QuickGELUActivation"),
            Foreign("timm.layers.activations.QuickGELU"),
        ),
        forward=lambda x, p: x * torch.sigmoid(x * p.a),
        in_place=None,
        backward=_silu_backward,
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=True,
        rests=_in_the_tail,
        saturates=None,
    ),
    "softplus": Record(
        kernel="softplus",
        parameters=lambda beta=1.0, threshold=20.0: (beta, threshold),
        examples=({}, {"beta": -4.0, "threshold": 8.0}),
        function="softplus",
        module="Softplus",
        form={},
        calls=("softplus",),
        foreign=(),
        forward=lambda x, p: F.softplus(x, p.a, p.b),
        in_place=None,
        backward=lambda grad, x, p: _aten.softplus_backward(grad, x, p.a, p.b),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast="fp32",
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=lambda y, p: y * p.a < 1e-3,
        saturates=None,
    ),
    "logsigmoid": Record(
        kernel="softplus",
        parameters=lambda: (-1.0, math.inf),
        examples=({},),
        function="logsigmoid",
        module="LogSigmoid",
        form={},
        calls=("logsigmoid",),
        foreign=(),
        forward=lambda x, p: F.logsigmoid(x),
        in_place=None,
        backward=lambda grad, x, p: grad * torch.sigmoid(-x),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=lambda y, p: y > -1e-3,
        saturates=None,
    ),
    "mish": Record(
        kernel="mish",
        parameters=lambda: (),
        examples=({},),
        function="mish",
        module="Mish",
        form={},
        calls=("mish", "softplus"),
        foreign=(
            Foreign("transformers.activations.MishActivation"),
            Foreign("timm.layers.activations.Mish", is_widened_by_autocast=True),
        ),
        forward=lambda x, p: F.mish(x),
        in_place=lambda x, p: F.mish(x, True),
        backward=_mish_backward,
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=True,
        rests=_in_the_tail,
        saturates=None,
    ),
}

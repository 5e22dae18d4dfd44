"""The activations whose backward needs only a bit for each element."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation import Activation, Backward, Function, Record

_aten = torch.ops.aten


def _passing_where(active: Function) -> Backward:
    def backward(grad: Tensor, x: Tensor, p: Activation) -> Tensor:
        # Made from x, so that the next derivative is 0 and not an error.
        passes = active(x, p)
        return _aten.threshold_backward(grad, x.masked_fill(passes, 1).masked_fill(~passes, 0), 0)

    return backward


def _above(x: Tensor, p: Activation) -> Tensor:
    return ~(x <= p.a)


def _between(x: Tensor, p: Activation) -> Tensor:
    return ~((x <= p.a) | (x >= p.b))


def _outside(x: Tensor, p: Activation) -> Tensor:
    return ~(x.abs() <= p.a)


def _near_zero(x: Tensor, p: Activation) -> Tensor:
    return x.abs() <= 1


def _nowhere(x: Tensor, p: Activation) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool)


def _step_passing_where(active: Function) -> Function:
    def step(x: Tensor, p: Activation) -> Tensor:
        passed = torch.where(active(x, p), x, 0)
        return torch.where(x.isnan(), x.detach(), (x >= 0).type_as(x)) + (passed - passed.detach())

    return step


def _hardtanh_limits(min_val: float = -1.0, max_val: float = 1.0) -> tuple[float, float]:
    if min_val > max_val:
        raise ValueError(f"min_val cannot be greater than max_val, got {min_val} and {max_val}")
    return min_val, max_val


def _softshrink_lambd(lambd: float = 0.5) -> tuple[float]:
    if not lambd >= 0:
        raise RuntimeError(f"lambd must be at least 0, got {lambd}")
    return (lambd,)


PIECEWISE_LINEAR = {
    "identity": Record(
        kernel="identity",
        parameters=lambda: (),
        examples=({},),
        function="identity",
        module="Identity",
        form={},
        calls=(),
        foreign=(),
        forward=lambda x, p: x.clone(),
        in_place=lambda x, p: x,
        backward=lambda grad, x, p: grad,
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=False,
        rests=None,
        saturates=None,
    ),
    "relu": Record(
        kernel="threshold",
        parameters=lambda: (),
        examples=({},),
        function="relu",
        module="ReLU",
        form={},
        calls=("relu",),
        foreign=(),
        forward=lambda x, p: F.relu(x),
        in_place=lambda x, p: F.relu(x, True),
        backward=lambda grad, x, p: _aten.threshold_backward(grad, x, p.a),
        backward_from_output=None,
        active=_above,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=False,
        rests=lambda y, p: y <= 0,
        saturates=None,
    ),
    "threshold": Record(
        kernel="threshold",
        parameters=lambda threshold, value: (threshold, value),
        examples=({"threshold": 0.25, "value": 3.0},),
        function="threshold",
        module="Threshold",
        form={},
        calls=("threshold",),
        foreign=(),
        forward=lambda x, p: F.threshold(x, p.a, p.b),
        in_place=lambda x, p: F.threshold(x, p.a, p.b, True),
        backward=lambda grad, x, p: _aten.threshold_backward(grad, x, p.a),
        backward_from_output=None,
        active=_above,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=False,
        rests=lambda y, p: (y - p.b).abs() <= abs(p.b) / 256,
        saturates=None,
    ),
    "leaky_relu": Record(
        kernel="leaky_relu",
        parameters=lambda negative_slope=0.01: (negative_slope,),
        examples=({}, {"negative_slope": -2.5}),
        function="leaky_relu",
        module="LeakyReLU",
        form={},
        calls=("leaky_relu",),
        foreign=(),
        forward=lambda x, p: F.leaky_relu(x, p.a),
        in_place=lambda x, p: F.leaky_relu(x, p.a, True),
        backward=lambda grad, x, p: _aten.leaky_relu_backward(grad, x, p.a, False),
        backward_from_output=None,
        active=lambda x, p: x > 0,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=False,
        rests=None,
        saturates=None,
    ),
    "relu6": Record(
        kernel="hardtanh",
        parameters=lambda: (0.0, 6.0),
        examples=({},),
        function="relu6",
        module="ReLU6",
        form={},
        calls=("hardtanh",),
        foreign=(),
        forward=lambda x, p: F.relu6(x),
        in_place=lambda x, p: F.relu6(x, True),
        backward=_passing_where(_between),
        backward_from_output=None,
        active=_between,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=True,
        is_costly=False,
        rests=lambda y, p: y <= 0,
        saturates=lambda y, p: y >= 6,
    ),
    "hardtanh": Record(
        kernel="hardtanh",
        parameters=_hardtanh_limits,
        examples=({}, {"min_val": -0.3, "max_val": 1.7}),
        function="hardtanh",
        module="Hardtanh",
        form={},
        calls=("hardtanh",),
        foreign=(),
        forward=lambda x, p: F.hardtanh(x, p.a, p.b),
        in_place=lambda x, p: F.hardtanh(x, p.a, p.b, True),
        backward=_passing_where(_between),
        backward_from_output=None,
        active=_between,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=False,
        rests=lambda y, p: (y <= 0) & (p.a == 0),
        saturates=lambda y, p: (y >= p.b) | (y <= p.a) & (p.a != 0),
    ),
    "hardshrink": Record(
        kernel="hardshrink",
        parameters=lambda lambd=0.5: (lambd,),
        examples=({},),
        function="hardshrink",
        module="Hardshrink",
        form={},
        calls=("hardshrink",),
        foreign=(),
        forward=lambda x, p: F.hardshrink(x, p.a),
        in_place=None,
        backward=_passing_where(_outside),
        backward_from_output=None,
        active=_outside,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=False,
        rests=lambda y, p: y == 0,
        saturates=None,
    ),
    "softshrink": Record(
        kernel="softshrink",
        parameters=_softshrink_lambd,
        examples=({},),
        function="softshrink",
        module="Softshrink",
        form={},
        calls=("softshrink",),
        foreign=(),
        forward=lambda x, p: F.softshrink(x, p.a),
        in_place=None,
        backward=_passing_where(_outside),
        backward_from_output=None,
        active=_outside,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=True,
        torch_saves_input=True,
        is_costly=False,
        rests=lambda y, p: y == 0,
        saturates=None,
    ),
    "step": Record(
        kernel="step",
        parameters=lambda: (),
        examples=({},),
        function="step",
        module="Step",
        form={"straight_through": False},
        calls=(),
        foreign=(),
        forward=_step_passing_where(_nowhere),
        in_place=None,
        backward=_passing_where(_nowhere),
        backward_from_output=None,
        active=None,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=False,
        rests=lambda y, p: y <= 0,
        saturates=None,
    ),
    "step_straight_through": Record(
        kernel="step_straight_through",
        parameters=lambda: (),
        examples=({},),
        function="step",
        module="Step",
        form={"straight_through": True},
        calls=(),
        foreign=(),
        forward=_step_passing_where(_near_zero),
        in_place=None,
        backward=_passing_where(_near_zero),
        backward_from_output=None,
        active=_near_zero,
        parameter_gradients=None,
        autocast=None,
        torch_rounds=False,
        torch_saves_input=False,
        is_costly=False,
        rests=lambda y, p: y <= 0,
        saturates=None,
    ),
}

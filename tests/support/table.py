"""The case table: each activation beside torch's, and the formula written out in float64."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from fused_act import functional as ours
from fused_act._core.records import LEARNED, RECORDS
from fused_act._core.timing import saved_storages


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    saves: str
    """Alone: "bit", "input", "output" or "nothing"."""
    has_inplace: bool
    record: str
    parameters: dict


def _step(x):
    return torch.where(x.isnan(), x.detach(), (x >= 0).to(x.dtype))


def _passing(x, where):
    passed = torch.where(where, x, 0)
    return passed - passed.detach()


def _step_passing(x, straight_through):
    return _step(x) + _passing(x, x.abs() <= 1 if straight_through else x > math.inf)


def snake(x, alpha, beta=None):
    alpha, beta = (
        t.view(-1, *[1] * (x.dim() - 2)) for t in (alpha, alpha if beta is None else beta)
    )
    return (x + torch.sin(alpha * x) ** 2 / (beta + 1e-9)).view(x.shape)


# What torch has no function for, or none that is exact in float64.
_SPELLED_OUT = {
    "identity": torch.clone,
    "step": _step_passing,
    "squared_relu": lambda x: F.relu(x) ** 2,
    "hardsigmoid": lambda x: F.relu6(x + 3) / 6,
    # On CUDA, torch's multiplies by a sixth that is rounded to fp32, even in fp64.
    "hardswish": lambda x: F.hardswish(x.cpu()).to(x.device),
    "softcap": lambda x, cap: cap * torch.tanh(x / cap),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "snake": snake,
}
_SAVES = {
    "nothing": "identity step",
    "bit": "relu threshold leaky_relu relu6 hardtanh hardshrink softshrink step_straight_through",
    "output": "sigmoid tanh",
}


def _case(name, parameters):
    record = RECORDS[name]

    def bound(function):
        if name not in LEARNED:
            return partial(function, **record.form, **parameters)
        return lambda x, **more: function(
            x, *(x.new_full((1,), value) for value in parameters.values()), **more
        )

    theirs = _SPELLED_OUT.get(record.function) or getattr(F, record.function)
    function = getattr(ours, record.function)
    saves = next((what for what, names in _SAVES.items() if name in names.split()), "input")
    has_inplace = "inplace" in inspect.signature(function).parameters
    return Case(bound(function), bound(theirs), saves, has_inplace, name, parameters)


CASES = {
    name + "_other" * bool(index): _case(name, parameters)
    for name, record in RECORDS.items()
    for index, parameters in enumerate(record.examples)
}

NARROW = (torch.float16, torch.bfloat16)
DTYPES = (torch.float64, torch.float32, *NARROW)


def each(name, values):
    def label(value):
        return None if callable(value) else str(value).replace("torch.", "")

    return pytest.mark.parametrize(name, values, ids=label)


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="gone from this torch"
)
each_case = each("name", list(CASES))
each_dtype = each("dtype", DTYPES)
# One for each way of saving: a zeroing bit, a slope bit, the output, the input.
each_kind = each("name", ["relu", "leaky_relu", "tanh", "silu"])


def exact(name, x):
    """torch's result, or where that cancels even in float64, a form that does not."""
    if name == "gelu":
        return x * torch.special.erfc(-x / math.sqrt(2)) / 2
    if name == "tanhshrink":
        return torch.where(
            x.abs() < 1e-2, x**3 * (1 / 3 - x**2 * (2 / 15 - x**2 * 17 / 315)), x - x.tanh()
        )
    if name == "gelu_tanh":
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    return CASES[name].theirs(x)


def formula(
    name,
    x,
    bias=None,
    bias_dim=-1,
    residual=None,
    gate=None,
    gain=1.0,
    clamp=None,
    keep=None,
    skip=None,
):
    """`keep` is dropout's mask, already scaled."""
    if bias is not None:
        x = (x.movedim(bias_dim, -1) + bias).movedim(-1, bias_dim)
    y = gain * exact(name, x if residual is None else x + residual)
    y = y if gate is None else y * gate
    y = y if clamp is None else y.clamp(-clamp, clamp)
    y = y if keep is None else y * keep
    return y if skip is None else skip + y


def keep_of(x, p, seed=0):
    """The scaled mask that a call on `x` draws after `manual_seed(seed)`, which this repeats."""
    torch.manual_seed(seed)
    kept = ours.identity(torch.ones_like(x.detach()), dropout=p) != 0
    torch.manual_seed(seed)
    return kept.double() / (1 - p)


def grid(*shape, dtype=torch.float32, offset=0.0):
    """Random multiples of 1/8: sums are exact, so no precision disagrees about a kink."""
    return ((torch.randn(shape) * 16).round().clamp(-100, 100) / 8 + offset).to(dtype)


def with_grads(function, tensors, grad):
    """The result, then the gradient of each tensor."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))


def largest(tensor):
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def assert_near(actual, exact, slack=1, scale=0):
    """Within one rounding, plus the arithmetic's error at the scale of the largest value."""
    dtype = actual.dtype
    arithmetic = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    scale = max(scale, largest(exact))
    floor = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    tolerance = {"rtol": torch.finfo(dtype).eps, "atol": 16 * slack * arithmetic * scale + floor}
    torch.testing.assert_close(actual.double(), exact.double(), equal_nan=True, **tolerance)


def assert_matches(function, exact_function, tensors, grad=None, rounded_slope=False, slack=1):
    """Values and gradients against float64. A slope from a saved output is as coarse as that."""
    exact_tensors = [tensor.double() for tensor in tensors]
    if grad is None:
        grad = torch.randn(exact_function(*exact_tensors).shape).to(tensors[0].dtype)
    actual = with_grads(function, tensors, grad)
    exact = with_grads(exact_function, exact_tensors, grad)
    assert_near(actual[0], exact[0], slack=slack)
    for tensor, got, expected in zip(tensors, actual[1:], exact[1:], strict=True):
        assert got.dtype == tensor.dtype
        if rounded_slope and actual[0].dtype in NARROW:
            coarse = torch.finfo(actual[0].dtype).eps * largest(grad)
            coarse *= math.sqrt(grad.numel() / got.numel())
            torch.testing.assert_close(got.double(), expected, rtol=coarse, atol=2 * coarse)
        else:
            assert_near(got, expected, slack, scale=largest(grad) * rounded_slope)
    return actual


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def ulps(actual, exact):
    info = torch.finfo(actual.dtype)
    exponent = torch.frexp(exact.abs().clamp(info.smallest_normal, info.max)).exponent
    error = (actual.double() - exact).abs() / (torch.exp2(exponent.double() - 1) * info.eps)
    same = (actual == exact.to(actual.dtype)) & actual.isinf() | actual.isnan() & exact.isnan()
    return torch.where(same, 0, error.nan_to_num(math.inf))


def saved_bytes(function, *ignored):
    with saved_storages(ignored) as sizes:
        function()
    return sum(sizes.values())

"""The kernels that differentiate an activation twice."""

import math

import pytest
import torch
from support.table import (
    CASES,
    NARROW,
    assert_near,
    each,
    each_case,
    each_dtype,
    grid,
)
from torch.autograd.functional import hessian
from torch.utils.checkpoint import checkpoint

import fused_act
from fused_act import backend
from fused_act._core.records import LEARNED, bind
from fused_act._core.timing import kept_bytes
from fused_act.functional import batch_norm_act, gated_tanh

each_fixed = each("name", [name for name in CASES if name not in LEARNED])
SMOOTH = [name for name, case in CASES.items() if case.saves in ("input", "output")]
each_smooth = each(
    "name",
    [name for name in SMOOTH if name not in (*LEARNED, "squared_relu", "hardsigmoid", "hardswish")],
)


def derivatives(function, x, count):
    """The first `count`, each weighted by the same uneven upstream gradient."""
    x = x.detach().requires_grad_()
    upstream = torch.linspace(0.5, 1.5, x.numel()).bfloat16().to(x.dtype)
    found = [function(x)]
    for order in range(1, count + 1):
        found += torch.autograd.grad(found[-1], x, upstream, create_graph=order < count)
    return found[1:]


def gradient_of(function, which):
    """One of `function`'s gradients, as a function of its operands and then the upstream one."""

    def gradient(*tensors):
        *operands, grad = (t if t.requires_grad else t.detach().requires_grad_() for t in tensors)
        return torch.autograd.grad(function(*operands), operands[which], grad, create_graph=True)[0]

    return gradient


def assert_differentiates_twice(function, exact_function, tensors, which):
    """Double backward, and the plain ops that stand in for it, against float64."""

    def second(function, tensors, upstream, **options):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        first = gradient_of(function, which)(*leaves)
        return first, *torch.autograd.grad(
            first, leaves, upstream, materialize_grads=True, **options
        )

    upstream = grid(*tensors[0].shape, dtype=tensors[0].dtype)
    expected = second(exact_function, [t.double() for t in tensors], upstream.double())
    for create_graph in (False, True):
        actual = second(function, tensors, upstream, create_graph=create_graph)
        assert actual[0].grad_fn.name() == "FusedActDerivativeBackward"
        for got, exact in zip(actual, expected, strict=True):
            assert_near(got, exact)


@pytest.mark.thinned(4)
@pytest.mark.kernels
@each_fixed
@each_dtype
@each("which", [0, 1])
def test_a_gated_gradient_and_its_derivatives_are_each_rounded_once(target, name, dtype, which):
    assert_differentiates_twice(
        lambda x, gate: CASES[name].ours(x, gate=gate, gain=1.5),
        lambda x, gate: 1.5 * CASES[name].theirs(x) * gate,
        [grid(3, 67, dtype=dtype, offset=1 / 16) for _ in range(3)],
        which,
    )


@pytest.mark.kernels
@each_dtype
@each("which", [0, 1])
def test_the_derivatives_of_a_sigmoid_gates_gradients(target, dtype, which):
    assert_differentiates_twice(
        gated_tanh,
        lambda x, gate: x.tanh() * gate.sigmoid(),
        [grid(3, 140, dtype=dtype)[:, 3:70] for _ in range(3)],
        which,
    )


@pytest.mark.kernels
@each("name", ["relu", "squared_relu"])
def test_an_infinite_upstream_gradient_stops_where_a_rectifier_is_off(target, name):
    leaves = [torch.full((70,), value, requires_grad=True) for value in (-1.0, 2.0, math.inf)]
    first = gradient_of(lambda x, gate: CASES[name].ours(x, gate=gate), 0)(*leaves)
    second = torch.autograd.grad(first, leaves, leaves[2].detach())
    assert not torch.stack([first, *second]).any()


@each("name", ["sigmoid", "tanh", "elu", "selu", "celu"])
def test_derivatives_from_the_output(target, name):
    x = torch.linspace(-3, 3, 14, dtype=torch.float64)
    for count in (2, 3):
        ours = derivatives(lambda x: CASES[name].ours(x.clone(), inplace=True), x, count)
        torch.testing.assert_close(ours, derivatives(CASES[name].theirs, x, count))


def mirrored(function):
    """torch's derivatives cancel for a large x, even in float64, but not for its negative."""
    return lambda x: torch.where(x > 0, x + function(-x), function(x))


def mish(x):
    """torch's derivatives cancel for a large x, and then overflow."""
    low, high = torch.where(x > 0, 0, x).exp(), torch.where(x > 0, -x, 0).exp()
    below, above = low * (low + 2), 2 * high * high
    return torch.where(x > 0, x - x * above / (above + 2 * high + 1), x * below / (below + 2))


WITHOUT_CANCELLING = {name: mirrored(CASES[name].theirs) for name in ("silu", "quick_gelu")}
WITHOUT_CANCELLING["mish"] = mish


@pytest.mark.kernels
@each_smooth
@each("dtype", [torch.float64, torch.float32])
def test_second_derivatives_at_the_kinks_and_far_out(target, name, dtype):
    x = torch.cat([torch.arange(-25, 25, 0.25), torch.tensor([-1e4, -90, 90, 1e4])]).to(dtype)
    actual = derivatives(CASES[name].ours, x, 2)
    theirs = WITHOUT_CANCELLING.get(name, CASES[name].theirs)
    for got, expected in zip(actual, derivatives(theirs, x.double(), 2), strict=True):
        assert_near(got, expected)
    assert actual[0].grad_fn.name().startswith("Fused")


@pytest.mark.kernels
@each_smooth
@each("dtype", NARROW)
@each("biased", [False, True])
def test_a_differentiable_gradient_is_rounded_once_like_the_usual_one(target, name, dtype, biased):
    x, grad = grid(40, 9, dtype=dtype).requires_grad_(), grid(40, 9, dtype=dtype)
    leaves = [x, grid(9).requires_grad_()] if biased else [x]
    y = CASES[name].ours(x, bias=leaves[1] if biased else None)
    usual = torch.autograd.grad(y, leaves, grad, retain_graph=True)
    recorded = torch.autograd.grad(y, leaves, grad, create_graph=True)
    for got, expected in zip(recorded, usual, strict=True):
        assert_near(got, expected)
    assert (recorded[0] != usual[0]).float().mean() < 0.02


@pytest.mark.kernels
def test_squared_relus_derivatives_do_not_overflow_on_the_way(target):
    x = torch.tensor([40000, 0.25, -1], dtype=torch.float16, requires_grad=True)
    grad = torch.tensor([0.25, 40000, 40000], dtype=torch.float16)
    (slope,) = torch.autograd.grad(CASES["squared_relu"].ours(x), x, grad, create_graph=True)
    assert slope.tolist() == [20000, 20000, 0]
    assert torch.autograd.grad(slope, x, torch.full_like(x, 0.25))[0].tolist() == [0.125, 20000, 0]


@each_case
@each("dtype", [torch.float64, torch.bfloat16])
@each("backends", [("torch", "auto"), ("auto", "torch")])
@each("form", ["alone", "gated", "normalized"])
def test_a_recorded_gradient_may_be_recomputed_on_another_back_end(name, dtype, backends, form):
    def slope(x, grad):
        if form == "normalized":
            case = CASES[name]
            given = {
                key: x.new_full((1,), value) if name in LEARNED else value
                for key, value in case.parameters.items()
            }
            activation = bind(case.record, **given)
            y = batch_norm_act(x, None, None, training=True, activation=activation, residual=grad)
        else:
            y = CASES[name].ours(x, gate=grad if form == "gated" else None)
        return torch.autograd.grad(y, x, grad, create_graph=True)[0] * x.square()

    leaves = [grid(16, 3, dtype=dtype, offset=1 / 16).requires_grad_() for _ in range(2)]
    expected = torch.autograd.grad(slope(*leaves).sum(), leaves, materialize_grads=True)
    with backend(backends[0]):
        y = checkpoint(slope, *leaves, use_reentrant=False)
    with backend(backends[1]):
        actual = torch.autograd.grad(y.sum(), leaves, materialize_grads=True)
    torch.testing.assert_close(actual, expected)


@each_smooth
def test_fourth_derivatives(target, name):
    x = torch.linspace(-3, 3, 14, dtype=torch.float64)
    ours, theirs = (derivatives(function, x, 4) for function in CASES[name][:2])
    torch.testing.assert_close(ours, theirs)


@each_smooth
@each("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_hessian(name, strategy):
    def of(function):
        return hessian(
            lambda x: function(x).square().sum(),
            torch.linspace(-3, 3, 6, dtype=torch.float64),
            vectorize=True,
            outer_jacobian_strategy=strategy,
        )

    torch.testing.assert_close(of(CASES[name].ours), of(CASES[name].theirs))


@each("kind", ["SiLU", "Softplus", "GELU", "Tanh"])
def test_a_physics_informed_loss_keeps_no_more_than_torch(kind):
    def kept(package):
        layers = [m for _ in range(3) for m in (torch.nn.Linear(16, 16), getattr(package, kind)())]
        model, x = torch.nn.Sequential(*layers), torch.randn(256, 16, requires_grad=True)

        def curvature():
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            return torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)

        return kept_bytes(curvature, x.device)

    assert kept(fused_act.nn) <= 1.001 * kept(torch.nn)  # Ours has a few scalars more.

"""Derivatives of any order, in-place calls, and autograd's other promises."""

import gc
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support.table import (
    CASES,
    assert_identical,
    assert_matches,
    each,
    each_case,
    each_kind,
    formula,
    grid,
)
from torch.autograd import gradcheck, gradgradcheck

import fused_act
from fused_act import autograd
from fused_act import functional as ours

FUNCTIONS = {
    "relu": autograd.ReLUFunction.apply,
    "leaky_relu": lambda x: autograd.LeakyReLUFunction.apply(x, 0.01),
    "sigmoid": autograd.SigmoidFunction.apply,
    "tanh": autograd.TanhFunction.apply,
}
each_differentiable = each("name", [name for name in CASES if name != "step_straight_through"])


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def check_both_orders(target, function, inputs):
    fast = target.is_emulated
    assert gradcheck(function, inputs, fast_mode=fast, check_undefined_grad=not fast)
    assert gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=not fast)


@each_differentiable
@pytest.mark.thinned(2)
def test_gradcheck_alone(target, name):
    check_both_orders(target, CASES[name].ours, [leaf(11)])


@each_differentiable
@each("gated", [False, True])
@pytest.mark.thinned(8)
def test_gradcheck_of_every_operand(target, name, gated):
    def chain(x, bias, residual, gate=None):
        torch.manual_seed(3)
        return CASES[name].ours(
            x, bias=bias, residual=residual, gate=gate, gain=1.3, clamp=1.1, dropout=0.3
        )

    check_both_orders(target, chain, [leaf(3, 4), leaf(4), leaf(3, 1), *[leaf(3, 4)] * gated])


def test_gradcheck_of_the_gated_forms(target):
    check_both_orders(target, ours.gated_tanh, [leaf(7), leaf(7)])
    check_both_orders(target, lambda x: ours.glu(x, 0, "gelu"), [leaf(4, 3)])
    check_both_orders(
        target, lambda x, b: ours.sigmoid(x, bias=b, residual=x), [leaf(2, 3), leaf(3)]
    )


@each("name", list(FUNCTIONS))
def test_the_autograd_functions(target, name):
    assert_matches(FUNCTIONS[name], CASES[name].theirs, [grid(5, 13)])
    check_both_orders(target, FUNCTIONS[name], [leaf(9)])
    y = FUNCTIONS[name](leaf(2))
    assert y.grad_fn.name().startswith("Fused") == (target.name != "torch")


@each_kind
def test_third_derivatives(target, name):
    def third(function):
        x = y = torch.linspace(-2, 2, 8, dtype=torch.float64, requires_grad=True)
        y = function(x * x - 1) * x**3
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return y

    torch.testing.assert_close(third(CASES[name].ours), third(CASES[name].theirs))


@pytest.mark.kernels
@each("function", [ours.relu, ours.leaky_relu, ours.step, FUNCTIONS["relu"]])
def test_a_piecewise_linear_second_derivative_is_zero_not_an_error(target, function):
    x = leaf(5)
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].eq(0).all()


@pytest.mark.kernels
@each("name", ["relu", "leaky_relu", "relu6"])
def test_a_gradient_penalty_through_masks_stays_on_the_kernels(target, name):
    def penalty(function, x, bias, weight):
        y = function(x.t(), bias) * weight
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), (x, weight))

    tensors = [grid(*shape).requires_grad_() for shape in ((9, 5), (9,), (5, 9))]
    actual = penalty(lambda x, b: CASES[name].ours(x, bias=b, gain=2, clamp=2.9), *tensors)
    expected = penalty(lambda x, b: formula(name, x, b, gain=2, clamp=2.9), *tensors)
    torch.testing.assert_close(actual, expected)
    assert actual[0].grad_fn.next_functions[0][0].name() == "FusedActGradientBackward"


@each_kind
def test_one_tensor_in_two_roles(target, name):
    function = lambda x: CASES[name].ours(x, bias=x, residual=x, gate=x)  # noqa: E731
    assert_matches(function, lambda x: formula(name, x, x, -1, x, x), [grid(21)])
    check_both_orders(target, function, [leaf(5)])


@each("wanted", range(4))
def test_only_one_operand_needs_its_gradient(target, wanted):
    tensors = [grid(4, 6), grid(6), grid(4, 6), grid(4, 6)]

    def only(function):
        return lambda one: function(
            *(one if i == wanted else t.to(one.dtype) for i, t in enumerate(tensors))
        )

    assert_matches(
        only(lambda x, b, r, g: ours.elu(x, 1.5, bias=b, residual=r, gate=g)),
        only(lambda x, b, r, g: formula("elu", x, b, -1, r, g)),
        [tensors[wanted]],
    )


@each_kind
def test_backward_changes_nothing_and_can_be_repeated(target, name):
    x, grad = leaf(40), torch.randn(40, dtype=torch.float64)
    y = CASES[name].ours(x)
    before = [tensor.detach().clone() for tensor in (x, y, grad)]
    first = torch.autograd.grad(y, x, grad, retain_graph=True)
    assert_identical(torch.autograd.grad(y, x, grad), first)
    assert_identical([x.detach(), y.detach(), grad], before)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(y, x, grad)


@each("name", [name for name in CASES if name not in ("relu", "sigmoid", "tanh")])
def test_an_output_that_torch_does_not_save_may_be_changed(target, name):
    assert_matches(
        lambda x: CASES[name].ours(x).add_(1), lambda x: CASES[name].theirs(x) + 1, [grid(9)]
    )


def test_tanhshrinks_input_may_be_changed_as_in_torch(target):
    def residual(function):
        return lambda x: (y := x * 1).add_(function(y))

    assert_matches(residual(ours.tanhshrink), residual(CASES["tanhshrink"].theirs), [grid(9)])


@pytest.mark.kernels
def test_changing_a_saved_operand_is_autograds_error(target):
    gate = leaf(4) * 1
    y = ours.relu(leaf(4), gate=gate)
    gate.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_kind
def test_saved_tensors_may_come_back_in_another_layout(target, name):
    def through_hooks(x, gate):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().cpu().contiguous(), lambda t: t.to(x.device)
        ):
            return CASES[name].ours(x) + CASES[name].ours(x, gate=gate, clamp=1.1)

    exact = lambda x, gate: formula(name, x) + formula(name, x, gate=gate, clamp=1.1)  # noqa: E731
    assert_matches(through_hooks, exact, [grid(7, 9).T, grid(9, 7)])


@pytest.mark.kernels
@each_kind
def test_a_saved_tensor_that_comes_back_smaller_is_refused(target, name):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach()[:1], lambda t: t):
        y = CASES[name].ours(leaf(64))
    with pytest.raises(RuntimeError, match="expected a tensor of shape"):
        y.sum().backward()


@each("function", [ours.tanh, FUNCTIONS["tanh"], lambda x: ours.softmax(x, 0)])
def test_a_saved_output_makes_no_cycle(function):
    gc.disable()
    try:
        output = weakref.ref(function(leaf(3)))
        assert output() is None
    finally:
        gc.enable()


@pytest.mark.kernels
@each_kind
def test_backward_under_batching_and_dual_gradients(target, name):
    x, grads = leaf(6), torch.randn(2, 6, dtype=torch.float64)

    def results(y):
        def backward(grad, **more):
            return torch.autograd.grad(y, x, grad, retain_graph=True, **more)[0]

        yield backward(grads, is_grads_batched=True)
        yield torch.vmap(backward)(grads)
        with forward_ad.dual_level():
            yield forward_ad.unpack_dual(backward(forward_ad.make_dual(*grads))).tangent

    # torch has no forward derivative of silu_backward.
    theirs = x * x.sigmoid() if name == "silu" else CASES[name].theirs(x)
    torch.testing.assert_close(list(results(CASES[name].ours(x))), list(results(theirs)))


class TestInPlace:
    @each("name", [name for name, case in CASES.items() if case.has_inplace])
    def test_values_and_both_derivatives(self, target, name):
        function = lambda x: CASES[name].ours(x.clone(), inplace=True)  # noqa: E731
        assert_matches(function, CASES[name].theirs, [grid(37)])
        check_both_orders(target, function, [leaf(5)])

    @each_kind
    def test_it_returns_the_input_with_a_new_version(self, target, name):
        x = leaf(5) * 1
        version = x._version
        assert CASES[name].ours(x, inplace=True) is x
        assert x._version > version

    @each_kind
    def test_on_a_view_with_operands_that_overlap_it(self, target, name):
        def function(x, bias):
            base = x.clone()
            CASES[name].ours(base[:, 1:], inplace=True, bias=bias, residual=base[:, :-1])
            return base

        def exact(x, bias):
            return torch.cat([x[:, :1], formula(name, x[:, 1:], bias, -1, x[:, :-1])], 1)

        assert_matches(function, exact, [grid(3, 41), grid(40)])
        check_both_orders(target, function, [leaf(2, 4), leaf(3)])

    def test_a_constant_input_takes_on_its_operands_history(self, target):
        x = grid(3, 5)
        assert_matches(
            lambda bias: ours.silu(x.clone(), inplace=True, bias=bias),
            lambda bias: formula("silu", x.double(), bias),
            [grid(5)],
        )

    @each("keywords", [{}, {"gain": 2.0}])
    def test_a_refused_write_changes_nothing(self, target, keywords):
        with torch.inference_mode():
            inference = -torch.ones(4)
        refused = {
            "leaf Variable": -torch.ones(4).requires_grad_(False),
            "view of a leaf": (-torch.ones(4)).requires_grad_()[1:],
            "single memory location": (-torch.ones(1)).expand(4),
            "multiple views": (-torch.ones(4, requires_grad=True)).chunk(2)[0],
        }
        refused["leaf Variable"].requires_grad_()
        if target.name != "torch":  # torch's own ops write first.
            refused["inference tensor"] = inference
        for message, x in refused.items():
            with pytest.raises(RuntimeError, match=message):
                ours.relu(x, inplace=True, **keywords)
            assert x.detach().eq(-1).all()

    def test_it_cannot_promote(self, target):
        x = -torch.ones(4, dtype=torch.bfloat16)
        with pytest.raises(
            RuntimeError, match=r"torch\.float32 result of residual to a torch\.bfloat16"
        ):
            ours.relu(x, inplace=True, residual=torch.ones(4))
        assert x.eq(-1).all()

    def test_the_underscore_spellings(self, target):
        for name in ("relu", "leaky_relu", "sigmoid", "tanh"):
            x = grid(9)
            expected = CASES[name].theirs(x)
            assert getattr(ours, f"{name}_")(x) is x
            torch.testing.assert_close(x, expected)


@each_case
def test_backward_runs_on_its_forwards_back_end(name):
    x = leaf(5)
    with fused_act.backend("cpp"):
        y = CASES[name].ours(x)
    grad = torch.ones_like(y)
    with fused_act.backend("torch"), torch.profiler.profile() as profile:
        torch.autograd.grad(y, x, grad)
    assert not [event.name for event in profile.events() if event.name.startswith("aten::")]


def test_a_subclass_of_a_function_may_extend_its_backward():
    class Doubled(autograd.TanhFunction):
        @staticmethod
        def backward(ctx, grad):
            return autograd.TanhFunction.backward(ctx, 2 * grad)

    x = torch.randn(5, requires_grad=True)
    (grad,) = torch.autograd.grad(Doubled.apply(x).sum(), x)
    torch.testing.assert_close(grad, 2 * (1 - x.detach().tanh() ** 2))


def test_a_subclass_that_shifts_the_input_keeps_its_second_derivative():
    class Shifted(autograd.SigmoidFunction):
        @staticmethod
        def forward(ctx, x):
            return autograd.SigmoidFunction.forward(ctx, x + 1)

    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(Shifted.apply, [x])

import copy

import pytest
import torch
import torch.nn.functional as F
from support.table import (
    CASES,
    NARROW,
    assert_identical,
    assert_matches,
    assert_near,
    each,
    each_dtype,
    saved_bytes,
    with_grads,
)
from torch.autograd import gradcheck, gradgradcheck

from fused_act import functional as ours
from fused_act import nn

ACTIVATIONS = {
    **{name: name for name in ("relu", "leaky_relu", "sigmoid", "tanh", "selu", "relu6", "gelu")},
    **{
        name: name for name in ("gelu_tanh", "silu", "softplus", "squared_relu", "identity", "step")
    },
    "elu": torch.nn.ELU(1.5),
    "threshold": nn.Threshold(0.25, 3.0),
    "step_straight_through": nn.Step(straight_through=True),
}


def check(x, name="relu", training=True, with_residual=False, parameter_dtype=None):
    dtype, channels = parameter_dtype or x.dtype, x.size(1)
    weight, bias, mean = torch.randn(3, channels).to(dtype)
    running = [mean, (torch.rand(channels) + 0.5).to(dtype)]
    exact_running = [statistic.to(torch.float64, copy=True) for statistic in running]

    def fused(x, weight, bias, residual=None):
        return ours.batch_norm_act(
            x,
            *running,
            weight,
            bias,
            training,
            0.3,
            activation=ACTIVATIONS[name],
            residual=residual,
        )

    def exact(x, weight, bias, residual=0):
        return CASES[name].theirs(
            F.batch_norm(x, *exact_running, weight, bias, training, 0.3) + residual
        )

    tensors = [x, weight, bias, *[torch.randn(x.shape).to(x.dtype)] * with_residual]
    y, *_ = assert_matches(fused, exact, tensors, torch.randn(x.shape).to(x.dtype), slack=4)
    assert (y.dtype, y.stride()) == (x.dtype, torch.empty_like(x).stride())
    for actual, expected in zip(running, exact_running, strict=True):
        assert_near(actual, expected)


@each("name", list(ACTIVATIONS))
@each("with_residual", [False, True])
def test_every_activation(target, name, with_residual):
    check(torch.randn(5, 3, 7) * 2 + 1, name, True, with_residual)


@each_dtype
@each("training", [True, False])
@each("name", ["relu", "silu"])
def test_every_dtype_and_mode(target, dtype, training, name):
    x = torch.randn(4, 6, 5, 5).to(dtype)
    check(x, name, training, with_residual=True)
    if dtype in NARROW:
        check(x, name, training, parameter_dtype=torch.float32)


@each(
    "shape",
    [
        (37, 5),
        (3, 1100),
        (2, 1, 9),
        (9, 3, 7, 7),
        (3, 4, 17, 19),
        (2, 2, 40, 40),
        (1, 2, 64, 64),
        (2, 3, 2, 3, 4),
    ],
)
@each("channels_last", [False, True])
def test_shapes(target, shape, channels_last):
    x = torch.randn(shape) + torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1))
    check(x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x, "tanh")


@pytest.mark.kernels
def test_a_large_batch_and_a_strided_one(target):
    check(torch.randn(40 if target.is_emulated else 4000, 8, 7, 7), "tanh", with_residual=True)
    check(torch.randn(6, 8, 5, 5).chunk(2, 1)[1], "tanh")


@pytest.mark.kernels
@each("outlier", [False, True])
def test_the_variance_is_accurate_under_a_large_mean(target, outlier):
    x = torch.randn(8 if target.is_emulated else 512, 2, 500) + 1000
    x[0, :, 0] *= not outlier
    check(x, "identity")


def test_missing_parameters_and_a_broadcast_or_wider_residual(target):
    def exact(x, residual):
        return (F.batch_norm(x, None, None, training=True) + residual).tanh()

    def fused(x, residual):
        return ours.batch_norm_act(
            x, None, None, training=True, activation="tanh", residual=residual
        )

    assert_matches(fused, exact, [torch.randn(6, 4, 3), torch.randn(4, 1)], slack=4)
    assert fused(torch.randn(6, 4).bfloat16(), torch.randn(6, 4)).dtype == torch.float32


def test_an_empty_batch_leaves_the_statistics(target):
    mean, variance = torch.ones(2, 3)
    function = lambda x, weight: ours.batch_norm_act(x, mean, variance, weight, None, True)  # noqa: E731
    y, _, grad_weight = with_grads(
        function, [torch.ones(0, 3, 2), torch.ones(3)], torch.ones(0, 3, 2)
    )
    assert y.shape == (0, 3, 2)
    assert grad_weight.tolist() == [0, 0, 0]
    assert mean.tolist() == variance.tolist() == [1, 1, 1]


@each("name", ["relu", "leaky_relu", "silu"])
@each("training", [True, False])
@each("with_residual", [False, True])
@pytest.mark.thinned(2)
def test_gradcheck(target, name, training, with_residual):
    running = torch.rand(2, 2, dtype=torch.float64) + 0.5

    def function(x, weight, bias, residual=None):
        statistics = running.clone()
        return ours.batch_norm_act(
            x, *statistics, weight, bias, training, activation=name, residual=residual
        )

    shapes = [(3, 2, 2), (2,), (2,), *[(3, 2, 2)] * with_residual]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert gradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)
    assert gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


def second_derivatives(function, tensors, upstreams, **options):
    """Through the first gradients that `upstreams` names by position. The last tensor is `grad`."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    first = torch.autograd.grad(function(*leaves[:-1]), leaves[:-1], leaves[-1], create_graph=True)
    chosen, given = zip(
        *((first[i], t.to(first[i].dtype)) for i, t in upstreams.items()), strict=True
    )
    found = torch.autograd.grad(chosen, leaves, given, allow_unused=True, **options)
    return [torch.zeros(()) if each is None else each for each in found]


@pytest.mark.kernels
@each("name", ["relu", "leaky_relu", "silu", "identity"])
@each("dtype", [torch.float64, torch.bfloat16])
@each("chosen", [(0,), (1,), (2,), (3,), (0, 1, 2, 3)])
@pytest.mark.thinned(2)
def test_second_derivatives_are_rounded_once_and_may_be_batched(target, name, dtype, chosen):
    def fused(x, weight, bias, residual):
        return ours.batch_norm_act(
            x, None, None, weight, bias, True, activation=name, residual=residual
        )

    def exact(x, weight, bias, residual):
        centered = x - x.mean((0, 2), keepdim=True)
        normalized = centered * (centered.square().mean((0, 2), keepdim=True) + 1e-5).rsqrt()
        return CASES[name].theirs(normalized * weight[:, None] + bias[:, None] + residual)

    shapes = [(5, 3, 4), (3,), (3,), (5, 3, 4), (5, 3, 4)]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    upstreams = {i: torch.randn(shapes[i]).to(dtype) for i in chosen}
    expected = second_derivatives(exact, [t.double() for t in tensors], upstreams)
    batch = {i: upstream.expand(2, *upstream.shape) for i, upstream in upstreams.items()}
    for actual in (
        second_derivatives(fused, tensors, upstreams),
        second_derivatives(fused, tensors, batch, is_grads_batched=True),
    ):
        for got, wanted in zip(actual, expected, strict=True):
            assert_near(*torch.broadcast_tensors(got, wanted), slack=4, scale=1)


def test_second_derivatives_with_a_bias_and_no_weight(target):
    def function(x, bias):
        return ours.batch_norm_act(x, None, None, None, bias, True, activation="silu")

    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2), 2)]
    assert gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


@pytest.mark.filterwarnings("error:There is a performance drop")
def test_second_derivatives_where_only_one_upstream_gradient_is_batched():
    x, bias = torch.randn(6, 4, 5, requires_grad=True), torch.randn(4, requires_grad=True)
    y = ours.batch_norm_act(x, None, None, None, bias, True)
    first = torch.autograd.grad(y.square().sum(), (x, bias), create_graph=True)

    def second(of_bias):
        return torch.autograd.grad(first, x, (x.detach(), of_bias), retain_graph=True)[0]

    basis = torch.eye(4)
    torch.testing.assert_close(torch.func.vmap(second)(basis), torch.stack([*map(second, basis)]))


@pytest.mark.kernels
@each("name", ["tanh", "relu"])
def test_third_derivatives(target, name):
    def slope(x, weight):
        y = ours.batch_norm_act(x, None, None, weight, weight, True, activation=name)
        return torch.autograd.grad(y.exp().sum(), x, create_graph=True)[0]

    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2), (2,))
    ]
    assert gradgradcheck(slope, inputs, fast_mode=True, check_undefined_grad=False)


@pytest.mark.kernels
def test_results_are_the_same_with_any_thread_count(target):
    x, grad = torch.randn(2, 8 if target.is_emulated else 512, 6, 100)
    function = lambda x, w: ours.batch_norm_act(x, None, None, w, w, True)  # noqa: E731
    threads, results = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(with_grads(function, [x, torch.ones(6)], grad))
    torch.set_num_threads(threads)
    assert_identical(*results)


@pytest.mark.kernels
def test_the_normalised_tensor_is_not_saved(target):
    x, residual = (torch.randn(10, 4, 25, requires_grad=True) for _ in range(2))

    def saved(**keywords):
        statistics = 5 * 4 * 4
        return (
            saved_bytes(lambda: ours.batch_norm_act(x, None, None, training=True, **keywords), x)
            - statistics
        )

    assert saved() == saved(activation="silu") == 0
    assert saved(residual=residual) == 125
    assert saved(residual=residual, activation="silu") == 4000


@each("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_the_module_is_batch_norm_2d_and_an_activation(target, options):
    theirs, fused = (
        torch.nn.BatchNorm2d(3, **options),
        nn.BatchNormAct(3, **options, activation="silu"),
    )
    for training in (True, True, False):
        x = torch.randn(4, 3, 2, 5) * 2 + 1
        torch.testing.assert_close(fused.train(training)(x), F.silu(theirs.train(training)(x)))
        torch.testing.assert_close(fused.state_dict(), theirs.state_dict())


def test_errors_are_torchs_and_change_nothing(target):
    module = nn.BatchNormAct(3)
    before = copy.deepcopy(module.state_dict())
    for x, error, message in [
        (torch.randn(1, 3), ValueError, "Expected more than 1 value per channel"),
        (torch.randn(2, 4), RuntimeError, "should contain 4 elements not 3"),
        (torch.randn(3), ValueError, "expected 2D to 5D input"),
        (torch.randn(2, 3).double(), RuntimeError, "(?i)type"),
    ]:
        with pytest.raises(error, match=message):
            module(x)
    with pytest.raises(ValueError, match=r"residual of shape \(5,\) does not broadcast"):
        module(torch.randn(2, 3), torch.randn(5))
    with pytest.raises((RuntimeError, ValueError), match="running_mean must be defined"):
        ours.batch_norm_act(torch.randn(2, 3), None, None)
    assert_identical(module.state_dict(), before)

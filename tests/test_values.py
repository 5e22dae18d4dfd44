"""Each activation alone: parity, accuracy, and the values that are easy to get wrong."""

import math

import pytest
import torch
from support.table import (
    CASES,
    NARROW,
    assert_identical,
    assert_matches,
    each,
    each_case,
    each_dtype,
    exact,
    grid,
    ulps,
    with_grads,
)

from fused_act import functional as ours

NAN, INF = math.nan, math.inf
WITHIN_FOUR_ULPS = (
    "sigmoid",
    "tanh",
    "elu",
    "elu_other",
    "selu",
    "silu",
    "celu",
    "softcap",
    "mish",
)
# These round alpha * x as torch's spelling does, and Snake's sum then cancels.
BEYOND_TORCH = {"quick_gelu": 1.1, "snake": 2}


def worst_ulps(name, function, x):
    """Far in the negative tails, only absolute accuracy is promised."""
    actual, expected = function(x), exact(name, x.double())
    if name in ("sigmoid", "silu", "quick_gelu", "mish"):
        exempt = (x < (-47 if name == "quick_gelu" else -80)) & ((actual - expected).abs() < 1e-30)
    else:
        exempt = (x < -2) & ((actual - expected).abs() < 1e-6) & name.startswith("gelu")
    return ulps(actual, expected)[~exempt].max().item()


@each_case
@each_dtype
def test_parity(target, name, dtype):
    case = CASES[name]
    x = grid(3, 67, dtype=dtype)
    y, _ = assert_matches(case.ours, case.theirs, [x], rounded_slope=case.saves == "output")
    assert y.dtype == dtype


@pytest.mark.kernels
@each_case
@pytest.mark.thinned(2)
def test_float32_accuracy(target, name):
    count = 4096 if target.is_emulated else 1 << 18
    sizes = torch.logspace(-44, 38, count)
    x = torch.cat(
        [
            torch.randn(count),
            torch.randn(count) * 4,
            torch.linspace(-110, 110, count),
            sizes,
            -sizes,
        ]
    )
    theirs = worst_ulps(name, CASES[name].theirs, x)
    bound = 4 if name in WITHIN_FOUR_ULPS else theirs * BEYOND_TORCH.get(name, 1)
    assert worst_ulps(name, CASES[name].ours, x) <= bound


@pytest.mark.kernels
@each("name", ["sigmoid", "tanh", "elu", "silu", "softplus", "gelu"])
def test_float64_accuracy(target, name):
    mp = pytest.importorskip("mpmath").mp.clone()
    mp.dps = 40
    formula = {
        "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
        "tanh": mp.tanh,
        "elu": lambda x: x if x > 0 else 1.5 * mp.expm1(x),
        "silu": lambda x: x / (1 + mp.exp(-x)),
        "softplus": lambda x: x if x > 20 else mp.log1p(mp.exp(x)),
        "gelu": lambda x: x * mp.ncdf(x),
    }[name]
    x = torch.randn(4, 100, dtype=torch.float64) * torch.tensor([[1e-9], [1], [5], [100]])
    x = x[x > -1] if name == "gelu" else x.flatten()
    expected = torch.tensor([float(formula(mp.mpf(value))) for value in x.tolist()], dtype=x.dtype)
    assert ulps(CASES[name].ours(x), expected).max() <= 4


@pytest.mark.kernels
@each_case
@each("dtype", NARROW)
def test_every_narrow_value(target, name, dtype):
    x = torch.arange(-32768, 32768, 13 if target.is_emulated else 1).short().view(dtype)
    assert worst_ulps(name, CASES[name].ours, x) <= 1


@each_case
@each_dtype
def test_nan_stays_nan(target, name, dtype):
    assert CASES[name].ours(torch.full((5,), NAN, dtype=dtype)).isnan().all()


@pytest.mark.kernels
@each_case
def test_infinities_and_zeros(target, name):
    x = torch.tensor([-INF, INF, 0.0, -0.0])
    torch.testing.assert_close(CASES[name].ours(x), exact(name, x.double()).float(), equal_nan=True)


@each("name", ["relu", "threshold", "squared_relu"])
def test_a_masked_gradient_is_selected_not_multiplied(target, name):
    x = torch.tensor([-1.0, -1.0, 0.0, NAN, 0.5])
    _, grad = with_grads(CASES[name].ours, [x], torch.tensor([NAN, INF, INF, 2.0, 3.0]))
    assert_identical(grad, torch.tensor([0, 0, 0, NAN if name == "squared_relu" else 2.0, 3]))


def test_leaky_relu_with_slope_zero_is_not_relu(target):
    x = torch.tensor([-1.0, -INF, 0.0, NAN, 1.0])
    y, grad = with_grads(lambda x: ours.leaky_relu(x, 0.0), [x], torch.tensor([INF, 1, 1, 1, 2]))
    assert_identical(y, torch.tensor([0, NAN, 0, NAN, 1]))
    assert_identical(grad, torch.tensor([NAN, 0, 0, 0, 2]))


@each("dtype", NARROW)
def test_thresholds_value_is_rounded_to_nearest(target, dtype):
    x = torch.zeros(3, dtype=dtype)
    assert_identical(ours.threshold(x, 1, 0.99999), torch.ones_like(x))


@pytest.mark.kernels
@each("low_half", [0x1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_bfloat16_rounds_to_nearest_even_and_keeps_any_nan(target, low_half):
    high_halves = torch.arange(-0x8000, 0x8000, dtype=torch.int32)
    if target.is_emulated:
        high_halves = high_halves[(high_halves + 2) % 0x80 < 4]
    bias = (high_halves << 16 | low_half).view(torch.float32)
    zeros = torch.zeros_like(bias, dtype=torch.bfloat16)
    assert_identical(ours.identity(zeros, bias=bias), bias.bfloat16())


@each("dtype", NARROW)
def test_threshold_is_not_rounded(target, dtype):
    x = torch.ones(3, dtype=dtype)
    y, grad = with_grads(lambda x: ours.threshold(x, 0.99999, -5), [x], torch.ones(3))
    assert y.tolist() == grad.tolist() == [1, 1, 1]


def test_tiny_inputs_keep_their_relative_accuracy(target):
    x = torch.tensor([1e-6, -1e-8, -1e-40])
    for function in (ours.tanh, ours.elu):
        torch.testing.assert_close(function(x), x, rtol=1e-6, atol=0)


def test_clamp_keeps_nan_and_passes_the_gradient_at_its_limits(target):
    x = torch.tensor([NAN, -2.0, -1.0, 1.0, 2.0])
    for gate in (None, torch.ones(5)):
        y, grad = with_grads(
            lambda x, gate=gate: ours.identity(x, gate=gate, clamp=1), [x], torch.ones(5)
        )
        assert_identical(y, torch.tensor([NAN, -1, -1, 1, 1]))
        assert grad.tolist() == [0, 0, 1, 1, 0]


@pytest.mark.kernels
@each("name", ["sigmoid", "tanh", "elu", "gelu", "gelu_tanh", "silu", "softplus"])
def test_a_result_does_not_depend_on_its_position(target, name):
    x, grad = torch.randn(2, 301 if target.is_emulated else 70001)
    whole = with_grads(CASES[name].ours, [x], grad)
    for part in (slice(0, 1), slice(3, 40), slice(-37, None), slice(1, None)):
        expected = tuple(tensor[part] for tensor in whole)
        assert_identical(with_grads(CASES[name].ours, [x[part]], grad[part]), expected)

"""Tensors large enough for tall tiles, which GPU threads walk down in several batches of loads."""

import pytest
import torch
import torch.nn.functional as F
from support.table import CASES, assert_matches, assert_near, each, formula, grid, keep_of

from fused_act import functional as ours

pytestmark = pytest.mark.kernels
each_width = each("dtype", [torch.float32, torch.bfloat16])


def rows_for(target, width):
    """A few more than fill a whole number of tiles, with at least 8 steps for each thread."""
    elements = 4_500_000 if target.device == "cuda" else 2_200_000  # Enough for a CPU to prefetch.
    return (36_000 if target.is_emulated else elements) // width + 3


@each_width
@each("beyond", [0, 48, 5])
def test_a_lone_activation_with_a_short_last_step_or_pack(target, dtype, beyond):
    x = grid(rows_for(target, 256) * 256 + beyond, dtype=dtype)
    assert_matches(ours.leaky_relu, F.leaky_relu, [x])


CHAINS = {
    "scaled": ("leaky_relu", {"gain": 2.0, "clamp": 3.1}),
    "dropout": ("relu", {"dropout": 0.25}),
    "residual": ("relu", {"residual": None}),
    "smooth": ("silu", {}),
    "gated": ("silu", {"gate": None, "dropout": 0.25}),
}


@each_width
@each("chain, width", [*((name, 512) for name in CHAINS), ("dropout", 264), ("scaled", 37)])
def test_each_kind_of_chain(target, dtype, chain, width):
    name, settings = CHAINS[chain]
    x = grid(rows_for(target, width), width, dtype=dtype)
    operands = [key for key, value in settings.items() if value is None]
    scalars = {key: settings[key] for key in settings.keys() - {*operands, "dropout"}}
    tensors = [x, grid(width), *(grid(*x.shape, dtype=dtype) for _ in operands)]
    grad, p = grid(*x.shape), settings.get("dropout", 0)
    keep = keep_of(x, p)

    def given(others):
        return dict(zip(operands, others, strict=True), **scalars)

    assert_matches(
        lambda x, bias, *others: CASES[name].ours(x, bias=bias, dropout=p, **given(others)),
        lambda x, bias, *others: formula(name, x, bias, keep=keep, **given(others)),
        tensors,
        grad,
    )


@each_width
def test_the_halves_of_a_packed_gate(target, dtype):
    assert_matches(
        lambda x: ours.glu(x, 1, "silu"),
        lambda x: formula("silu", x[:, 320:], gate=x[:, :320]),
        [grid(rows_for(target, 320), 640, dtype=dtype)],
    )


@each_width
@each("training", [True, False])
@each(
    "sample, name, with_residual",
    [((16, 7, 7), "silu", False), ((16, 300), "leaky_relu", True), ((64,), "tanh", False)],
)
@pytest.mark.thinned(2)
def test_each_kind_of_batch_norm(target, dtype, training, sample, name, with_residual):
    x = torch.randn(rows_for(target, torch.Size(sample).numel()), *sample).to(dtype)
    weight, bias, mean = torch.randn(3, sample[0]).unbind()
    # Far from the kink, or a few of millions of elements would round to its other side.
    residual = [(torch.randn(x.shape).sign() * 32).to(dtype)] * with_residual

    def running(dtype):
        return mean.to(dtype, copy=True), torch.ones_like(mean, dtype=dtype)

    def fused(x, weight, bias, residual=None):
        settings = (*running(torch.float32), weight, bias, training)
        return ours.batch_norm_act(x, *settings, activation=name, residual=residual)

    def exact(x, weight, bias, residual=0):
        normalized = F.batch_norm(x, *running(torch.float64), weight, bias, training)
        return CASES[name].theirs(normalized + residual)

    assert_matches(fused, exact, [x, weight, bias, *residual], slack=4)


@each("inner", [1, 49, 1000])
@each("where", ["first", "everywhere in the first row", "last"])
def test_an_outlier_does_not_cost_the_variance_its_digits(target, inner, where):
    x = 1000 + torch.randn(rows_for(target, 8 * inner), 8, inner)
    x[{"first": (0, ..., 0), "last": (-1, ..., -1)}.get(where, 0)] = 1e6
    mean, variance = torch.zeros(2, 8)
    ours.batch_norm_act(x, mean, variance, training=True, momentum=1.0)
    assert_near(mean, x.double().mean((0, 2)))
    assert_near(variance, x.double().var((0, 2)))

"""The fusion keywords, the gated forms, and what each saves."""

import itertools
import random
from functools import partial

import pytest
import torch
from support.table import (
    CASES,
    NARROW,
    assert_identical,
    assert_matches,
    assert_near,
    each,
    each_case,
    each_dtype,
    each_kind,
    formula,
    grid,
    keep_of,
    saved_bytes,
    with_grads,
)

from fused_act import functional as ours
from fused_act import nn
from fused_act._core.extension import saves_operands
from fused_act._core.records import LEARNED, NAMED

KEYWORDS = ("bias", "residual", "gate", "gain", "clamp", "dropout", "skip")
COMBINATIONS = [c for n in range(1, 8) for c in itertools.combinations(KEYWORDS, n)]


def check_combination(name, keywords, dtype, shape=(3, 5, 7), bias_dim=1):
    x = grid(*shape, dtype=dtype)
    operands = {
        "bias": grid(shape[bias_dim], dtype=dtype),
        "residual": grid(*shape, dtype=dtype),
        "gate": grid(*shape, dtype=dtype),
        "skip": grid(*shape, dtype=dtype),
    }
    operands = {key: tensor for key, tensor in operands.items() if key in keywords}
    scalars = {key: value for key, value in (("gain", -1.5), ("clamp", 0.7071)) if key in keywords}
    p = 0.25 * ("dropout" in keywords)
    grad = torch.randn(shape).to(dtype)
    keep = keep_of(x, p) if p else None

    def bound(function, **more):
        return lambda x, *tensors: function(
            x, **dict(zip(operands, tensors, strict=True)), bias_dim=bias_dim, **scalars, **more
        )

    assert_matches(
        bound(CASES[name].ours, dropout=p),
        bound(partial(formula, name), keep=keep),
        [x, *operands.values()],
        grad,
        rounded_slope=CASES[name].saves == "output" and set(keywords) <= {"bias", "residual"},
    )


@each_case
@each_dtype
@pytest.mark.thinned(2)
def test_keywords_in_combination(target, name, dtype):
    combinations = COMBINATIONS
    if target.is_emulated or target.name == "triton":  # Each is a compilation on a GPU.
        combinations = random.Random(f"{name}{dtype}").sample(COMBINATIONS, 1)
    elif dtype != torch.float32 or target.name in ("portable", "torch"):
        combinations = random.Random(f"{name}{dtype}").sample(COMBINATIONS, 12)
    if (target.name, name) == ("torch", "gelu_tanh") and dtype not in NARROW:
        pytest.skip("torch's own op cancels in the negative tail")
    for keywords in combinations:
        check_combination(name, keywords, dtype)


@each_case
def test_all_keywords_at_once(target, name):
    check_combination(name, KEYWORDS, torch.float32)


@each_dtype
@each("shape", [(3, 5, 7), (9, 64, 32)])
def test_bias_dropout_and_skip(target, dtype, shape):
    check_combination("identity", ["bias", "dropout", "skip"], dtype, shape)


def test_a_skip_broadcasts_and_promotes(target):
    x, skip = grid(6, 40, dtype=torch.bfloat16), grid(40)
    y, _, grad_skip = with_grads(lambda x, skip: ours.relu(x, skip=skip), [x, skip], x)
    assert_identical(y, skip + x.relu())
    assert_identical(grad_skip, x.float().sum(0))
    with pytest.raises(RuntimeError, match="float32 result of skip"):
        ours.relu(x, True, skip=skip)
    with pytest.raises(ValueError, match=r"skip of shape \(7,\)"):
        ours.relu(x, skip=grid(7))


@each_kind
def test_a_skip_may_be_the_overwritten_input(target, name):
    def in_place(x):
        y = x * 1
        return getattr(ours, name)(y, inplace=True, skip=y)

    assert_matches(in_place, lambda x: formula(name, x, skip=x), [grid(5, 37)])


@each_kind
def test_a_skip_has_derivatives_of_any_order(target, name):
    x, skip = (grid(2, 3, dtype=torch.float64, offset=1 / 16).requires_grad_() for _ in range(2))
    assert torch.autograd.gradgradcheck(
        lambda x, skip: CASES[name].ours(x, skip=skip) ** 2, (x, skip), fast_mode=True
    )


BIAS_SHAPES = [
    (1, 1),
    (70, 3),
    (2, 50000),
    (67, 257),
    (300, 64),
    (5, 3, 1, 1),
    (9, 3, 7, 7),
    (33, 16, 7, 7),
    (3, 5, 16, 16),
    (9, 3, 17, 19),
    (1, 2, 111, 111),
    (4, 1, 9, 9),
    (1, 3, 32, 64),
    (2, 1, 64, 64),
    (37, 2),
    (1, 300, 33),
    (2, 70, 131),
    (5, 2, 3),
    (2, 3, 4, 5, 6),
]


@each("shape", BIAS_SHAPES)
@each("channels_last", [False, True])
@pytest.mark.thinned(2)
def test_bias_and_its_gradient(target, shape, channels_last):
    if target.is_emulated and shape == (2, 50000):
        shape = (2, 5000)
    x = grid(*shape)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    y, *_ = assert_matches(
        lambda x, bias: ours.leaky_relu(x, bias=bias, bias_dim=1),
        lambda x, bias: formula("leaky_relu", x, bias, 1),
        [x, grid(shape[1])],
    )
    assert y.stride() == x.stride()


@each("bias_dim", [0, 2, -1, -3])
def test_bias_along_any_dimension(target, bias_dim):
    check_combination("silu", ["bias"], torch.float32, (4, 6, 5), bias_dim)


@each("dtype", [torch.bfloat16, torch.float32])
@each("bias_dtype", [torch.float16, torch.float32, torch.float64])
def test_a_bias_does_not_change_the_dtype(target, dtype, bias_dtype):
    x, bias, grad = grid(40, 9, dtype=dtype), grid(9, dtype=bias_dtype), grid(40, 9, dtype=dtype)
    y, _, grad_bias = with_grads(lambda x, bias: ours.relu(x, bias=bias), [x, bias], grad)
    assert (y.dtype, grad_bias.dtype) == (dtype, bias_dtype)
    assert_identical(grad_bias.double(), (grad.double() * (y > 0)).sum(0))


def test_a_strided_bias(target):
    for bias in (grid(18)[::2], grid(1).expand(9)):
        assert_matches(
            lambda x, b: ours.silu(x, bias=b), partial(formula, "silu"), [grid(4, 9), bias]
        )


@pytest.mark.kernels
def test_the_bias_gradient_has_the_same_bits_with_any_thread_count(target):
    x, grad = torch.randn(2, 20 if target.is_emulated else 3000, 5, 49)
    bias, results, threads = torch.randn(5), [], torch.get_num_threads()
    for count in (1, 2, 3):
        torch.set_num_threads(count)
        results.append(with_grads(lambda x, b: ours.gelu(x, bias=b, bias_dim=1), [x, bias], grad))
    torch.set_num_threads(threads)
    assert_identical(results[1:], results[:1] * 2)


@each("role", ["residual", "gate"])
@each("shape", [(), (32,), (5, 1), (1, 5, 32), (3, 1, 1)])
def test_operands_broadcast(target, role, shape):
    assert_matches(
        lambda x, operand: ours.silu(x, **{role: operand}),
        lambda x, operand: formula("silu", x, **{role: operand}),
        [grid(3, 5, 32), grid(*shape)],
    )


@each("role", ["residual", "gate"])
def test_operands_promote_as_in_torch(target, role):
    x = grid(4, 5, dtype=torch.bfloat16)
    for operand in (grid(4, 5), grid(), grid(5).half(), grid(5).long(), grid(4, 5).double()):
        y = ours.relu(x, **{role: operand})
        assert y.dtype == (x + operand).dtype
        assert_near(y, formula("relu", x.double(), **{role: operand.double()}))


@each("dtype", NARROW)
def test_a_chain_rounds_once(target, dtype):
    x, residual, gate = torch.randn(3, 20, 50).to(dtype)
    bias = torch.randn(50)
    y = ours.leaky_relu(x, bias=bias, residual=residual, gate=gate, gain=1.3)
    wide = formula("leaky_relu", x.float(), bias, -1, residual.float(), gate.float(), 1.3)
    assert_identical(y, wide.to(dtype))


@each_dtype
def test_gated_tanh(target, dtype):
    tensors = [grid(5, 41, dtype=dtype), grid(5, 41, dtype=dtype)]
    assert_matches(ours.gated_tanh, lambda a, b: a.tanh() * b.sigmoid(), tensors)


@each("name", ["sigmoid", "relu", "gelu", "silu"])
@each("shape, dim", [((5, 64), -1), ((7, 38), 1), ((9, 6), -1), ((3, 4, 5, 5), 1), ((6, 9), 0)])
def test_glu(target, name, shape, dim):
    def exact(x):
        gate, input = x.chunk(2, dim)
        return formula(name, input, gate=gate)

    for dtype in (torch.float32, torch.bfloat16):
        assert_matches(lambda x: ours.glu(x, dim, name), exact, [grid(*shape, dtype=dtype)])


@pytest.mark.kernels
def test_glu_copies_neither_half(target):
    x = torch.randn(16, 2 * 37, requires_grad=True)
    grad = torch.randn(16, 37)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(ours.glu(x, activation=nn.SiLU()), x, grad)
    events = {event.name for event in profile.events()}
    assert "FusedAct" in events
    assert target.is_emulated or not {"aten::copy_", "aten::cat"} & events


@pytest.mark.only_on("avx2", "triton", "cuda")
@pytest.mark.slow_to_emulate
def test_a_bias_gradient_from_very_many_partial_sums(target):
    x = grid(600_000, 3)
    grad = torch.ones(()).expand_as(x)
    _, _, grad_bias = with_grads(lambda x, b: ours.relu(x, bias=b), [x, torch.zeros(3)], grad)
    assert_identical(grad_bias, (x > 0).sum(0).float())


def test_glu_of_a_cropped_image(target):
    def exact(x):
        gate, input = x[..., 3:].chunk(2, 1)
        return formula("silu", input, gate=gate)

    assert_matches(lambda x: ours.glu(x[..., 3:], 1, "silu"), exact, [grid(2, 4, 3, 20)])


@pytest.mark.kernels
class TestWhatIsSaved:
    def saved(self, name, **keywords):
        x = torch.randn(10, 100, requires_grad=True)
        tensors = {"bias": torch.randn(100), "residual": x * 2, "gate": x * 3}
        keywords = {key: tensors.get(key, value) for key, value in keywords.items()}
        return saved_bytes(lambda: CASES[name].ours(x, **keywords), tensors["bias"])

    @each_case
    def test_alone(self, target, name):
        saved = self.saved(name) - 4 * (name in LEARNED)
        assert saved == {"bit": 125, "nothing": 0}.get(CASES[name].saves, 4000)

    def test_piecewise_linear_chains_save_the_fewest_bits(self, target):
        assert self.saved("relu", bias=1, residual=1, gain=2, clamp=1, dropout=0.1) == 125
        assert self.saved("leaky_relu", bias=1, gain=2) == 125
        assert self.saved("leaky_relu", dropout=0.1, clamp=1) == 250
        assert self.saved("identity", dropout=0.1) == 125
        assert self.saved("identity", bias=1, gain=2) == self.saved("step", dropout=0.1) == 0

    def test_other_chains_save_operands_and_a_dropout_bit(self, target):
        assert self.saved("tanh", bias=1, residual=1) == 4000
        assert self.saved("gelu", bias=1, dropout=0.1) == 4125
        assert self.saved("relu", residual=1, gate=1) == 12000

    @each("name", sorted(NAMED.keys() - {"identity", "step"}))
    def test_convert_knows_when_operands_are_saved(self, target, name):
        for tail in ({}, {"gain": 2}, {"dropout": 0.1}, {"gate": 1}):
            saves_both_addends = self.saved(name, residual=1, **tail) >= 8000
            assert saves_operands(NAMED[name], "gate" in tail, bool(tail)) == saves_both_addends

    @each_kind
    def test_nothing_is_saved_without_grad(self, target, name):
        with torch.no_grad():
            assert self.saved(name, dropout=0.5) == 0


@each("inplace", [False, True])
@each("size, number", [(0.25, 65536.0), (1000.0, 1e-8)])
def test_a_0_dim_operand_is_not_rounded_to_16_bits(target, inplace, size, number):
    x = torch.tensor([size, -size], dtype=torch.float16)
    gate = torch.tensor(number, device="cpu")
    expected = torch.tensor([size * number, 0], dtype=torch.float16)
    assert_identical(ours.relu(x.clone(), inplace, gate=gate), expected)
    far = torch.tensor(-70000.0, device="cpu")
    assert ours.leaky_relu(x, 0.5, inplace, residual=far).isfinite().all()

"""PReLU and Snake, whose parameters are learned for each channel."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.models import assert_same, converted_pair, fusions
from support.recomputing import is_dropped
from support.table import (
    assert_identical,
    assert_matches,
    each,
    each_dtype,
    grid,
    keep_of,
    snake,
    with_grads,
)
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import fused_act
from fused_act import functional as ours

FORMS = {
    "prelu": (ours.prelu, F.prelu, 1),
    "snake": (ours.snake, snake, 1),
    "snake_beta": (ours.snake, snake, 2),
}
each_form = each("form", list(FORMS))


def parameters(form, channels, dtype=torch.float32):
    return [(torch.randint(4, 12, (channels,)) / 8).to(dtype) for _ in range(FORMS[form][2])]


@each_form
@each_dtype
@each("shape, channels_last", [((37, 5), False), ((3, 8, 7, 7), True), ((2, 3, 320), False)])
def test_values_and_gradients(target, form, dtype, shape, channels_last):
    x = grid(*shape, dtype=dtype)
    x = x.to(memory_format=torch.channels_last) if channels_last else x
    wide = torch.promote_types(dtype, torch.float32)
    y, *_ = assert_matches(*FORMS[form][:2], [x, *parameters(form, shape[1], wide)], slack=2)
    assert (y.dtype, y.stride()) == (dtype, x.stride())


@each_form
@each("shape", [(), (5,), (3, 700), (0, 4)])
def test_one_value_serves_every_channel(target, form, shape):
    assert_matches(*FORMS[form][:2], [grid(*shape), *parameters(form, 1)], slack=2)


@each_form
@each("bias_dim", [1, -1])
@each("channels", [1, 4])
@each("with_all", [False, True])
def test_with_the_fusion_keywords(target, form, bias_dim, channels, with_all):
    function, theirs, _ = FORMS[form]
    x, grad = grid(3, 4, 16), torch.randn(3, 4, 16)
    tensors = [x, grid(x.size(bias_dim)), *(grid(3, 4, 16) for _ in range(3 * with_all))]
    learned, keep = parameters(form, channels), keep_of(x, 0.25)

    def fused(x, bias, *rest):
        tail = dict(zip(("residual", "gate", "skip"), rest[: 3 * with_all], strict=False))
        tail |= {"gain": 1.5, "clamp": 2.9, "dropout": 0.25} if with_all else {}
        return function(x, *rest[3 * with_all :], bias=bias, bias_dim=bias_dim, **tail)

    def spelled_out(x, bias, *rest):
        z = (x.movedim(bias_dim, -1) + bias).movedim(-1, bias_dim)
        if not with_all:
            return theirs(z, *rest)
        residual, gate, skip, *learned = rest
        return skip + (1.5 * theirs(z + residual, *learned) * gate).clamp(-2.9, 2.9) * keep

    # A shared parameter's gradient is one sum of all the elements.
    assert_matches(fused, spelled_out, [*tensors, *learned], grad, slack=x.numel() ** 0.5)


@each_form
def test_derivatives_of_both_orders(target, form):
    tensors = [torch.randn(3, 4, 2), torch.randn(4), *parameters(form, 4)]
    tensors = [each.double().requires_grad_() for each in tensors]

    def function(x, bias, *learned):
        return FORMS[form][0](x, *learned, bias=bias, bias_dim=1, gate=x)

    assert gradcheck(function, tensors, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


@each_form
def test_only_a_parameter_needs_its_gradient(target, form):
    x, (*frozen, last) = grid(9, 4), parameters(form, 4)

    def of(function):
        return lambda last: function(x.to(last.dtype), *(p.to(last.dtype) for p in frozen), last)

    assert_matches(*map(of, FORMS[form][:2]), [last], slack=2)


@pytest.mark.kernels
def test_snake_keeps_its_phase_far_out(target):
    reach = 5 if target.name == "portable" else 7  # x86's baseline has no fused multiply-add.
    x = torch.logspace(3, reach, 500)[:, None] * torch.tensor([1, -1])
    x, one = torch.cat((x, torch.full((1, 2), 1e30))), torch.ones(1)
    y, grad, _ = with_grads(ours.snake, [x, one], torch.ones_like(x))
    torch.testing.assert_close(y, snake(x.double(), one.double()).float())
    torch.testing.assert_close(
        grad[:-1], 1 + torch.sin(2 * x[:-1].double()).float(), rtol=0, atol=1e-5
    )


@each_form
def test_bad_parameters_are_refused(form):
    function, x = FORMS[form][0], grid(3, 4)
    with pytest.raises(
        RuntimeError, match=r"one for each of the input's 4 channels; got shape \(3,\)"
    ):
        function(x, *parameters(form, 3))
    with pytest.raises(TypeError, match="must be a tensor, got float"):
        function(x, 0.5)
    with pytest.raises(RuntimeError, match="is on meta, but input is on cpu"):
        function(x, torch.ones(4, device="meta"))


@pytest.mark.only_on("portable", "cuda")
def test_autocast_casts_prelu_as_in_torch(target):
    x, weight = grid(3, 4), parameters("prelu", 4)[0]
    with torch.autocast(target.device, torch.bfloat16):
        assert_identical(ours.prelu(x, weight), F.prelu(x, weight))
        assert ours.prelu(x, weight, residual=x).dtype == torch.bfloat16


@pytest.mark.kernels
@each_form
def test_the_output_is_recomputed(target, form):
    assert is_dropped(FORMS[form][0], torch.randn(40, 6), *parameters(form, 6))


@each(
    "layers, expected",
    [
        (lambda: (nn.Conv1d(4, 4, 1), nn.PReLU(4), nn.Dropout(0.0)), "bias prelu"),
        (lambda: (nn.Conv1d(4, 4, 1), nn.PReLU()), "bias prelu"),
        (lambda: (nn.Linear(5, 5), nn.PReLU(4)), "prelu"),
        (lambda: (nn.BatchNorm1d(4), nn.PReLU(4)), "norm prelu"),
        (lambda: (nn.GroupNorm(2, 4), fused_act.nn.Snake(4)), "norm snake"),
    ],
)
def test_convert(layers, expected):
    model, original = converted_pair(nn.Sequential(*layers()))
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    assert_same(model, original, x)
    assert fusions(model, x) == [expected]


def test_the_snake_module():
    module, x = fused_act.nn.Snake(4), grid(3, 4, 5)
    assert list(module.state_dict()) == ["alpha"]
    assert_matches(module, partial(snake, alpha=torch.ones(4).double()), [x])
    module.beta = nn.Parameter(torch.full((4,), 2.0))
    for form in (module, torch.fx.symbolic_trace(module)):
        torch.testing.assert_close(form(x), snake(x, module.alpha, module.beta))

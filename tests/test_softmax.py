import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.table import (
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


def check(x, dim, grad=None):
    y, _ = assert_matches(
        lambda x: ours.softmax(x, dim), lambda x: x.softmax(dim), [x], grad, rounded_slope=True
    )
    assert y.is_contiguous()


@each_dtype
@each("length", [1, 2, 10, 16, 17, 64, 100, 1031])
def test_rows(target, dtype, length):
    check((torch.randn(7, length) * 3).to(dtype), -1)


@each(
    "shape",
    [
        (70, 3, 2),
        (2, 100, 3),
        (2, 5, 16),
        (3, 21, 49),
        (1, 4, 529),
        (1, 3, 1023),
        (1, 3, 2049),
        (1, 1100, 33),
        (3, 21, 40),
        (2, 150, 8),
        (1, 1000, 32),
    ],
)
@each("dtype", [torch.float32, torch.bfloat16])
def test_inner_dimensions(target, shape, dtype):
    check((torch.randn(shape) * 3).to(dtype), 1)


@pytest.mark.kernels
@each("length", [32768, 50257, 1_000_000])
@each("inner", [1, 2])
def test_long_lines(target, length, inner):
    if target.is_emulated and (length > 50257 or (inner, length) == (2, 50257)):
        pytest.skip("too slow to emulate")
    x = torch.randn(1 if target.is_emulated else 2, length, inner)
    x[0, : length // 2] = -math.inf
    check(x, 1)


def summed_pairwise(x):
    """torch's own softmax loses several bits of a long float64 line's sum."""
    terms = (x - x.detach().amax(1, keepdim=True)).exp()
    return terms / terms.sum(1, keepdim=True)


@pytest.mark.kernels
@each("shape", [(129, 16411), (128, 530, 32)])
@pytest.mark.slow_to_emulate
def test_many_long_lines(target, shape):
    if target.is_emulated and len(shape) == 3:
        pytest.skip("too slow to emulate")
    cases = [(torch.float64, 1), (torch.float32, 2), (torch.bfloat16, 3)]
    for dtype, longer in cases[: 1 if target.is_emulated else None]:
        x = torch.randn(shape[0], shape[1] * longer, *shape[2:], dtype=dtype)
        x[0, : x.size(1) // 2], x[1, 0], x[2, -1] = -math.inf, 30, 30
        assert_matches(lambda x: ours.softmax(x, 1), summed_pairwise, [x], rounded_slope=True)


@each("dtype", NARROW)
@each("shape", [(7, 10), (7, 1031), (3, 21, 64), (3, 5, 9), (1, 40000)])
def test_a_narrow_input_with_a_wide_result(target, dtype, shape):
    x, grad = (torch.randn(shape) * 3).to(dtype), torch.randn(shape)
    y, _ = assert_matches(
        lambda x: ours.softmax(x, 1, torch.float32), lambda x: x.softmax(1), [x], grad, slack=4
    )
    assert y.dtype == torch.float32


def test_any_layout_of_input_and_gradient(target):
    x = torch.randn(6, 20, 5).permute(2, 0, 1)
    for dim in range(-3, 3):
        check(x, dim, torch.randn(20).expand(5, 6, 20))
    check(torch.randn(41)[1:], 0)
    check(torch._neg_view(torch.randn(20)), 0)
    check(torch.randn(()), 0)
    check(torch.randn(0, 3), 1)
    check(torch.randn(3, 0), 1)


@each("length", [3, 40])
@each("dim", [0, 1])
def test_lines_that_are_not_finite(target, length, dim):
    x = torch.randn(18, length) * 1e4
    x[0, 1], x[1, -1], x[2], x[3, 0] = math.nan, math.inf, -math.inf, -math.inf
    x = x if dim == 1 else x.T.contiguous()
    y = ours.softmax(x, dim)
    torch.testing.assert_close(y, x.softmax(dim), equal_nan=True)
    assert y.movedim(dim, 1)[:3].isnan().all()


def test_derivatives(target):
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    for dim in (0, 1):
        assert gradcheck(lambda x, dim=dim: ours.softmax(x, dim), [x], fast_mode=True)
        assert gradgradcheck(lambda x, dim=dim: ours.softmax(x, dim), [x], fast_mode=True)


each_relative = each("name", ["log_softmax", "softmin"])


@pytest.mark.kernels
@each_relative
@each_dtype
@each("shape", [(7, 10), (7, 1031), (3, 21, 40), (2, 100, 3), (1, 40000)])
@pytest.mark.thinned(2)
def test_log_softmax_and_softmin(target, name, dtype, shape):
    x = (torch.randn(shape) * 3).to(dtype)
    function, theirs = (partial(getattr(home, name), dim=1) for home in (ours, F))
    grad = torch.randn(shape).to(dtype)
    y, grad_x = with_grads(function, [x], grad)
    assert_near(y, theirs(x.double()), slack=4)
    # From the rounded output, as torch's is.
    y, grad = y.double(), grad.double()
    if name == "softmin":
        expected = y * ((y * grad).sum(1, keepdim=True) - grad)
    else:
        expected = grad - y.exp() * grad.sum(1, keepdim=True)
    assert_near(grad_x, expected, slack=4, scale=1)


@pytest.mark.kernels
@each_relative
def test_many_long_lines_of_log_softmax_and_softmin(target, name):
    if target.is_emulated:
        pytest.skip("too slow to emulate")
    function, theirs = (partial(getattr(home, name), dim=1) for home in (ours, F))
    assert_matches(function, theirs, [torch.randn(129, 40001)], rounded_slope=True)


@each_relative
@each("dim", [0, 1])
def test_the_special_values_and_derivatives_of_log_softmax_and_softmin(target, name, dim):
    function, theirs = (partial(getattr(home, name), dim=dim) for home in (ours, F))
    x = torch.randn(18, 40) * 1e4
    x[0, 1], x[1, -1], x[2], x[3, 0] = math.nan, math.inf, -math.inf, -math.inf
    x = x if dim == 1 else x.T.contiguous()
    torch.testing.assert_close(function(x), theirs(x), equal_nan=True)
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    assert gradcheck(function, [x], fast_mode=True)
    assert gradgradcheck(function, [x], fast_mode=True)
    assert function(x.half(), dtype=torch.float32).dtype == torch.float32


def test_torchs_arguments(target):
    x = torch.randn(3, 20, requires_grad=True)
    assert ours.softmax(x.half(), 1, dtype=torch.float32).dtype == torch.float32
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert_identical(ours.softmax(x), ours.softmax(x, 1))
    with pytest.raises(IndexError, match="Dimension out of range"):
        ours.softmax(x, 2)
    assert saved_bytes(lambda: ours.softmax(x, 1)) == x.nbytes


@pytest.mark.kernels
@each("name", ["softmax", "log_softmax", "softmin"])
@each("dtype", [torch.float32, torch.bfloat16])
@each("shape", [(2, 21, 5, 7), (2, 3, 17, 33), (3, 70, 2, 3), (5, 9, 1, 2)])
def test_channels_last_operands_give_the_same_bits(target, name, dtype, shape):
    def function(x):
        return getattr(ours, name)(x, 1)

    x, grad = torch.randn(2, *shape, dtype=dtype)
    turned = [each.contiguous(memory_format=torch.channels_last) for each in (x, grad)]
    expected = with_grads(function, [x], grad)
    for operands in ((turned[0], grad), (x, turned[1])):
        actual = with_grads(function, operands[:1], operands[1])
        assert actual[0].is_contiguous()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

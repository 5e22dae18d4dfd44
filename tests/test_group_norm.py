"""Group and instance norm with an activation."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from support.models import assert_same, converted_pair, fusions
from support.recomputing import is_dropped
from support.table import (
    CASES,
    assert_identical,
    assert_matches,
    each,
    each_dtype,
    saved_bytes,
    with_grads,
)
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import fused_act
from fused_act import functional as ours

each_layout = each("channels_last", [False, True])


def sample(shape, channels_last=False, dtype=torch.float32):
    x = (torch.randn(shape) * 2 + torch.randn(*shape[:2], *[1] * (len(shape) - 2))).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def check(x, groups, name="silu", dtype=None, grad=None):
    weight, bias = torch.randn(2, x.size(1), dtype=dtype or x.dtype)
    y, *_ = assert_matches(
        lambda x, weight, bias: ours.group_norm_act(x, groups, weight, bias, activation=name),
        lambda x, weight, bias: CASES[name].theirs(
            F.group_norm(x.contiguous(), groups, weight, bias)
        ),
        [x, weight, bias],
        grad,
        slack=4,
    )
    return y


@each_layout
@each(
    "shape, groups",
    [
        ((5, 12), 3),
        ((3, 6, 7), 2),
        ((2, 32, 16, 16), 8),
        ((3, 10, 7, 9), 10),
        ((1, 40, 5, 5), 1),
        ((2, 1, 17, 19), 1),
        ((2, 4, 3, 4, 33), 2),
        ((2, 16, 70, 64), 4),
    ],
)
@pytest.mark.thinned(2)
def test_shapes(target, shape, groups, channels_last):
    if target.is_emulated and shape[-1] == 64:
        pytest.skip("too slow to emulate")
    x = sample(shape, channels_last)
    assert check(x, groups).stride() == torch.empty_like(x).stride()


@each_layout
@each_dtype
@each("name", ["identity", "silu", "mish"])
@pytest.mark.thinned(2)
def test_dtypes(target, dtype, name, channels_last):
    x = sample((3, 8, 6, 6), channels_last, dtype)
    assert check(x, 2, name, torch.promote_types(dtype, torch.float32)).dtype == dtype


def test_other_layouts_of_input_and_gradient(target):
    x = sample((4, 6, 40))
    check(x[:, :, 3:36], 3)
    check(x.permute(2, 1, 0), 2, "tanh")
    check(sample((4, 6, 5, 8), True), 3, grad=torch.randn(8).expand(4, 6, 5, 8))


@pytest.mark.kernels
def test_a_large_mean_does_not_cancel(target):
    x = sample((2, 4, 300)) + 1e4
    y = ours.group_norm_act(x, 2, activation="identity")
    torch.testing.assert_close(y.double(), F.group_norm(x.double(), 2), rtol=0, atol=1e-5)


@each_layout
@each("affine", [(), ("weight",), ("bias",), ("weight", "bias")])
@pytest.mark.thinned(3)
def test_derivatives_of_both_orders(target, channels_last, affine):
    def function(x, *parameters):
        return ours.group_norm_act(x, 2, **dict(zip(affine, parameters, strict=True)))

    tensors = [sample((2, 4, 3), channels_last), *(torch.randn(4) for _ in affine)]
    tensors = [each.double().requires_grad_() for each in tensors]
    assert gradcheck(function, tensors, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.kernels
@each_layout
def test_it_keeps_only_its_input_and_is_recomputed(target, channels_last):
    x, weight = sample((3, 8, 9, 9), channels_last).requires_grad_(), torch.randn(8)
    assert saved_bytes(lambda: ours.group_norm_act(x, 2)) == x.nbytes + 5 * 3 * 8 * 4
    assert is_dropped(lambda x, weight: ours.group_norm_act(x, 2, weight, weight), x, weight)


@each("backends", [("torch", "auto"), ("auto", "torch")])
def test_a_checkpoint_may_be_recomputed_on_another_back_end(backends):
    def function(x, weight):
        return ours.group_norm_act(x, 2, weight, weight).sin()

    leaves = [sample((3, 4, 5), True).requires_grad_(), torch.randn(4, requires_grad=True)]
    with fused_act.backend(backends[0]):
        y = checkpoint(function, *leaves, use_reentrant=False)
    with fused_act.backend(backends[1]):
        actual = torch.autograd.grad(y.sum(), leaves)
    torch.testing.assert_close(actual, torch.autograd.grad(function(*leaves).sum(), leaves))


@each_layout
def test_the_bits_do_not_depend_on_the_thread_count(channels_last):
    tensors, threads = (
        [sample((5, 32, 40, 40), channels_last), torch.randn(32)],
        torch.get_num_threads(),
    )
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(with_grads(lambda x, w: ours.group_norm_act(x, 4, w), tensors, tensors[0]))
    torch.set_num_threads(threads)
    assert_identical(*results)


def test_bad_calls_get_torchs_errors():
    x = sample((2, 4, 3))
    with pytest.raises(RuntimeError, match="divisible by num_groups"):
        ours.group_norm_act(x, 3)
    with pytest.raises(RuntimeError, match="Expected weight to be a vector"):
        ours.group_norm_act(x, 2, torch.ones(3))
    with pytest.raises(ValueError, match="more than 1 value"):
        ours.group_norm_act(torch.ones(1, 4), 4)
    assert ours.group_norm_act(x[:0], 2).shape == (0, 4, 3)


def test_the_module_has_torchs_state_dict():
    theirs, module = (
        nn.GroupNorm(2, 4, 0.1),
        fused_act.nn.GroupNormAct(2, 4, 0.1, activation="relu"),
    )
    nn.init.normal_(theirs.weight)
    module.load_state_dict(theirs.state_dict())
    x = sample((3, 4, 5))
    for form in (module, torch.fx.symbolic_trace(module)):
        torch.testing.assert_close(form(x), theirs(x).relu())


@each_layout
@each(
    "norm, is_fused",
    [
        (lambda: nn.GroupNorm(2, 4), (True, True)),
        (lambda: nn.InstanceNorm2d(4, affine=True), (True, False)),
        (lambda: nn.InstanceNorm2d(4, track_running_stats=True), (False, False)),
    ],
)
def test_convert(norm, is_fused, channels_last):
    model, original = converted_pair(
        nn.Sequential(nn.Conv2d(4, 4, 1), norm(), nn.LeakyReLU(0.2, True))
    )
    x = sample((3, 4, 5, 6), channels_last, torch.float64)
    assert_same(model, original, x)
    assert fusions(model, x) == ["norm " * is_fused[channels_last] + "leaky_relu"]


@each("mode, expected", [("default", "norm silu"), ("scale_shift", "silu")])
def test_convert_follows_the_branches_of_a_diffusion_block(mode, expected):
    block = ResnetBlock2D(in_channels=8, temb_channels=4, groups=2, time_embedding_norm=mode)
    model, original = converted_pair(block)
    inputs = sample((2, 8, 5, 5), dtype=torch.float64), torch.randn(2, 4, dtype=torch.float64)
    assert_same(model, original, *inputs)
    assert fusions(model, *inputs) == ["norm silu", "silu", expected]


@pytest.mark.default_sizes
@pytest.mark.only_on("avx2", "cuda")
@each("is_a_slice", [False, True])
def test_small_planes_are_left_to_torchs_norm(target, is_a_slice):
    x = torch.randn(4, 8, 24, 24, requires_grad=True)
    small = x[..., :8, :8] if is_a_slice else x[..., :8, :8].contiguous()
    with fused_act.backend("auto"):
        assert ours.group_norm_act(x, 2).grad_fn.name() == "FusedNormActBackward"
        y = ours.group_norm_act(small, 2)
    assert y.grad_fn.name() != "FusedNormActBackward"
    torch.testing.assert_close(y, F.silu(F.group_norm(small, 2)))


@pytest.mark.default_sizes
@each("dtype", [torch.float32, torch.float64])
@each("shape", [(400, 96), (150, 48, 5)])
def test_tiny_planes_are_normalised_as_whole_groups(shape, dtype):
    x = sample(shape, dtype=dtype)
    assert ours.group_norm_act(x.requires_grad_(), 3).grad_fn.name() == "FusedNormActBackward"
    weight, bias, grad = *torch.randn(2, shape[1]).to(dtype), torch.randn(shape).to(dtype)

    def torchs(x, *affine):
        return F.silu(F.group_norm(x, 3, *affine))

    tensors = [x, weight, bias]
    exact = with_grads(torchs, [tensor.double() for tensor in tensors], grad)
    actual = with_grads(lambda x, *affine: ours.group_norm_act(x, 3, *affine), tensors, grad)
    for got, expected in zip(actual, exact, strict=True):
        assert (got - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()
    with pytest.raises(RuntimeError, match="Expected weight to be a vector"):
        ours.group_norm_act(x, 3, weight[1:])


@pytest.mark.default_sizes
def test_tiny_planes_in_fp16_do_not_overflow_between_the_norm_and_its_weight():
    x, weight = torch.randn(512, 64).half() * 8, torch.full((64,), 4.0).half()
    grad = F.one_hot(x.argmax(1), 64) * 20000.0
    actual, expected = (
        with_grads(function, [x], grad)[1]
        for function in (
            lambda x: ours.group_norm_act(x, 4, weight, activation="relu"),
            lambda x: F.group_norm(x, 4, weight).relu(),
        )
    )
    assert expected.isfinite().all()
    assert_identical(actual, expected)


@pytest.mark.default_sizes
def test_tiny_planes_have_torchs_higher_derivatives():
    def third_derivative(norm):
        y = norm(x, 3, weight, weight)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y

    x = sample((400, 96), dtype=torch.float64).requires_grad_()
    weight = torch.randn(96, dtype=torch.float64)
    expected = third_derivative(lambda *args: F.silu(F.group_norm(*args)))
    torch.testing.assert_close(third_derivative(ours.group_norm_act), expected)

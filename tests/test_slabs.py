"""Norms that a CPU takes through all their steps a few channels at a time."""

import pytest
import torch
import torch.nn.functional as F
from support.table import CASES, assert_identical, assert_matches, assert_near, each, with_grads

from fused_act import functional as ours

pytestmark = pytest.mark.only_on("portable", "avx2", "avx512")

BATCH_SHAPES = [
    (4, 72, 7, 7),  # The last slab is short, and ends inside a pack.
    (3, 50, 14, 14),
    (5, 37, 6, 6),  # A row is no whole number of mask bytes.
    (1, 33, 27, 27),
    (2, 17, 136, 128),  # A plane is wider than a tile.
    (9, 64, 64, 64),  # A slab is taller than one.
]
GROUP_SHAPES = [((3, 30, 13, 13), 10), ((6, 64, 16, 16), 32), ((2, 32, 96, 96), 16)]
GRADIENTS = {
    "dense": torch.randn,
    "expanded": lambda shape: torch.randn(()).expand(shape),
    "by channel": lambda shape: torch.randn(*shape[:2], 1, 1).expand(shape),
    "from a cat": lambda shape: torch.randn(shape[0], shape[1] + 3, *shape[2:])[:, 3:],
    "cropped": lambda shape: torch.randn(*shape[:3], shape[3] + 2)[..., 1:-1],
}


def sample(shape):
    """No two channels have the same statistics."""
    spread, mean = torch.rand(2, *shape[:2], 1, 1) * 3 + 0.5
    return torch.randn(shape) * spread + mean


def check_batch_norm(shape, name, grad, dtype=torch.float32):
    weight, bias = torch.randn(2, shape[1]).unbind()
    running, exact_running = torch.ones(2, shape[1]), torch.ones(2, shape[1]).double()
    # Far from the kink, or a few elements would round to its other side.
    residual = [(torch.randn(shape).sign() * 32).to(dtype)] * (name != "silu")

    def fused(x, weight, bias, residual=None):
        settings = (*running, weight, bias, True)
        return ours.batch_norm_act(x, *settings, activation=name, residual=residual)

    def exact(x, weight, bias, residual=0):
        return CASES[name].theirs(F.batch_norm(x, *exact_running, weight, bias, True) + residual)

    tensors = [sample(shape).to(dtype), weight, bias, *residual]
    assert_matches(fused, exact, tensors, grad.to(dtype), slack=4)
    assert_near(running, exact_running)


@each("shape", BATCH_SHAPES)
@each("name", ["relu", "silu"])
def test_batch_norm(target, shape, name):
    check_batch_norm(shape, name, torch.randn(shape))


@each("dtype", [torch.bfloat16, torch.float16])
def test_batch_norm_in_16_bits(target, dtype):
    check_batch_norm(BATCH_SHAPES[0], "leaky_relu", torch.randn(BATCH_SHAPES[0]), dtype)


@each("kind", list(GRADIENTS)[1:])
@each("shape", [(4, 72, 7, 7), (3, 20, 48, 48)])
def test_batch_norm_with_a_strided_gradient(target, shape, kind):
    check_batch_norm(shape, "relu", GRADIENTS[kind](shape))


def grouped(groups):
    return lambda x, weight, bias: ours.group_norm_act(x, groups, weight, bias)


@each("shape, groups", GROUP_SHAPES)
@each("layout", [torch.contiguous_format, torch.channels_last])
def test_group_norm(target, shape, groups, layout):
    assert_matches(
        grouped(groups),
        lambda x, weight, bias: F.silu(F.group_norm(x.contiguous(), groups, weight, bias)),
        [sample(shape).contiguous(memory_format=layout), *torch.randn(2, shape[1])],
        slack=4,
    )


@each("layout", [torch.contiguous_format, torch.channels_last])
@each("norm", [grouped(32), lambda x, *affine: ours.batch_norm_act(x, None, None, *affine, True)])
def test_the_bits_do_not_depend_on_the_thread_count(target, request, norm, layout):
    """Six channels_last samples are slabs for three threads, and not for four."""
    x, grad = (sample((6, 64, 24, 24)).contiguous(memory_format=layout) for _ in range(2))
    tensors, threads, results = [x, *torch.randn(2, 64)], torch.get_num_threads(), []
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    for count in (3, 4):
        torch.set_num_threads(count)
        results.append(with_grads(norm, tensors, grad))
    assert_identical(*results)

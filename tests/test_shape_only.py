"""An input that backward reads only the shape of is not kept."""

import subprocess
import sys

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
import torchvision
from support.recomputing import Calls, assert_exact, gradients, twins
from support.table import assert_identical, each
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fused_act._core.timing import kept_bytes, peak_bytes
from fused_act._recomputation import shapes


def frozen(layer):
    layer.weight.requires_grad_(False)
    return layer


def layers_for(n):
    def layer(name, *args, **options):
        return lambda: getattr(nn, f"{name}{n}d")(*args, **options)

    def convolution(**options):
        return lambda: frozen(layer("Conv", 4, 4, 3, **options)())

    return {
        "max": layer("MaxPool", 3, 2, 1),
        "max_with_indices": layer("MaxPool", 2, return_indices=True),
        "average": layer("AvgPool", 2),
        **({"adaptive": layer("AdaptiveAvgPool", 4)} if n > 1 else {}),
        "reflection": layer("ReflectionPad", 2),
        "replication": layer("ReplicationPad", 2),
        "convolution": convolution(),
        "depthwise": convolution(groups=4, bias=False),
        "dilated": convolution(dilation=2, padding="same"),
        "reflected": convolution(stride=2, padding=1, padding_mode="reflect"),
    }


LAYERS = {f"{name}_{n}d": (n, make) for n in (1, 2, 3) for name, make in layers_for(n).items()}


def after_a_product(layer, storages=None):
    def function(layer, x):
        y = x.cumsum(1).sin()  # No recipe makes it.
        if storages is not None:
            storages.append(StorageWeakRef(y.untyped_storage()))
        output = layer(y)
        return (output[0] if isinstance(output, tuple) else output).square()

    return twins(Calls(function, layer))


@pytest.fixture
def poisoned(monkeypatch):
    """A kernel that read the blank would give NaN."""
    blank = shapes._blank
    monkeypatch.setattr(shapes, "_blank", lambda *args: torch.full_like(blank(*args), torch.nan))


@pytest.mark.only_on("portable", "cuda")
@each("name", list(LAYERS))
@each("dtype", [torch.float32, torch.float64])
def test_the_input_is_freed_from_the_first_call(target, poisoned, name, dtype):
    dimensions, make = LAYERS[name]
    storages, x = [], torch.randn(2, 4, *[7] * dimensions, dtype=dtype)
    pair = after_a_product(make().to(dtype), storages)
    _outputs = [model(x.requires_grad_()) for model in pair]
    assert [storage.expired() for storage in storages] == [True, False]
    if target.device == "cuda":  # There torch's own backward adds in no fixed order.
        torch.testing.assert_close(*(gradients(model, x) for model in pair))
    else:
        assert_exact(pair, x)


@each("name", [name for name in LAYERS if name.endswith("2d")])
def test_layout_autocast_and_double_backward(poisoned, name):
    layer = LAYERS[name][1]()
    x = torch.randn(2, 4, 7, 7).contiguous(memory_format=torch.channels_last)
    pair = twins(Calls(lambda layer, x: layer(x.sin())[0].square(), layer))

    def derivatives(model):
        leaf = x.detach().requires_grad_()
        with torch.autocast("cpu"):
            loss = model(leaf).sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        return first, first.stride(), *torch.autograd.grad(first.square().sum(), leaf)

    assert_identical(*map(derivatives, pair))


def test_a_convolution_that_is_thawed_keeps_its_input(poisoned):
    pair, x = after_a_product(frozen(nn.Conv2d(4, 4, 3))), torch.randn(2, 4, 7, 7)
    assert_exact(pair, x)
    assert_exact([model.requires_grad_() for model in pair], x)


def test_another_reader_gets_the_values(poisoned):
    def function(pool, x):
        y = x.cumsum(1)
        return pool(y).sum() + y.sin().sum() + pool(y).sum()

    assert_exact(twins(Calls(function, nn.MaxPool2d(2))), torch.randn(2, 4, 8, 8))


def test_a_write_to_the_input_gets_autograds_error():
    def function(x):
        y = x.cumsum(1)
        return F.max_pool2d(y, 2).sum() + y.add_(1).sum()

    for model in twins(Calls(function)):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(model, torch.randn(2, 4, 8, 8))


def test_a_tangent_may_be_trained_where_its_weight_is_frozen(poisoned):
    def function(conv, x, tangent):
        with forward_ad.dual_level():
            weight = forward_ad.make_dual(conv.weight, tangent)
            y = F.max_pool2d(conv._conv_forward(x.cumsum(1), weight, None), 2)
            return forward_ad.unpack_dual(y).tangent

    pair = twins(Calls(function, frozen(nn.Conv2d(4, 4, 3))))
    assert_exact(pair, torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3))


def test_a_mode_that_runs_other_ops_gets_the_values(poisoned):
    class Squares(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is F.conv2d:
                args = (args[0] * args[0], *args[1:])
            return function(*args, **kwargs or {})

    pair = after_a_product(frozen(nn.Conv2d(4, 4, 3)))
    with Squares():
        assert_exact(pair, torch.randn(2, 4, 7, 7))


def test_a_patched_function_gets_the_values(poisoned, monkeypatch):
    monkeypatch.setattr(F, "avg_pool2d", lambda x, *settings: x.sin())
    assert_exact(after_a_product(nn.AvgPool2d(2)), torch.randn(2, 4, 8, 8))


PATCHED_FIRST = """
import functools, torch, torch.nn.functional as F
def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
F.pad, F.conv2d, F.layer_norm = map(wrapped, (F.pad, F.conv2d, F.layer_norm))
F.group_norm, F.dropout = functools.partial(F.group_norm), functools.partial(F.dropout)
torch.nn.Conv2d._conv_forward = lambda self, x, w, b: F.conv2d(x, w, b)
import fused_act
model = torch.nn.Sequential(*(torch.nn.Conv2d(4, 4, 1) for _ in range(2)), torch.nn.Tanh())
x = torch.randn(4, 4, 32, 32, dtype=torch.float64)
def gradients():
    return torch.autograd.grad(model.double()(x).sum(), model.parameters())
expected = gradients()
fused_act.convert(model)
torch.testing.assert_close(gradients(), expected)
"""


def test_a_patch_from_before_the_import_is_not_taken_for_torchs_function():
    subprocess.run([sys.executable, "-c", PATCHED_FIRST], check=True)


def test_a_gradient_inside_forward_lends_no_blank_to_a_recipe(poisoned):
    def function(energy, x):
        h = x.cumsum(1)
        (force,) = torch.autograd.grad(energy(h).sin().sum(), h, create_graph=True)
        return (h - force * force).sin()

    pair, x = twins(Calls(function, nn.Conv2d(4, 4, 1))), torch.randn(2, 4, 8, 8)
    assert_exact(pair, x)
    assert_exact([model.requires_grad_(False) for model in pair], x)


@each("trainable", [0, 1])
@each("is_penalty", [False, True])
def test_a_step_peaks_no_higher(trainable, is_penalty):
    def function(*layers_and_x):
        *layers, x = layers_and_x
        for _ in range(3):
            x = sum(layer(x) for layer in layers)
        return x

    def step(model):
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=is_penalty)
        if is_penalty:
            torch.autograd.grad(gradient.sum(), x)

    x = torch.randn(2, 4, 32, 32, requires_grad=True)
    layers = [nn.Conv2d(4, 4, 1, bias=False).requires_grad_(i < trainable) for i in range(4)]
    pair = twins(Calls(function, *layers))
    step(pair[0])
    ours, theirs = (peak_bytes(lambda m=m: step(m), x.device) for m in pair)
    assert ours <= theirs


def test_an_unknown_node_is_refused_the_blank(monkeypatch):
    monkeypatch.setattr(shapes, "_NODES", frozenset())
    with pytest.raises(RuntimeError, match="kept only the shape"):
        gradients(after_a_product(nn.MaxPool2d(2))[0], torch.randn(2, 4, 8, 8))


def test_the_graph_shows_no_made_up_values():
    model = twins(Calls(lambda x: F.max_pool2d(x.cumsum(1), 2)))[0]
    shown = model(torch.randn(2, 4, 8, 8, requires_grad=True)).grad_fn._saved_self
    assert shown.shape == (2, 4, 8, 8)
    assert shown.isnan().all()


def test_a_perceptual_loss_keeps_only_masks_and_indices():
    eager = torchvision.models.vgg11().features[:11].requires_grad_(False)
    pair, x = twins(eager), torch.randn(2, 3, 64, 64, requires_grad=True)
    assert_exact(pair, x)
    ours, theirs = (kept_bytes(lambda m=m: m(x).sum(), x.device) for m in (pair[0], eager))
    assert ours < theirs / 8

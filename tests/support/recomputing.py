"""Helpers for seeing what a converted model keeps."""

import copy
import gc
import warnings

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fused_act

from .table import assert_identical


class Calls(nn.Module):
    """Runs a function whose source `convert` does not see. It is given the layers, then `x`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args):
        return self.function(*self.layers, *args)


def twins(model):
    """With recomputation, and without."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found nothing to fuse")
        return [fused_act.convert(copy.deepcopy(model), recompute=on) for on in (True, False)]


def gradients(model, *args, **options):
    torch.manual_seed(1)
    leaves = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    output = model(*leaves)
    wanted = [each for each in (*leaves, *model.parameters()) if each.requires_grad]
    return output, torch.autograd.grad(
        output, wanted, torch.randn_like(output), materialize_grads=True, **options
    )


def assert_exact(pair, *args):
    """In the first call, which checks its recipes, and in a later one."""
    for _ in range(2):
        assert_identical(*((*gradients(each, *args), list(each.buffers())) for each in pair))


def is_dropped(make, *args, layers=()):
    """Whether the result of `make` is freed though a product saves it, with the same gradients."""
    storages = []

    def function(*given):
        y = make(*given)
        storages.append(StorageWeakRef(y.untyped_storage()))
        return y * torch.ones_like(y, requires_grad=True)

    pair = twins(Calls(function, *layers))
    assert_exact(pair, *args)
    storages.clear()
    leaves = [arg.detach().requires_grad_() for arg in args]
    gc.disable()
    try:
        _outputs = [model(*leaves) for model in pair]
    finally:
        gc.enable()
    assert not storages[1].expired()
    return storages[0].expired()

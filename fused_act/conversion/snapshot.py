"""Undoes what a trial call did to a model."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .operations import LAYERS


@contextlib.contextmanager
def state_restored(model: nn.Module) -> Iterator[None]:
    """Attributes, tensors and random generators.

    The parameters of Linear and convolution layers are most of a model, and are not copied.
    """
    with contextlib.ExitStack() as undo:
        gpus = {t.device.index for t in (*model.parameters(), *model.buffers()) if t.is_cuda}
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        for module in model.modules():
            parameters = () if type(module) in LAYERS else module.parameters(recurse=False)
            attributes = vars(module)
            for value in (
                attributes,
                *attributes.values(),
                *module.buffers(recurse=False),
                *parameters,
            ):
                if isinstance(value, Tensor):
                    undo.callback(_restore_tensor, value, value.detach().clone())
                elif isinstance(value, torch.Generator):
                    undo.callback(value.set_state, value.get_state())
                elif isinstance(value, (list, dict, set)):
                    undo.callback(_restore_container, value, value.copy())
        yield


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    """Through `data`, so that a pending backward stays valid."""
    if tensor.is_meta or tensor.layout != torch.strided:
        return
    if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
        tensor.data = saved
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)


def _restore_container(container: Any, saved: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(saved)

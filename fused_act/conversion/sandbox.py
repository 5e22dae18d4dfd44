"""A copy of a model and of its example inputs, to run in their place."""

import contextlib
import copy
import functools
import random
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.internals import tree_leaves, tree_map_only
from .analysis import source


class CannotCopy(Exception):
    pass


class _CopiesAnyTensor(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history, as a cached result or an input may."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_()
        return function(*args, **kwargs or {})


class Sandbox:
    def __init__(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        try:
            with torch.inference_mode(False), _CopiesAnyTensor():
                self.model, self.args, self.kwargs = copy.deepcopy((model, args, kwargs))
        except Exception as error:  # The model's own objects may raise anything.
            raise CannotCopy(f"the model or its inputs cannot be copied: {error!r}") from None
        originals = {id(each) for each in (*model.modules(), *model.parameters(), *model.buffers())}
        for module in self.model.modules():
            if id(module) in originals or _reaches(vars(module), originals, depth=5):
                raise CannotCopy(f"a copy of {type(module).__name__} would still run the original")

    def forward(self, model: nn.Module | None = None) -> list[Tensor]:
        """Every tensor that a call returns, or leaves in an argument. Each call gets new ones."""
        with _CopiesAnyTensor():
            args, kwargs = copy.deepcopy((self.args, self.kwargs))
        self.leaves = [
            t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.requires_grad
        ]
        args, kwargs = tree_map_only(
            Tensor, lambda t: t.clone() if t.requires_grad else t, (args, kwargs)
        )
        found = tree_leaves(((model or self.model)(*args, **kwargs), args, kwargs))
        return [leaf for leaf in found if isinstance(leaf, Tensor)]

    def backward(self, outputs: list[Tensor]) -> list[Tensor]:
        """The gradients of a fixed, uneven sum of the outputs."""
        outputs = [y for y in outputs if y.grad_fn is not None and y.layout == torch.strided]
        leaves = [*self.leaves, *(p for p in self.model.parameters() if p.requires_grad)]
        if not (outputs and leaves):
            return []
        for leaf in leaves:
            leaf.grad = None
        # A reentrant checkpoint refuses `inputs`, which otherwise protects tensors held elsewhere.
        inputs = None if _is_reentrant(outputs) else leaves
        torch.autograd.backward(outputs, [uneven_like(y) for y in outputs], inputs=inputs)
        return [leaf.grad for leaf in leaves if leaf.grad is not None]


def uneven_like(tensor: Tensor) -> Tensor:
    ramp = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    return (ramp % 7 - 2).to(tensor.dtype)


def _is_reentrant(outputs: list[Tensor]) -> bool:
    nodes: list[Any] = [y.grad_fn for y in outputs]
    seen = set(nodes)
    for node in nodes:
        fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        nodes.extend(fresh)
        seen |= fresh
    return any("Checkpoint" in node.name() for node in nodes)


def _reaches(value: Any, originals: set[int], depth: int) -> bool:
    """Functions are not copied, and a closure may hold the model that it was made for."""
    if id(value) in originals:
        return True
    if isinstance(value, FunctionType):
        held: Any = [*source.enclosed(value).values(), *(value.__defaults__ or ())]
    elif isinstance(value, MethodType):
        held = [value.__self__, value.__func__]
    elif isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    else:
        held = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return depth > 0 and any(_reaches(each, originals, depth - 1) for each in held)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """That of torch on the CPU and on any GPU in use, of Python, and of NumPy."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield

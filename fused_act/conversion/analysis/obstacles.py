"""Which of a model's modules can be given a subclass without harm."""

import ast
import functools
from collections.abc import Iterator
from types import FunctionType

import torch
from torch import nn

from ..converted import Converted, original_class
from ..operations import operation_of
from . import source
from .names import Names
from .routines import is_activation, methods

_OUR_MODULES = ("fused_act.nn", "fused_act.stylegan")
_WRAPPERS = ("torch.nn.parallel", "torch.distributed", "torch._dynamo")


def parents(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """The modules that may call activations, by path, each with any reason to leave it alone."""
    tested = {
        kind: f"{owner.__name__}.{name}() tests for the exact type {kind.__name__}"
        for owner in dict.fromkeys(map(original_class, model.modules()))
        for name, function in methods(owner).items()
        for kind in _exact_types(source.decorations(function, name)[-1])
    }
    for path, module in model.named_modules():
        home = type(module).__module__
        is_block = (home.startswith("torch.nn.") and not module._modules) or home in _OUR_MODULES
        if not (is_block or operation_of(module) or is_activation(module)):
            yield path, module, tested.get(original_class(module)) or _obstacle(module)


def entrances(model: nn.Module, callers: set[nn.Module], levels: int = 2) -> Iterator[nn.Module]:
    """Where recomputation starts: the model, and its main parts, which users also call alone.

    `callers` can be given a subclass. One that only holds or wraps others is passed through.
    """
    is_entrance = model in callers and not type(model).__module__.startswith(_WRAPPERS)
    if is_entrance:
        forward = original_class(model).forward  # type: ignore[attr-defined]
        is_entrance = isinstance(forward, FunctionType) and forward is not nn.Module.forward
    if is_entrance:
        yield model
    if levels > is_entrance:
        for child in model.children():
            if child._modules:
                yield from entrances(child, callers, levels - is_entrance)


def _obstacle(module: nn.Module) -> str | None:
    kind = original_class(module)
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return f"{kind.__name__} runs a recorded graph"
    if kind.__module__.startswith("torch.ao."):
        return f"quantization knows {kind.__name__} by its exact type"
    for name in ("__reduce__", "__reduce_ex__"):
        if getattr(kind, name) not in (getattr(nn.Module, name), getattr(Converted, name)):
            return f"{kind.__name__} has its own {name}, which would not carry a conversion"
    return None


@functools.lru_cache(maxsize=1 << 14)
def _exact_types(function: FunctionType) -> tuple[type, ...]:
    """The classes in comparisons such as `type(m) is Block`, which torchvision's fuse_model has."""
    if not {"type", "__class__"} & source.names_in(function.__code__):
        return ()
    try:
        text = source.read(function)
    except source.Unreadable:
        return ()
    names = Names(text.flow.function, source.namespace(function, {}))
    found: list[object] = []
    for node in text.nodes:
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        if any(map(_is_a_type_query, sides)):
            for side in sides:
                for value in map(names.resolve, getattr(side, "elts", [side])):
                    found += value if type(value) in (tuple, list, set, dict) else [value]
    return tuple(kind for kind in found if isinstance(kind, type))


def _is_a_type_query(expression: ast.expr) -> bool:
    if isinstance(expression, ast.Call):
        return getattr(expression.func, "id", None) == "type"
    return getattr(expression, "attr", None) == "__class__"

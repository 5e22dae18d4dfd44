"""`convert` and `revert`."""

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .. import extension
from . import verification
from .converted import Converted, attach, conversion_of, original_class, plan
from .operations import operation_of
from .routines import is_activation

Model = TypeVar("Model", bound=nn.Module)

_OUR_MODULES = ("fused_act.nn", "fused_act.stylegan")


def convert(model: Model, /, *example_inputs: Any, **example_keywords: Any) -> Model:
    """Fuses the model's activations with their neighbours, in place, and returns the model.

    The model is never run. With example inputs a copy of it is, forward and backward, and any site
    that does not reproduce `model(*example_inputs, **example_keywords)` is left to torch.
    """
    require_module(model)
    callers = {path: module for path, module in parents(model) if not obstacle(module)}
    plans = {path: plan(module, refusals(module)) for path, module in callers.items()}
    fusible = [path for path, conversion in plans.items() if conversion.programs]
    if fusible and extension.native and (example_inputs or example_keywords):
        refused, unchecked = verification.objections(
            model, example_inputs, example_keywords, fusible
        )
        for path in fusible:
            module = callers[path]
            plans[path] = plan(module, refusals(module) | refused.get(path, {}), unchecked)
    if extension.native is None:
        extension.warn_once()
    elif not any(conversion.programs for conversion in plans.values()):
        message = f"found nothing to fuse in {type(model).__name__}; fused_act.explain says why"
        warnings.warn(f"fused_act.convert {message}", stacklevel=2)
    for path, conversion in plans.items():
        attach(callers[path], conversion)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    require_module(model)
    for module in model.modules():
        attach(module, None)
    return model


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def refusals(module: nn.Module) -> dict[str, str]:
    conversion = conversion_of(module)
    return dict(conversion.refused) if conversion else {}


def parents(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that may call activations, which leaves out the building blocks themselves."""
    for path, module in model.named_modules():
        home = type(module).__module__
        is_block = (home.startswith("torch.nn.") and not module._modules) or home in _OUR_MODULES
        if not (is_block or operation_of(module) or is_activation(module)):
            yield path, module


def obstacle(module: nn.Module) -> str | None:
    kind = original_class(module)
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return f"{kind.__name__} runs a recorded graph"
    if kind.__module__.startswith("torch.ao."):
        return f"quantization knows {kind.__name__} by its exact type"
    for name in ("__reduce__", "__reduce_ex__"):
        if getattr(kind, name) not in (getattr(nn.Module, name), getattr(Converted, name)):
            return f"{kind.__name__} has its own {name}, which would not carry a conversion"
    return None

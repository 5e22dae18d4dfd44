"""`convert` and `revert`."""

import warnings
from typing import Any, TypeVar

from torch import nn

from .. import extension
from . import verification
from .converted import Conversion, attach, plan, refusals
from .obstacles import entrances, parents

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model, /, *example_inputs: Any, recompute: bool = True, **example_keywords: Any
) -> Model:
    """Fuses the model's activations with their neighbours, in place, and returns the model.

    With `recompute`, backward computes the outputs of activations, norms and other cheap steps
    again, so that forward need not keep them.

    The model is never run. With example inputs a copy of it is, forward and backward, and any site
    that does not reproduce `model(*example_inputs, **example_keywords)` is left to torch.
    """
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}")
    require_module(model)
    callers = {path: module for path, module, obstacle in parents(model) if not obstacle}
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
    attach_all(model, callers, plans, recompute)
    return model


def attach_all(
    model: nn.Module, callers: dict[str, nn.Module], plans: dict[str, Conversion], recompute: bool
) -> None:
    scoped = set(entrances(model, set(callers.values()))) if recompute else set()
    for path, conversion in plans.items():
        attach(callers[path], conversion._replace(recomputes=callers[path] in scoped))


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    require_module(model)
    for module in model.modules():
        attach(module, None)
    return model


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")

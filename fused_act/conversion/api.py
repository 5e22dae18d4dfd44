"""`convert` and `revert`."""

import warnings
from typing import Any

from torch import nn

from .._core import extension
from . import verification
from .analysis.obstacles import entrances, parents
from .converted import Conversion, attach, plan, refusals


def convert[Model: nn.Module](
    model: Model, /, *example_inputs: Any, recompute: bool = True, **example_keywords: Any
) -> Model:
    """Fuses the model's activations with their neighbours, in place, and returns the model.

    Args:
        model: it is never run.
        example_inputs, example_keywords: if given, a copy of the model is run on them, forward and
            backward, and any site that does not reproduce its results is left to torch.
        recompute: whether backward computes the outputs of activations, norms and other cheap steps
            again, so that forward need not keep them.
    """
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}")
    require_module(model)
    callers = {path: module for path, module, obstacle in parents(model) if not obstacle}
    plans = plan_all(model, callers, recompute)
    changed = {path: plan.recomputes for path, plan in plans.items() if plan.changes_a_method}
    if changed and (example_inputs or example_keywords):
        checked = verification.objections(model, example_inputs, example_keywords, changed)
        plans = plan_all(model, callers, recompute, *checked)
    if extension.native is None:
        extension.warn_once()
    elif not any(conversion.programs for conversion in plans.values()):
        rest = ", and only recomputes" * any(conversion.recomputes for conversion in plans.values())
        message = f"found nothing to fuse in {type(model).__name__}{rest}"
        warnings.warn(f"fused_act.convert {message}; fused_act.explain says why", stacklevel=2)
    for path, conversion in plans.items():
        attach(callers[path], conversion)
    return model


def plan_all(
    model: nn.Module,
    callers: dict[str, nn.Module],
    recompute: bool,
    objections: dict[str, dict[str, str]] | None = None,
    unchecked: str | None = None,
) -> dict[str, Conversion]:
    refused = {path: refusals(module) for path, module in callers.items()}
    for path, reasons in (objections or {}).items():
        refused[path] |= reasons
    willing = {module for path, module in callers.items() if "*" not in refused[path]}
    scoped = set(entrances(model, willing)) if recompute else set()
    return {
        path: plan(module, refused[path], unchecked)._replace(recomputes=module in scoped)
        for path, module in callers.items()
    }


def revert[Model: nn.Module](model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    require_module(model)
    for module in model.modules():
        attach(module, None)
    return model


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")

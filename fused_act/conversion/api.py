"""`convert`, `revert` and `explain`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from ..nn import DROP_INS
from . import verification
from .converted import Conversion, FusedMethod, Plan, attach, conversion_of, detach, plans
from .operations import Role, role_of
from .sites import Site, watcher
from .watchers import has_hooks

Model = TypeVar("Model", bound=nn.Module)

_KNOWN_PACKAGES = ("torch", "torchvision", "transformers")
_COPY_PROTOCOLS = (
    "__reduce__",
    "__reduce_ex__",
    "__getnewargs__",
    "__copy__",
    "__deepcopy__",
    "__prepare_scriptable__",
)
_OUR_MODULES = ("fused_act.nn", "fused_act.stylegan")
_TORCHS = {ours: theirs for theirs, ours in DROP_INS.items()}


def convert(model: Model, /, *example_inputs: Any, **example_keywords: Any) -> Model:
    """Fuses the model's activations with their neighbours, in place, and returns the model.

    Without example inputs it converts Sequentials, classes from torch, torchvision and
    transformers, and lone activation modules. With them it converts any class, keeping the sites
    that reproduce the model's own results on `model(*example_inputs, **example_keywords)`.
    """
    _require_module(model)
    fusible = [
        (module, plan, site)
        for _, module in _parents(model)
        if not _obstacle(module)
        for plan in _plans(module)
        for site in plan.sites
        if site.links and not _is_fused(module, plan, site)
    ]
    if not (example_inputs or example_keywords):
        outcomes = {(id(m), site.key): None for m, plan, site in fusible if _is_known(m, plan)}
    else:
        outcomes = _verify(model, fusible, example_inputs, example_keywords) if fusible else {}

    for module, plan, site in fusible:
        if (id(module), site.key) in outcomes:
            _record(module, plan.method, site.key, outcomes[id(module), site.key])
    twins: dict[int, nn.Module] = {}
    for _, module in list(_parents(model)):
        _swap_children(module, twins)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    _require_module(model)
    twins: dict[int, nn.Module] = {}
    for module in list(model.modules()):
        conversion = conversion_of(module)
        for name, child in module._modules.items():
            if (
                conversion
                and child is not None
                and name in conversion.swapped
                and type(child) in _TORCHS
            ):
                original = conversion.originals.get(name)
                if original is None or original.__dict__ is not child.__dict__:
                    original = _twin(child, _TORCHS[type(child)], twins)
                module._modules[name] = original
        detach(module)
    return model


def explain(model: nn.Module) -> str:
    """One line for each fusion, and one for each refusal with its reason."""
    _require_module(model)
    lines = [
        f"{verdict:<10}{path or type(model).__name__}: {text}"
        for path, module in _parents(model)
        for verdict, text in _verdicts(module)
    ]
    return "\n".join(lines) or "No activations were found."


def _verdicts(module: nn.Module) -> Iterator[tuple[str, str]]:
    conversion = conversion_of(module) or Conversion()
    has_activation = any(role_of(child) is Role.ACTIVATION for child in module.children())
    if obstacle := _obstacle(module):
        yield from [("not fused", obstacle)] * has_activation
        return
    for plan in _plans(module):
        if plan.problem and has_activation:
            yield "not fused", f"{plan.method}() is left alone, as {plan.problem}"
        for site in plan.sites:
            watchers = [reason for reason in map(watcher, site.steps) if reason]
            if _is_fused(module, plan, site):
                yield "partly" if watchers else "fused", site.description
            elif site.links:
                needs = "convert" if _is_known(module, plan) else "convert with example inputs"
                reason = conversion.refused.get(site.key, f"this needs {needs}")
                yield "not fused", f"{site.description}: {reason}"
            yield from (("not fused", reason) for reason in dict.fromkeys(watchers + site.refusals))
    for name in conversion.swapped:
        yield "swapped", f"{name} is fused_act.nn.{type(module._modules.get(name)).__name__}"


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _parents(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that may call activations, which leaves out the building blocks themselves."""
    for path, module in model.named_modules():
        is_library = _package(type(module)) == "torch" or type(module).__module__ in _OUR_MODULES
        is_block = is_library and not module._modules
        if not (is_block or isinstance(module, torch.jit.ScriptModule)) and role_of(module) is None:
            yield path, module


def _package(definition: Any) -> str:
    return (definition.__module__ or "").partition(".")[0]


def _obstacle(module: nn.Module) -> str | None:
    for name in _COPY_PROTOCOLS:
        if getattr(type(module), name, None) is not getattr(nn.Module, name, None):
            return f"{type(module).__name__} has its own {name}, which would not carry a conversion"
    return None


def _plans(module: nn.Module) -> Iterator[Plan]:
    for plan in plans(module):
        if isinstance(module.__dict__.get(plan.method, FusedMethod(module, "")), FusedMethod):
            yield plan
        else:
            yield Plan(plan.method, [], None, "the instance has its own")


def _is_known(module: nn.Module, plan: Plan) -> bool:
    return _package(getattr(type(module), plan.method)) in _KNOWN_PACKAGES


def _is_fused(module: nn.Module, plan: Plan, site: Site) -> bool:
    conversion = conversion_of(module)
    return conversion is not None and site.key in conversion.accepted.get(plan.method, ())


def _successor(module: nn.Module) -> Conversion:
    """A conversion is never changed once attached, as shallow copies share it."""
    conversion, previous = Conversion(), conversion_of(module) or Conversion()
    conversion.accepted = {method: list(keys) for method, keys in previous.accepted.items()}
    conversion.refused, conversion.swapped = dict(previous.refused), list(previous.swapped)
    conversion.originals = dict(previous.originals)
    return conversion


def _record(module: nn.Module, method: str, key: str, objection: str | None) -> None:
    conversion = _successor(module)
    if objection is None:
        conversion.accepted.setdefault(method, []).append(key)
    else:
        conversion.refused[key] = objection
    attach(module, conversion)


def _verify(
    model: nn.Module, fusible: list[tuple[nn.Module, Plan, Site]], args: Any, kwargs: Any
) -> dict[tuple[int, str], Any]:
    """The objection to each site, or None."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy parameters: call it once before converting it")
    before = {module: conversion_of(module) for module in model.modules()}
    trials: dict[int, dict[str, verification.Trial]] = defaultdict(
        lambda: defaultdict(verification.Trial)
    )
    try:
        for module in before:
            detach(module)
        expected = verification.results(model, args, kwargs)
        for module, plan, site in fusible:
            _record(module, plan.method, site.key, None)
            conversion, own = conversion_of(module), trials[id(module)]
            assert conversion is not None
            conversion.wrap_link = lambda key, link, own=own: own[key].watch(link)
        problem = verification.disagreement(model, args, kwargs, expected)
    finally:
        for module, conversion in before.items():
            detach(module)
            if conversion is not None:
                attach(module, conversion)

    def objection(module: nn.Module, plan: Plan, site: Site) -> str | None:
        trial = trials[id(module)][site.key]
        if trial.differs:
            return "its fused result differs on the example inputs"
        if _is_known(module, plan):
            return None
        return problem or (None if trial.reached else "the example inputs do not reach it")

    return {(id(module), site.key): objection(module, plan, site) for module, plan, site in fusible}


def _swap_children(module: nn.Module, twins: dict[int, nn.Module]) -> None:
    """A hook may know its module by identity, so a module that has one stays."""
    swappable = {
        name: child
        for name, child in module._modules.items()
        if child is not None and type(child) in DROP_INS and not has_hooks(child)
    }
    if not swappable or _obstacle(module):
        return
    conversion = _successor(module)
    for name, child in swappable.items():
        module._modules[name] = _twin(child, DROP_INS[type(child)], twins)
        conversion.swapped.append(name)
        conversion.originals[name] = child
    attach(module, conversion)


def _twin(module: nn.Module, kind: type[nn.Module], twins: dict[int, nn.Module]) -> nn.Module:
    """The same attributes and hooks under another class. Other models keep `module` itself."""
    twin = twins.setdefault(id(module.__dict__), kind.__new__(kind))
    twin.__dict__ = module.__dict__
    return twin

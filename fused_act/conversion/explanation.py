"""`explain`: what is fused, what is not and why, and with inputs what that gains."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import extension
from .._core.hooks import has_hooks
from . import measuring, verification
from .analysis import sites
from .analysis.obstacles import parents
from .analysis.routines import Routine, is_activation, routines
from .analysis.sites import Found, Site
from .api import require_module
from .converted import conversion_of, is_refused, original_class, refusals
from .operations import ANCHORS, Role, operation_of, patch_beneath, role_of
from .runtime.links import Link
from .runtime.rewriting import Program
from .sandbox import CannotCopy
from .verification import Trial

FUSED, DEPENDS, APART, NOT_FUSED = "fused", "depends", "apart", "not fused"


class Line(NamedTuple):
    verdict: str
    text: str
    activations: int = 0


def explain(model: nn.Module, /, *example_inputs: Any, **example_keywords: Any) -> str:
    """Says which of the model's activations are fused, with what, and why the others are not.

    Args:
        model: converted or not. Neither it nor the inputs are changed.
        example_inputs, example_keywords: if given, a copy is run on them. The lines then describe
            that call, and a training step is measured with and without the conversion.
    """
    require_module(model)
    trials, notes = None, [f"{extension.problem}."] * (extension.native is None)
    if example_inputs or example_keywords:
        converted = {
            path: conversion.recomputes
            for path, module in model.named_modules()
            if (conversion := conversion_of(module))
        }
        try:
            if extension.native:
                trials = verification.rehearse(
                    model, example_inputs, example_keywords, converted, False
                )[1]
            notes.append(measuring.compare(model, example_inputs, example_keywords))
        except CannotCopy as reason:
            notes.append(f"Nothing was run or measured: {reason}.")

    groups: dict[tuple[str, Line], list[str]] = defaultdict(list)
    for path, module, line in _lines(model, trials):
        groups[type(module).__name__, line].append(path)
    counts = [(line.verdict, line.activations * len(paths)) for (_, line), paths in groups.items()]
    fused = sum(count for verdict, count in counts if verdict == FUSED)
    text = [f"{fused} of {sum(count for _, count in counts)} activations fused"]
    for (kind, line), paths in groups.items():
        place = f" ({paths[0]}{', ...' * (len(paths) > 1)})" if paths[0] else ""
        text.append(f"{line.verdict:<10}{len(paths):>3} x {kind}{place}: {line.text}")
    if fused and trials is None:
        fewest = sites.FEWEST_ELEMENTS * sites.CHEAP_SITE_FACTOR
        notes.append(f"Tensors of fewer than {fewest:,} elements may be left to torch.")
    unchecked = (
        conversion.unchecked for conversion in filter(None, map(conversion_of, model.modules()))
    )
    notes += [
        f"The example inputs checked nothing: {why}." for why in dict.fromkeys(unchecked) if why
    ]
    return "\n".join([*text, *notes])


def _lines(
    model: nn.Module, trials: verification.Trials | None
) -> Iterator[tuple[str, nn.Module, Line]]:
    accounted: set[int] = set()
    for path, module, obstacle in parents(model):
        conversion = conversion_of(module)
        programs = {program.name: program for program in conversion.programs} if conversion else {}
        own = None if trials is None else trials[path]
        reading, lines = _Reading(module, obstacle, own, accounted), Counter[Line]()
        is_recorded = isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule))
        if obstacle and is_recorded:
            yield path, module, Line(NOT_FUSED, obstacle)
        for routine in () if is_recorded else routines(module, original_class(module)):
            # Methods that repeat a site, as timm's forward_intermediates does, are alternatives.
            lines |= Counter(reading.lines(routine, programs.get(routine.name)))
        yield from ((path, module, line) for line in lines.elements())
    for path, module in model.named_modules():
        for name, child in module.named_children():
            if is_activation(child) and id(child) not in accounted and not is_activation(module):
                accounted.add(id(child))
                yield path, module, Line(NOT_FUSED, f"{name}: {_why_left(child)}", 1)
    if is_activation(model):
        yield "", model, Line(NOT_FUSED, "convert changes the modules that call an activation", 1)


def _why_left(activation: nn.Module) -> str:
    if role_of(activation):
        return "no call of it can be seen in the source"
    return f"the kernels do not compute {type(activation).__name__}"


class _Reading(NamedTuple):
    module: nn.Module
    obstacle: str | None
    trials: dict[str, Trial] | None
    accounted: set[int]

    def lines(self, routine: Routine, program: Program | None) -> Iterator[Line]:
        """`program` is what was installed, and `routine` what the module is like now."""
        is_current = program is not None and program.function is routine.function
        links = dict(program.links) if program and is_current else {}
        for site in routine.sites:
            self.accounted.update(map(id, site.callees))
            installed = {node: links.get(routine.places.get(node, node)) for node in site.links}
            if site.anchor.node not in routine.switched_off:
                yield from self._site_lines(routine, site, installed)
        for node, name in routine.without_kernels.items():
            if node not in routine.switched_off:
                yield Line(NOT_FUSED, f"{name}: convert has no kernel for this call", 1)
        children = {name: self.module._modules.get(name) for name in routine.mentions}
        for name, child in sorted(children.items()):
            if child is None or is_activation(child):
                self.accounted.add(id(child))
                yield Line(
                    NOT_FUSED, f"{name}: {routine.name}() cannot be read, as {routine.problem}", 1
                )
        calls = dict(program.calls) if program and is_current else {}
        for node, called in routine.calls.items():
            lines = list(self.lines(called, calls.get(routine.places[node])))
            yield from () if node in routine.switched_off else lines

    def _site_lines(
        self, routine: Routine, site: Site, installed: dict[Any, Link | None]
    ) -> Iterator[Line]:
        def hindrance(step: Found) -> str | None:
            link = installed[step.node]
            if link is None or link.role is not step.role:
                return "convert has not been run since it came"
            return (
                _watcher(step) if step.role is not Role.LAYER or operation_of(step.callee) else None
            )

        anchor = site.anchor
        count = len(site.callees) if anchor.role in ANCHORS else 0
        trial = None if self.trials is None else self.trials[site.key]
        if (
            reason := self._site_hindrance(routine, site)
            or hindrance(anchor)
            or _absence(trial, site)
        ):
            yield Line(NOT_FUSED, f"{anchor.label}: {reason}", count)
            return

        at = site.steps.index(anchor)
        sure, possible, conditions = [anchor], [anchor], []
        for neighbours in (site.steps[:at][::-1], site.steps[at + 1 :]):
            is_sure = True
            for step in neighbours:
                doubt = site.doubts.get(step.node)
                if reason := hindrance(step):
                    yield from [Line(APART, f"{step.label}: {reason}")] * _is_named(site, step)
                    break
                if doubt == "" or (trial and step.role not in trial.fused):
                    break
                if doubt and not trial:
                    is_sure = False
                    conditions.append(doubt)
                possible.append(step)
                sure += [step] * is_sure
        yield Line(FUSED, _chain(site, sure), count)
        if _chain(site, possible) != _chain(site, sure) and conditions != ["it is a bias"]:
            yield Line(
                DEPENDS, f"{_chain(site, possible)}, in calls where {' and '.join(conditions)}"
            )
        yield from (Line(APART, reason) for reason in dict.fromkeys(site.apart))

    def _site_hindrance(self, routine: Routine, site: Site) -> str | None:
        if extension.native is None:
            return "there are no kernels"
        if reason := self.obstacle or is_refused(refusals(self.module), site):
            return reason
        if conversion_of(self.module) is None:
            return "the model has not been converted"
        tensor = next(self.module.parameters(), None)
        if tensor is not None and not extension.native.serves(0, tensor.device):
            return f"there are no kernels for {tensor.device}"
        if _hides(self.module, routine.name):
            return f"the module has a {routine.name} of its own"
        return None


def _hides(module: nn.Module, method: str) -> bool:
    """Unless it keeps the bound method to call, as accelerate's hooks do."""
    held = (value for value in vars(module).values() if getattr(value, "__self__", None) is module)
    return method in vars(module) and not any(
        getattr(each, "__name__", "") == method for each in held
    )


def _absence(trial: Trial | None, site: Site) -> str | None:
    if trial is None or site.anchor.role in trial.fused:
        return None
    if trial.reached:
        return "this call's tensor is too small, or of a kind that the kernels do not take"
    return "this call does not reach it, or is too small to gain"


def _watcher(step: Found) -> str | None:
    """What keeps a step out of its chain for as long as it is there."""
    if patch := patch_beneath(step.callee):
        return f"{patch.owner.__name__}.{patch.name} has been patched"
    if isinstance(step.callee, nn.Module) and has_hooks(step.callee):
        return "it has a hook, which observes its input or output"
    if isinstance(step.callee, nn.Module) and "forward" in vars(step.callee):
        return "it has a forward of its own"
    return None


def _is_named(site: Site, step: Found) -> bool:
    """Of a layer, only the bias joins a chain. An idle step adds nothing."""
    if step.role is not Role.LAYER:
        return step.role is not Role.IDLE
    bias = getattr(step.callee, "bias", None) if operation_of(step.callee) else None
    is_product = isinstance(step.callee, nn.Linear) or hasattr(step.callee, "nf")
    stays = (
        bias is None or site.links[step.node].keeps_bias or (is_product and not bias.requires_grad)
    )
    return not stays


def _chain(site: Site, steps: list[Found]) -> str:
    named = (step for step in site.steps if step in steps and _is_named(site, step))
    return " → ".join("bias of " * (step.role is Role.LAYER) + step.label for step in named)

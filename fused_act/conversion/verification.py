"""Runs copies of a model on its example inputs, with and without the conversion."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .analysis.sites import Site
from .converted import attach, plan
from .operations import Role
from .runtime.links import Link
from .runtime.pending import Pending, force
from .sandbox import CannotCopy, Sandbox, random_state_kept, uneven_like


class Trial:
    """What the example inputs showed of one site.

    Rounding differences grow through a deep model. So each site is compared on its own, and hands
    on the result of its original steps, run as late as the fused call would be.
    """

    def __init__(self) -> None:
        self.reached = False
        self.objection: str | None = None
        self.fused: set[Role] = set()
        """The steps that some call fused with the activation."""

    def watch(self, link: Link, fuses_any_size: bool) -> Link:
        fewest = 0 if fuses_any_size else link.fewest_elements
        start = partial(_TrialPending, trial=self)
        watched = dataclasses.replace(link, start=start, fewest_elements=fewest)
        return _TrialLink(**vars(watched), link=watched, trial=self)


Trials = dict[str, dict[str, Trial]]
"""By the module's path, and the site's key."""
Paths = dict[str, bool]
"""Of the modules to convert, with whether each recomputes."""


def rehearse(
    model: nn.Module, args: Any, kwargs: dict[str, Any], paths: Paths, fuses_any_size: bool
) -> tuple[list[Tensor], Trials]:
    """Runs a copy in which the modules at `paths` are converted, and no others."""
    sandbox = Sandbox(model, args, kwargs)
    trials: Trials = defaultdict(lambda: defaultdict(Trial))
    for path, module in sandbox.model.named_modules():

        def watch(site: Site, link: Link, path: str = path) -> Link:
            return trials[path][site.key].watch(link, fuses_any_size)

        conversion = plan(module, {}, None, watch, fuses_any_size) if path in paths else None
        attach(module, conversion and conversion._replace(recomputes=paths[path]))
    with random_state_kept():
        outputs = sandbox.forward()
        gradients = sandbox.backward(outputs)
    return [t.detach() for t in (*outputs, *gradients, *sandbox.model.buffers())], trials


def objections(
    model: nn.Module, args: Any, kwargs: dict[str, Any], paths: Paths
) -> tuple[dict[str, dict[str, str]], str | None]:
    """The sites to refuse, by path and key, and why they could not be checked, if so."""
    try:
        expected, _ = rehearse(model, args, kwargs, {}, True)
    except CannotCopy as reason:
        return {}, str(reason)
    try:
        actual, trials = rehearse(model, args, kwargs, paths, True)
    except Exception as error:  # The model's own code may raise anything.
        raised = f"once converted, the model raised {error!r} on the example inputs"
        return {path: {"*": raised} for path in paths}, None
    refused = {
        path: {key: trial.objection for key, trial in own.items() if trial.objection}
        for path, own in trials.items()
    }
    if _all_agree(actual, expected):
        return refused, None
    if not _all_agree(rehearse(model, args, kwargs, {}, True)[0], expected):
        return refused, "the model does not give the same results twice"
    return {path: {"*": "once converted, the model's results differ"} for path in paths}, None


def _all_agree(actual: list[Tensor], expected: list[Tensor]) -> bool:
    return len(actual) == len(expected) and all(map(_agree, actual, expected))


def _agree(actual: Tensor, expected: Tensor, outliers: float = 0.0) -> bool:
    """To the rounding of a few steps, at the scale of the largest value."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.is_meta or actual.layout != torch.strided or actual.numel() == 0:
        return True
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = max(1e-4, 8 * torch.finfo(actual.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    close = torch.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    return (~close).sum().item() <= outliers * close.numel()


class _TrialPending(Pending):
    def __init__(self, input: Tensor, owned: bool, trial: Trial) -> None:
        super().__init__(input, owned)
        self.trial = trial
        self.original_input = input
        self.steps: list[tuple[Role, Callable[[Tensor], Tensor]]] = []

    def force(self) -> Tensor:
        if self.activation is not None or self.whole is not None:
            self.trial.fused.update(role for role, _ in self.steps)
            self.trial.fused.update([Role.LAYER] * (self.original_input is not self.input))
            self.trial.objection = self.trial.objection or self._compare()
        return self._run_steps(self.original_input, with_dropout=True)

    def _run_steps(self, value: Tensor, with_dropout: bool) -> Tensor:
        for role, step in self.steps:
            value = step(value) if with_dropout or role is not Role.DROPOUT else value
        return value

    def _run_fused(self, x: Tensor) -> Tensor:
        twin = copy.copy(self)
        twin.input, twin.dropout = x, 0.0
        return Pending.force(twin)

    def _compare(self) -> str | None:
        actual = self._with_gradient(self._run_fused, self.input)
        expected = self._with_gradient(
            partial(self._run_steps, with_dropout=False), self.original_input
        )
        if not _agree(actual[0], expected[0]):
            return "its fused result differs on the example inputs"
        # An input that rounds to the other side of a kink has quite another gradient. Through a
        # norm's statistics, that moves the gradient of its whole channel.
        if not _agree(actual[1], expected[1], outliers=0.25):
            return "its fused gradient differs on the example inputs"
        return None

    def _with_gradient(
        self, function: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Out of a checkpoint's sight, and with a norm's statistics put back afterwards."""
        statistics = [(t, t.clone()) for t in (self.norm.statistics() if self.norm else ())]
        with torch.inference_mode(False), torch.enable_grad(), _saving_plainly():
            leaf = x.detach().clone().requires_grad_()
            y = function(leaf.clone())
            (gradient,) = torch.autograd.grad(y, leaf, uneven_like(y))
        for tensor, before in statistics:
            tensor.data.copy_(before)
        return y.detach(), gradient


def _saving_plainly() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrialLink(Link):
    link: Link
    trial: Trial

    def call_alone(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Dropout keeps torch's masks here, as the results are compared."""
        self.trial.reached = True
        link: Any = self.link if self.link.role is Role.LAYER else super()
        return link.call_alone(callee, args, kwargs)

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        self.trial.reached = True
        pending = self.link.absorb(callee, args, kwargs)
        if not isinstance(pending, _TrialPending):
            return pending
        if self.link.role is not Role.LAYER:
            others = [each if i == self.position else force(each) for i, each in enumerate(args)]

            def original_step(value: Tensor) -> Tensor:
                return callee(
                    *others[: self.position], value, *others[self.position + 1 :], **kwargs
                )

            pending.steps.append((self.link.role, original_step))
        elif pending.bias is not None:
            pending.original_input = callee.forward(*args)
        return pending

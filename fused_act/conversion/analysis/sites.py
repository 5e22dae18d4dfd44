"""Finds chains: layer, norm, residual, activation, square, gates, gains, dropout."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from ..._core.activation import Activation
from ..._core.extension import saves_operands
from ..._core.records import LEARNED, NAMED, RECORDS
from ..operations import ANCHORS, Role, operation_of, role_of
from ..runtime.links import LINKS, Link

# On fewer elements, a fused call saves less time than its links take, and memory does not matter.
# Measured on stacks of Linear and of Conv2d layers, on a CPU.
FEWEST_ELEMENTS = 1 << 15
# The cheaper torch's own steps are, the more elements it takes.
CHEAP_SITE_FACTOR, USUAL_SITE_FACTOR = 8, 2

_LAYERS_AND_NORMS = (
    nn.Linear,
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.GroupNorm,
    nn.Dropout,
)


class Found(NamedTuple):
    """One step, as far as it can be known before it runs."""

    node: Any
    """Its source, or its index in a Sequential."""
    label: str
    callee: Any
    role: Role | None
    position: int = 0
    is_spelled_out: bool = True
    """The source has an expression for the callee."""


@dataclass
class Site:
    key: str
    """Names the site in pickles. It does not depend on the other sites."""
    anchor: Found
    steps: list[Found]
    callees: list[Any]
    """What the anchor calls: several modules, if it walks a list."""
    links: dict[Any, Link] = field(default_factory=dict)
    apart: list[str] = field(default_factory=list)
    """Why neighbours that look like part of the chain are not."""
    doubts: dict[Any, str] = field(default_factory=dict)
    """For the node of a step that only some calls can fuse, which calls those are."""

    @property
    def fewest_elements(self) -> int:
        activation = activation_of(self.anchor)
        roles = {step.role for step in self.steps}
        drops = any(step.role is Role.DROPOUT and _may_be_busy(step) for step in self.steps)
        if drops or Role.NORM in roles or (activation and RECORDS[activation.name].is_costly):
            return FEWEST_ELEMENTS
        is_linear = activation is None or RECORDS[activation.name].active is not None
        is_cheap = is_linear and not roles & {Role.MULTIPLY, Role.SQUARE}
        return FEWEST_ELEMENTS * (CHEAP_SITE_FACTOR if is_cheap else USUAL_SITE_FACTOR)


def activation_of(step: Found) -> Activation | None:
    """Parameters that are only known at run time read as their defaults."""
    operation = operation_of(step.callee)
    if operation is None or step.role is not Role.ACTIVATION:
        return None
    if isinstance(step.callee, nn.Module):
        return operation.read(step.callee)[0]
    return operation.typical


def _objection(step: Found) -> str | None:
    if step.role is None and isinstance(step.callee, _LAYERS_AND_NORMS):
        return f"{step.label} is a {type(step.callee).__name__}, which the kernels do not compute"
    return None


def _may_be_busy(step: Found) -> bool:
    """For an idle step: whether it does anything in training."""
    if not isinstance(step.callee, nn.Module):
        return step.callee is not None
    return bool(vars(step.callee).get("p") or vars(step.callee).get("drop_prob"))


_HEAD = (Role.ADD, Role.NORM, Role.LAYER)
_TAIL = (Role.SQUARE, Role.MULTIPLY, Role.MULTIPLY, Role.DROPOUT)


class Grammar:
    """Grows a chain both ways from its activation. Subclasses say what the neighbours are."""

    def __init__(self) -> None:
        self.claimed: set[Hashable] = set()
        self.sites: list[Site] = []

    def before(self, step: Found, site: Site) -> Found | None:
        raise NotImplementedError

    def after(self, step: Found, site: Site) -> Found | None:
        raise NotImplementedError

    def skip_after(self, dropout: Found) -> Found | None:
        return None

    def is_gain(self, step: Found) -> bool:
        return False

    def is_bias(self, step: Found) -> bool:
        return False

    def grow(self, anchor: Found, key: str, callees: list[Any]) -> Site:
        site = Site(key, anchor, [anchor], callees)
        self.sites.append(site)
        if anchor.role is Role.ACTIVATION:
            head = self._extend(site, self.before, _HEAD)
            has_norm = any(step.role is Role.NORM for step in head)
            tail = self._extend(site, self.after, _TAIL[:1] if has_norm else _TAIL)
            site.steps = [*reversed(head), anchor, *tail]
            add = next((step for step in head if step.role is Role.ADD), None)
            if (
                add
                and not has_norm
                and not self.is_bias(add)
                and self._saves_operands(anchor, tail)
            ):
                site.apart.append(f"{add.label}, as backward would keep both addends")
                site.steps = site.steps[site.steps.index(add) :]
                site.doubts[add.node] = "it is a bias"
            if add and (reason := _why_no_residual(head, activation_of(anchor))):
                site.apart.append(f"the norm before {add.label}, as {reason}")
                site.steps = site.steps[site.steps.index(add) + 1 :]
        if anchor.role is Role.DROPOUT:
            head = self._extend(site, self.before, (Role.LAYER,))
            skip = self.skip_after(anchor)
            is_free = skip is not None and skip.node not in self.claimed
            site.steps = [*reversed(head), anchor, *([skip] if skip and is_free else [])]
        for step in site.steps:
            if step.role is Role.IDLE and _may_be_busy(step):
                site.doubts[step.node] = f"{step.label} is idle"
        self.claimed.update(step.node for step in site.steps)
        return site

    def link(self, site: Site, step: Found, **settings: Any) -> None:
        assert step.role is not None
        later = site.steps[site.steps.index(step) + 1 :] if step in site.steps else []
        # A norm takes no bias, and a busy dropout would leave it a pass of its own.
        keeps_bias = any(
            other.role is Role.NORM or (other.role is Role.IDLE and other.node in site.doubts)
            for other in later
        )
        # The bias has to lie along the learned parameters' dimension, as a convolution's does.
        learns = (activation := activation_of(site.anchor)) and activation.name in LEARNED
        keeps_bias |= bool(learns) and not isinstance(step.callee, nn.modules.conv._ConvNd)
        settings = {
            "position": step.position,
            "is_first": step == site.steps[0],
            "is_last": step == site.steps[-1],
            "is_anchor": step == site.anchor,
            "keeps_bias": keeps_bias and step.role is Role.LAYER,
            "takes_only_a_bias": site.doubts.get(step.node) == "it is a bias",
            "fewest_elements": site.fewest_elements * (len(site.steps) == 1),
            "callee": None if step.is_spelled_out else step.callee,
            **settings,
        }
        site.links[step.node] = LINKS[step.role](**settings)

    def _extend(
        self,
        site: Site,
        neighbour_of: Callable[[Found, Site], Found | None],
        roles: tuple[Role, ...],
    ) -> list[Found]:
        steps: list[Found] = []
        step, remaining = site.anchor, iter(roles)
        while step.role is not Role.LAYER and (found := neighbour_of(step, site)):
            if reason := _objection(found):
                site.apart.append(reason)
            if found.role is Role.DROPOUT and Role.DROPOUT not in roles:
                found = found._replace(role=Role.IDLE)
            is_next = found.role is Role.IDLE or any(role is found.role for role in remaining)
            if found.node in self.claimed or not is_next:
                break
            steps.append(step := found)
            site.steps.append(step)
        while steps and steps[-1].role is Role.IDLE:
            steps.pop()
        return steps

    def _saves_operands(self, anchor: Found, tail: list[Found]) -> bool:
        activation = activation_of(anchor)
        if activation is None or any(step.role is Role.SQUARE for step in tail):
            return True
        gated = any(step.role is Role.MULTIPLY and not self.is_gain(step) for step in tail)
        return saves_operands(activation, gated, goes_on=bool(tail))


def _why_no_residual(head: list[Found], activation: Activation | None) -> str | None:
    norm = next((step for step in head if step.role is Role.NORM), None)
    if norm is None:
        return None
    if not is_batch_norm(norm.callee):
        return "only a batch norm takes a residual"
    if activation and saves_operands(activation, False, True) > saves_operands(
        activation, False, False
    ):
        return "backward would keep the residual, where torch keeps only the result"
    return None


def is_anchor(step: Found) -> bool:
    return step.role in ANCHORS and activation_of(step) != NAMED["identity"]


def is_batch_norm(callee: Any) -> bool:
    return isinstance(callee, nn.modules.batchnorm._BatchNorm) or callee is F.batch_norm


def stands_alone(callee: Any) -> bool:
    """Whether a module that no activation has claimed is worth a site of its own."""
    return drops(callee) or (role_of(callee) is Role.NORM and is_batch_norm(callee))


def drops(callee: Any) -> bool:
    """Whether it is a Dropout module that does something in training."""
    return isinstance(callee, nn.Module) and role_of(callee) is Role.DROPOUT and callee.p > 0  # type: ignore[operator, return-value]


class SequentialSites(Grammar):
    def __init__(self, container: nn.Sequential) -> None:
        super().__init__()
        self._steps = [
            Found(index, f"{name} ({type(module).__name__})", module, role_of(module))
            for index, (name, module) in enumerate(container._modules.items())
        ]
        for step, name in zip(self._steps, container._modules, strict=True):
            if is_anchor(step):
                self._link(self.grow(step, name, [step.callee]))
        for step, name in zip(self._steps, container._modules, strict=True):
            if stands_alone(step.callee) and step.node not in self.claimed:
                self._link(self.grow(step, name, [step.callee]))
        self.sites.sort(key=lambda site: site.anchor.node)

    def _link(self, site: Site) -> None:
        for found in site.steps:
            self.link(site, found)

    def before(self, step: Found, site: Site) -> Found | None:
        return self._steps[step.node - 1] if step.node > 0 else None

    def after(self, step: Found, site: Site) -> Found | None:
        return self._steps[step.node + 1] if step.node + 1 < len(self._steps) else None

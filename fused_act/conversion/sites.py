"""Finds chains: layer, batch norm, residual, activation, gates and gains, clamp, dropout."""

import ast
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..activations import MODULES, ROWS, Activation
from .flow import Flow, Step, is_step, operands
from .links import Link
from .operations import Method, Role, read_step, role_of, spelling_of
from .watchers import has_hooks


class Found(NamedTuple):
    """One step, as far as it can be known before it runs."""

    node: Any
    """Its source, or its index in a Sequential."""
    label: str
    callee: Any
    position: int = 0
    is_spelled_out: bool = True
    """The source has an expression for the callee."""

    @property
    def role(self) -> Role | None:
        return role_of(self.callee)


@dataclass
class Site:
    key: str
    """Names the site in pickles and explanations."""
    steps: list[Found]
    links: dict[Any, Link] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        return " → ".join(step.label for step in self.steps)


def objection(step: Found) -> str | None:
    """Why a neighbour that looks like part of a chain is left out of it."""
    module = step.callee
    if not isinstance(module, nn.Module):
        return None
    if step.role is None:
        known = (nn.Linear, nn.modules.conv._ConvNd, nn.modules.batchnorm._BatchNorm, nn.Dropout)
        if isinstance(module, known) or any(
            base.__module__ == nn.ReLU.__module__ for base in type(module).__mro__
        ):
            return f"{step.label} is a {type(module).__name__}, which the kernels do not compute"
        return None
    return None


def watcher(step: Found) -> str | None:
    """What keeps a step out of its chain for as long as it is there."""
    if isinstance(step.callee, nn.Module) and has_hooks(step.callee):
        return f"{step.label} has a hook, which observes its input or output"
    if isinstance(step.callee, nn.Module) and "forward" in step.callee.__dict__:
        return f"{step.label} has its own forward"
    return None


def _activation_of(step: Found) -> Activation | None:
    """Parameters that are only known at run time read as their defaults."""
    name = getattr(step.callee, "__name__", "").rstrip("_")
    read = read_step(step.callee, (0, 0) if name == "threshold" else (), {})
    return read[0] if read else None


class _Grammar:
    """Grows a chain both ways from its activation. Subclasses say what the neighbours are."""

    def __init__(self) -> None:
        self.claimed: set[Hashable] = set()
        self.sites: list[Site] = []

    def before(self, step: Found, refusals: list[str]) -> Found | None:
        raise NotImplementedError

    def after(self, step: Found, refusals: list[str]) -> Found | None:
        raise NotImplementedError

    def is_gain(self, step: Found) -> bool:
        return False

    def is_bias(self, step: Found) -> bool:
        return False

    def grow(self, anchor: Found, key: str) -> Site:
        site = Site(key, [anchor])
        self.sites.append(site)
        head = self._extend(site, anchor, self.before, (Role.ADD, Role.NORM, Role.LAYER))
        tail = []
        if not any(step.role is Role.NORM for step in head):
            roles = (Role.MULTIPLY, Role.MULTIPLY, Role.CLAMP, Role.DROPOUT)
            tail = self._extend(site, anchor, self.after, roles)
            adds = head and head[0].role is Role.ADD and not self.is_bias(head[0])
            if adds and self._saves_operands(anchor, tail):
                site.refusals.append(
                    f"{head[0].label} is apart, as backward would keep both addends"
                )
                head = []
        site.steps = [*reversed(head), anchor, *tail]
        self.claimed.update(step.node for step in site.steps)
        return site

    def _extend(
        self,
        site: Site,
        step: Found,
        neighbour_of: Callable[[Found, list[str]], Found | None],
        roles: Iterable[Role],
    ) -> list[Found]:
        steps: list[Found] = []
        remaining = iter(roles)
        while step.role is not Role.LAYER and (found := neighbour_of(step, site.refusals)):
            if reason := objection(found):
                site.refusals.append(reason)
                break
            if found.node in self.claimed or not any(role is found.role for role in remaining):
                break
            steps.append(step := found)
        return steps

    def _saves_operands(self, anchor: Found, tail: list[Found]) -> bool:
        activation = _activation_of(anchor)
        if activation is None:
            return True
        if ROWS[activation.name].active is not None:
            return any(step.role is Role.MULTIPLY and not self.is_gain(step) for step in tail)
        return bool(tail) or activation.name not in ("sigmoid", "tanh")


class SequentialSites(_Grammar):
    def __init__(self, container: nn.Sequential) -> None:
        super().__init__()
        self._steps = [
            Found(index, f"{name} ({type(module).__name__})", module)
            for index, (name, module) in enumerate(container._modules.items())
        ]
        for step, name in zip(self._steps, container._modules, strict=True):
            if step.role is Role.ACTIVATION and not _is_identity(step):
                site = self.grow(step, name)
                if len(site.steps) > 1:
                    roles = [found.role for found in site.steps[1:]]
                    for found, role in zip(site.steps, [*roles, None], strict=True):
                        assert found.role is not None
                        site.links[found.node] = Link(found.role, next_role=role)

    def before(self, step: Found, refusals: list[str]) -> Found | None:
        return self._steps[step.node - 1] if step.node > 0 else None

    def after(self, step: Found, refusals: list[str]) -> Found | None:
        return self._steps[step.node + 1] if step.node + 1 < len(self._steps) else None


_OPERATORS = {ast.Add: (operator.add, operator.iadd), ast.Mult: (operator.mul, operator.imul)}
_HARMLESS_METHODS = ("size", "dim", "chunk", "split", "view", "reshape", "transpose", "permute")
_UNKNOWN = object()


class MethodSites(_Grammar):
    """The sites in one method. `namespace` holds its globals, and the module as `self`."""

    def __init__(self, function: ast.FunctionDef, namespace: dict[str, Any]) -> None:
        super().__init__()
        self._flow = Flow(function)
        self._namespace = namespace
        steps = [self._describe(node) for node in self._flow.order if is_step(node)]
        anchors = [
            step
            for step in steps
            if step and step.role is Role.ACTIVATION and not _is_identity(step)
            if not self._flow.in_nested_scope(step.node)
        ]
        # A sigmoid may turn out to be another activation's gate, so the others choose first.
        for index, anchor in sorted(enumerate(anchors), key=lambda pair: _is_sigmoid(pair[1])):
            if anchor.node not in self.claimed:
                self._link(self.grow(anchor, f"{function.name}#{index + 1}"))
        self.sites.sort(key=lambda site: int(site.key.rpartition("#")[2]))

    def resolve(self, expression: ast.expr) -> Any:
        """What a dotted name stands for, found without running any of the model's code."""
        if isinstance(expression, ast.Constant):
            return expression.value
        if isinstance(expression, ast.Name):
            return self._namespace.get(expression.id, _UNKNOWN)
        if isinstance(expression, ast.Subscript):
            owner, key = self.resolve(expression.value), self.resolve(expression.slice)
            if (
                isinstance(owner, (nn.ModuleList, nn.Sequential))
                and isinstance(key, int)
                and key < len(owner)
            ):
                return owner[key]
        if isinstance(expression, ast.Attribute):
            owner = self.resolve(expression.value)
            members = (
                {**owner._parameters, **owner._modules} if isinstance(owner, nn.Module) else {}
            )
            return getattr(owner, "__dict__", {}).get(
                expression.attr, members.get(expression.attr, _UNKNOWN)
            )
        return _UNKNOWN

    def _describe(self, node: Step, position: int = 0) -> Found | None:
        if not isinstance(node, ast.Call):
            is_augmented = isinstance(node, ast.AugAssign)
            if type(node.op) not in _OPERATORS or (
                is_augmented and not isinstance(operands(node)[0], ast.Name)
            ):
                return None
            symbol = "+" if isinstance(node.op, ast.Add) else "*"
            label = f"{symbol} {_short(operands(node)[1 - position])}"
            return Found(node, label, _OPERATORS[type(node.op)][is_augmented], position, False)
        if any(isinstance(arg, ast.Starred) for arg in node.args) or any(
            k.arg is None for k in node.keywords
        ):
            return None
        callee = self.resolve(node.func)
        if callee is _UNKNOWN and isinstance(node.func, ast.Attribute):
            method = Method(node.func.attr)
            owner = self.resolve(node.func.value)
            if spelling_of(method) and (owner is _UNKNOWN or isinstance(owner, nn.Parameter)):
                return Found(node, f".{method.name}()", method, position, False)
        if not node.args or (
            isinstance(callee, nn.Module) and (len(node.args) > 1 or node.keywords)
        ):
            return None
        return Found(node, ast.unparse(node.func), callee, position)

    @staticmethod
    def arguments(step: Found) -> list[ast.expr]:
        """The positional ones, with a method's receiver first."""
        receiver = [step.node.func.value] if isinstance(step.callee, Method) else []
        return [*receiver, *operands(step.node)]

    def _producer(self, step: Found, position: int) -> Found | None:
        node = self._flow.source(self.arguments(step)[position])
        found = self._describe(node) if node else None
        if found and found.role is Role.ADD and len(self.arguments(found)) != 2:
            return None
        if found and found.role is Role.ADD and not _writes(found):
            # Follow the addend that has more to fuse.
            rank = {Role.NORM: 2, Role.LAYER: 1}
            producers = [self._producer(found, side) for side in (0, 1)]
            left, right = (rank.get(p.role, 0) if p and p.role else 0 for p in producers)
            return self._describe(found.node, int(right > left))
        return found

    def before(self, step: Found, refusals: list[str]) -> Found | None:
        argument = self.arguments(step)[step.position]
        shared = self._flow.used_elsewhere.get(argument)
        if (
            is_step(shared)
            and (found := self._describe(shared))
            and found.role in (Role.LAYER, Role.NORM, Role.ADD)
        ):
            refusals.append(f"the result of {found.label} is used elsewhere too")
        found = self._producer(step, step.position)
        if found and found.role is Role.NORM:
            # Its running statistics would be updated out of order.
            calls = (
                n for n in self._flow.between(found.node, step.node) if isinstance(n, ast.Call)
            )
            if any(self.resolve(call.func) is found.callee for call in calls):
                refusals.append(f"{found.label} is called again before {step.label}")
                return None
        return found

    def after(self, step: Found, refusals: list[str]) -> Found | None:
        use = self._flow.use(step.node)
        if use is None:
            reads = [
                read for read, source in self._flow.used_elsewhere.items() if source is step.node
            ]
            if any(self._consumer(read) for read in reads):
                refusals.append(f"the result of {step.label} is used elsewhere too")
            return None
        return self._consumer(use)

    def _consumer(self, use: ast.AST) -> Found | None:
        node = self._flow.parent[use]
        node = self._flow.parent[node] if isinstance(node, ast.Attribute) else node
        found = self._describe(node) if is_step(node) else None
        if found is None or use not in (arguments := self.arguments(found)):
            return None
        if found.role not in (Role.MULTIPLY, Role.CLAMP, Role.DROPOUT):
            return None
        position = arguments.index(use)
        if found.role is Role.MULTIPLY:
            is_valid = len(arguments) == 2 and not (position == 1 and _writes(found))
            return self._describe(found.node, position) if is_valid else None
        return found if position == 0 else None

    def is_gain(self, step: Found) -> bool:
        return self._is_number(self.arguments(step)[1 - step.position])

    def is_bias(self, step: Found) -> bool:
        addend = self.resolve(self.arguments(step)[1 - step.position])
        return isinstance(addend, nn.Parameter) and addend.dim() == 1

    def _is_number(self, expression: ast.expr) -> bool:
        if isinstance(expression, ast.BinOp):
            return self._is_number(expression.left) and self._is_number(expression.right)
        if isinstance(expression, ast.UnaryOp):
            return self._is_number(expression.operand)
        if isinstance(expression, ast.Call):
            return getattr(self.resolve(expression.func), "__module__", None) == "math"
        return isinstance(self.resolve(expression), (int, float))

    def _link(self, site: Site) -> None:
        if len(site.steps) == 1 and type(site.steps[0].callee) in MODULES:
            return  # Swapping the module does as much.
        pairs = list(zip(site.steps, [*site.steps[1:], None], strict=True))
        for step in site.steps:
            gate = self._producer(step, 1 - step.position) if step.role is Role.MULTIPLY else None
            if gate and _is_sigmoid(gate) and gate.node not in self.claimed:
                pairs.append((gate, step))
                self.claimed.add(gate.node)
        own = {step.node for step, _ in pairs}
        for step, following in pairs:
            assert step.role is not None
            between = self._flow.between(step.node, following.node) if following else []
            culprit = next((node for node in between if self._may_write(node, own)), None)
            site.links[step.node] = Link(
                step.role,
                step.position,
                following.role if following else None,
                culprit is not None,
                None if step.is_spelled_out else step.callee,
            )
            if (
                culprit is not None
                and following is not None
                and site.steps[0].role is not Role.LAYER
            ):
                site.refusals.append(
                    f"{following.label} is apart, as {_short(culprit)} runs first "
                    "and may change the input"
                )

    def _may_write(self, node: ast.AST, own: set[Any]) -> bool:
        if not isinstance(node, (ast.Call, ast.AugAssign)):
            return False
        found = self._describe(node)
        if node in own:
            # An in-place step that is not deferred after all writes where it stands.
            return found is None or _writes(found)
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            is_view = method.attr in _HARMLESS_METHODS
            if is_view and not isinstance(self.resolve(method.value), nn.Module):
                return False
        return not (isinstance(node, ast.Call) and self._is_number(node))


def _writes(step: Found) -> bool:
    callee = step.callee
    name = callee.name if isinstance(callee, Method) else getattr(callee, "__name__", "")
    return callee in (operator.iadd, operator.imul) or name.endswith("_")


def _is_sigmoid(step: Found) -> bool:
    activation = _activation_of(step) if step.role is Role.ACTIVATION else None
    return activation is not None and activation.name == "sigmoid"


def _is_identity(step: Found) -> bool:
    activation = _activation_of(step)
    return activation is not None and activation.name == "identity"


def _short(node: ast.AST) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 40 else f"{text[:37]}..."

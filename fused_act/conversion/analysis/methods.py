"""Finds the sites in a function's source."""

import ast
import operator
from collections import Counter
from typing import Any

from torch import nn

from ..operations import ANCHORS, Method, Role, operation_of, role_of
from .flow import Flow, Step, is_step, operands
from .names import UNKNOWN, Names
from .sites import Found, Grammar, Site, activation_of, drops, is_anchor, is_batch_norm
from .source import short

_OPERATORS = {
    ast.Add: ("+", operator.add, operator.iadd),
    ast.Mult: ("*", operator.mul, operator.imul),
    ast.Pow: ("**", operator.pow, None),
}
_HARMLESS_METHODS = ("size", "dim", "chunk", "split", "view", "reshape", "transpose", "permute")


class MethodSites(Grammar):
    """The sites in one function."""

    def __init__(self, flow: Flow, names: Names) -> None:
        super().__init__()
        self._flow, self._names = flow, names
        steps = (self._describe(node) for node in flow.order if is_step(node))
        anchors, seen = [], Counter[str]()
        for step in steps:
            if step and (is_anchor(step) or self._drops(step) or _is_a_batch_norm(step)):
                seen[step.label] += 1
                anchors.append((step, f"{flow.function.name}: {step.label} #{seen[step.label]}"))
        # A sigmoid may turn out to be an activation's gate, and a dropout or a norm its neighbour.
        anchors.sort(key=lambda pair: (pair[0].role not in ANCHORS, _is_sigmoid(pair[0])))
        for anchor, key in anchors:
            if anchor.node not in self.claimed:
                self._link(self.grow(anchor, key, self._callees(anchor)))
        self.sites.sort(key=lambda site: flow.time[site.anchor.node])

    def _drops(self, step: Found) -> bool:
        if step.role is not Role.DROPOUT or isinstance(step.callee, nn.Module):
            return drops(step.callee)
        given = [*step.node.args[1:2], *(k.value for k in step.node.keywords if k.arg == "p")]
        probabilities = map(self._names.resolve, given)
        return not any(type(p) in (int, float) and p == 0 for p in probabilities)

    def _callees(self, anchor: Found) -> list[Any]:
        possible = self._names.alternatives(anchor.node.func) if anchor.is_spelled_out else []
        return [each for each in possible if role_of(each) is anchor.role] or [anchor.callee]

    def _describe(self, node: Step, position: int = 0) -> Found | None:
        if not isinstance(node, ast.Call):
            is_augmented = isinstance(node, ast.AugAssign)
            symbol, *callees = _OPERATORS.get(type(node.op), ("", None, None))
            callee: Any = callees[is_augmented]
            if callee is None or (is_augmented and not isinstance(operands(node)[0], ast.Name)):
                return None
            label = f"{symbol} {short(operands(node)[1 - position])}"
            return Found(node, label, callee, role_of(callee), position, False)
        if any(isinstance(arg, ast.Starred) for arg in node.args) or any(
            k.arg is None for k in node.keywords
        ):
            return None
        callee = self._names.resolve(node.func)
        if callee is UNKNOWN and isinstance(node.func, ast.Attribute):
            method = Method(node.func.attr)
            owner = self._names.resolve(node.func.value)
            if operation_of(method) and (owner is UNKNOWN or isinstance(owner, nn.Parameter)):
                label = f"({short(node.func.value)}).{method.name}()"
                return Found(node, label, method, role_of(method), position, False)
        if not node.args or (
            isinstance(callee, nn.Module) and (len(node.args) > 1 or node.keywords)
        ):
            return None
        # `if self.extra is not None: x = self.extra(x)` does nothing, for as long as that is None.
        role = Role.IDLE if callee is None and self._flow.is_optional(node) else role_of(callee)
        return Found(node, ast.unparse(node.func), callee, role, position)

    @staticmethod
    def arguments(step: Found) -> list[ast.expr]:
        """The positional ones, with a method's receiver first."""
        receiver = [step.node.func.value] if isinstance(step.callee, Method) else []
        return [*receiver, *operands(step.node)]

    def _producer(self, step: Found, position: int) -> Found | None:
        argument = self.arguments(step)[position]
        in_branches = self._flow.sources_in_branches(argument)
        possible = (each for each in in_branches if self._is_taken(each) is not False)
        node = self._flow.source(argument) or next(possible, None)
        found = self._describe(node) if node else None
        if found and found.role is Role.ADD and len(self.arguments(found)) != 2:
            return None
        if found and found.role is Role.ADD and not _writes(found):
            # Follow the addend that has more to fuse.
            rank = {Role.NORM: 2, Role.LAYER: 1}
            producers = [self._busy_producer(found, side) for side in (0, 1)]
            left, right = (rank.get(p.role, 0) if p and p.role else 0 for p in producers)
            return self._describe(found.node, int(right > left))
        return found

    def _is_taken(self, node: ast.AST) -> bool | None:
        """Whether the model's settings now lead to it. None if that depends on the call."""
        verdicts = {
            truth if (truth := self._names.truth(test)) is None else truth == outcome
            for test, outcome in self._flow.conditions(node)
        }
        return False if False in verdicts else None if None in verdicts else True

    def _busy_producer(self, step: Found, position: int) -> Found | None:
        found = self._producer(step, position)
        is_idle = found and found.role in (Role.IDLE, Role.DROPOUT)
        return self._busy_producer(found, 0) if found and is_idle else found

    def before(self, step: Found, site: Site) -> Found | None:
        argument = self.arguments(step)[step.position]
        shared = self._flow.used_elsewhere.get(argument)
        if (
            is_step(shared)
            and (found := self._describe(shared))
            and found.role in (Role.LAYER, Role.NORM, Role.ADD)
        ):
            site.apart.append(f"{found.label}, as its result is used elsewhere too")
        found = self._producer(step, step.position)
        is_in_a_branch = found and found.node in self._flow.sources_in_branches(argument)
        if found and is_in_a_branch and not self._is_taken(found.node):
            site.doubts[found.node] = f"{found.label} runs"
        if found and _is_a_batch_norm(found):
            between = self._flow.between(found.node, site.anchor.node)
            if isinstance(found.callee, nn.Module):
                culprits = [node for node in between if self._may_use(node, found.callee)]
            else:  # The statistics are just some tensors, so nothing else may run.
                own = {each.node for each in (found, *site.steps)}
                culprits = [node for node in between if _is_work_beyond(node, own)]
            if culprits:
                reason = f"{short(culprits[0])} may use its running statistics first"
                site.apart.append(f"{found.label}, as {reason}")
                return None
        return found

    def _may_use(self, node: ast.AST, norm: nn.Module) -> bool:
        if isinstance(node, ast.Call):
            callee = self._names.resolve(node.func)
            if callee is UNKNOWN:  # Fine as a tensor's method, but not as the model's.
                receiver = getattr(node.func, "value", None)
                return receiver is None or self._names.resolve(receiver) is not UNKNOWN
            package = (getattr(callee, "__module__", None) or "").partition(".")[0]
            return not (
                callee is None or isinstance(callee, nn.Module) or package in ("torch", "math")
            )
        if isinstance(node, (ast.Attribute, ast.Subscript, ast.Name)):
            named = self._names.resolve(node)
            is_path = isinstance(self._flow.parent[node], (ast.Attribute, ast.Subscript))
            return named is norm or (
                not is_path and isinstance(named, nn.Module) and norm in named.modules()
            )
        return False

    def after(self, step: Found, site: Site) -> Found | None:
        use = self._flow.use(step.node)
        if use is None:
            reads = [
                read for read, source in self._flow.used_elsewhere.items() if source is step.node
            ]
            consumers = filter(None, map(self._consumer, reads))
            if any(found.role is not Role.IDLE for found in consumers):
                site.apart.append(f"what follows {step.label}, as its result is used elsewhere too")
            return None
        return self._consumer(use)

    def _consumer(self, use: ast.AST) -> Found | None:
        node = self._flow.parent[use]
        node = self._flow.parent[node] if isinstance(node, ast.Attribute) else node
        found = self._describe(node) if is_step(node) else None
        if found is None or use not in (arguments := self.arguments(found)):
            return None
        if found.role in (None, Role.LAYER, Role.NORM, Role.ADD, *ANCHORS):
            return None
        position = arguments.index(use)
        if found.role is Role.SQUARE:
            source = self._flow.source(use)
            rectifies = source and (before := self._describe(source)) and _is(before, "relu")
            exponents = [self._names.resolve(each) for each in arguments[1:]]
            is_square = all(
                type(exponent) in (int, float) and exponent == 2 for exponent in exponents
            )
            return (
                found if position == 0 and rectifies and is_square and not _writes(found) else None
            )
        if found.role is Role.MULTIPLY:
            is_valid = len(arguments) == 2 and not (position == 1 and _writes(found))
            return self._describe(found.node, position) if is_valid else None
        return found if position == 0 else None

    def skip_after(self, dropout: Found) -> Found | None:
        """Only if no code runs in between, as that might draw random numbers first."""
        use = self._flow.use(dropout.node)
        node = use and self._flow.parent[use]
        found = self._describe(node) if is_step(node) else None
        if found is None or found.role is not Role.ADD or self._flow.is_optional(dropout.node):
            return None
        arguments = self.arguments(found)
        if len(arguments) != 2 or use not in arguments or (use is arguments[1] and _writes(found)):
            return None
        if self._culprit(dropout, [found], set()) or self._flow.is_optional(found.node):
            return None
        skip = self._describe(found.node, arguments.index(use))
        return skip and skip._replace(role=Role.SKIP)

    def is_gain(self, step: Found) -> bool:
        return self._names.is_number(self.arguments(step)[1 - step.position])

    def is_bias(self, step: Found) -> bool:
        addend = self._names.resolve(self.arguments(step)[1 - step.position])
        return isinstance(addend, nn.Parameter) and addend.dim() == 1

    def _link(self, site: Site) -> None:
        gates: list[list[Found]] = []
        for step in site.steps:
            if step.role is Role.MULTIPLY and (gate := self._sigmoid_gate(step)):
                gates.append([*gate, step])
                site.callees.append(gate[-1].callee)
        own = {step.node for step in site.steps} | {gate[-2].node for gate in gates}
        culprits = {
            step.node: self._culprit(step, chain[index + 1 :], own)
            for chain in (*gates, site.steps)
            for index, step in enumerate(chain[:-1])
        }
        if any(culprits.get(step.node) for step in site.steps):
            self._claim_the_input(site, culprits)
        for step in site.steps:
            self.link(site, step, exposed=culprits.get(step.node) is not None)
            takes_a_tensor = step.role in (Role.ADD, Role.MULTIPLY)
            if step.role is Role.SKIP or (takes_a_tensor and not self._surely_fits(site, step)):
                other = short(self.arguments(step)[1 - step.position])
                site.doubts.setdefault(step.node, f"{other} has the same shape and dtype")
        for step in (step for gate in gates for step in gate[:-1]):
            is_layer = step.role is Role.LAYER
            self.link(
                site,
                step,
                exposed=culprits[step.node] is not None,
                keeps_bias=is_layer,
                fewest_elements=0,
            )

    def _sigmoid_gate(self, product: Found) -> list[Found]:
        """The sigmoid that makes the product's other factor, after its layer if it has one."""
        gate = self._producer(product, 1 - product.position)
        if not (gate and _is_sigmoid(gate)) or gate.node in self.claimed:
            return []
        self.claimed.add(gate.node)
        layer = self._producer(gate, 0)
        return [layer, gate] if layer and layer.role is Role.LAYER else [gate]

    def _culprit(self, step: Found, later: list[Found], own: set[Any]) -> ast.AST | None:
        """Code that may change a tensor, before the next step that is sure to run."""
        sure = next((each for each in later if not self._flow.is_optional(each.node)), later[-1])
        between = self._flow.between(step.node, sure.node)
        return next((node for node in between if self._may_write(node, own)), None)

    def _claim_the_input(self, site: Site, culprits: dict[Any, Any]) -> None:
        """Such code cannot reach a module's fresh result, as after a Linear wrapped by LoRA."""
        first = site.steps[0]
        if first.role is Role.LAYER:
            return
        source = self._producer(first, first.position)
        if source and isinstance(source.callee, nn.Module) and source.role is None:
            site.steps.insert(0, source._replace(role=Role.LAYER))
            culprits[source.node] = None
            return
        for step, following in zip(site.steps, site.steps[1:], strict=False):
            if culprit := culprits.get(step.node):
                site.doubts[following.node] = ""
                reason = f"{short(culprit)} runs first and may change the input"
                site.apart.append(f"{following.label}, as {reason}")

    def _surely_fits(self, site: Site, step: Found) -> bool:
        """A number, a bias, or the result of a second layer as wide, on the same input."""
        if self.is_gain(step) if step.role is Role.MULTIPLY else self.is_bias(step):
            return True
        layers = site.steps[0], self._producer(step, 1 - step.position)
        kinds = {
            layer
            and (
                getattr(layer.callee, "out_features", id(layer)),
                ast.dump(self.arguments(layer)[0]),
            )
            for layer in layers
        }
        return len(kinds) == 1

    def _may_write(self, node: ast.AST, own: set[Any]) -> bool:
        if not isinstance(node, (ast.Call, ast.AugAssign)):
            return False
        found = self._describe(node)
        if node in own:
            # An in-place step that is not deferred after all writes where it stands.
            return found is None or _writes(found)
        if isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            is_view = method.attr in _HARMLESS_METHODS
            if is_view and not isinstance(self._names.resolve(method.value), nn.Module):
                return False
        return not (isinstance(node, ast.Call) and self._names.is_number(node))


def _writes(step: Found) -> bool:
    callee = step.callee
    name = callee.name if isinstance(callee, Method) else getattr(callee, "__name__", "")
    return callee in (operator.iadd, operator.imul) or name.endswith("_")


def _is_work_beyond(node: ast.AST, steps: set[Any]) -> bool:
    is_work = isinstance(node, (ast.stmt, ast.Call, ast.BinOp, ast.Subscript))
    return is_work and node not in steps and getattr(node, "value", None) not in steps


def _is_a_batch_norm(step: Found) -> bool:
    return step.role is Role.NORM and is_batch_norm(step.callee)


def _is(step: Found, name: str) -> bool:
    activation = activation_of(step)
    return activation is not None and activation.name == name


def _is_sigmoid(step: Found) -> bool:
    return _is(step, "sigmoid")

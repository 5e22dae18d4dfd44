"""Chooses the code to search for sites: a module's methods, and the functions that they call."""

import ast
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..operations import ANCHORS, FUNCTIONS, Method, role_of
from ..runtime.links import Link
from ..runtime.rewriting import Program
from ..stock import is_from_its_package
from . import source
from .methods import MethodSites
from .names import UNKNOWN, Names
from .sites import SequentialSites, Site, stands_alone
from .source import Unreadable

_DEEPEST_CALL = 3

# Activations of torch's that have no kernel here.
_LEFT_TO_TORCH = ("rrelu", "expit", "special_expit")
# As functions, these are mostly in attention, whose classes are better left as they are.
_SOFTMAXES = ("softmax", "log_softmax", "softmin")
_ACTIVATION_NAMES = frozenset(
    {"ACT2FN", "logsigmoid", *_LEFT_TO_TORCH, *_SOFTMAXES}
    | set(nn.modules.activation.__all__) - {"MultiheadAttention"}
    | {
        callee.name if isinstance(callee, Method) else callee.__name__.lstrip("_")
        for callee, operation in FUNCTIONS.items()
        if operation.role in ANCHORS
    }
)
_ACTIVATION_PACKAGES = (
    "torch.nn.modules.activation",
    "transformers.activations",
    "timm.layers.activations",
    "timm.layers.activations_me",
)


def is_activation(value: Any) -> bool:
    """With a kernel or without."""
    if role_of(value) in ANCHORS:
        return True
    if not isinstance(value, nn.Module):
        package = getattr(value, "__module__", None) or ""
        name = getattr(value, "__name__", "") if inspect.isroutine(value) else ""
        return package.startswith("torch") and name.rstrip("_") in _ACTIVATION_NAMES
    is_other = (
        isinstance(value, nn.MultiheadAttention) or type(value).__name__ == "LinearActivation"
    )
    return not is_other and any(k.__module__ in _ACTIVATION_PACKAGES for k in type(value).__mro__)


@dataclass
class Routine:
    """One function, as one module would run it."""

    name: str
    function: FunctionType
    sites: list[Site] = field(default_factory=list)
    calls: dict[Any, "Routine"] = field(default_factory=dict)
    """By the node that calls each."""
    without_kernels: dict[Any, str] = field(default_factory=dict)
    problem: str | None = None
    mentions: frozenset[str] = frozenset()
    """The names of activations in code that cannot be read."""
    places: dict[Any, int] = field(default_factory=dict)
    switched_off: set[Any] = field(default_factory=set)
    """The nodes in branches that the model's present settings never take."""

    def walk(self) -> Iterator["Routine"]:
        yield self
        for called in self.calls.values():
            yield from called.walk()

    def program(
        self, link_for: Callable[[Site, Link], Link | None], growth: float = math.inf
    ) -> Program | None:
        """None if no link is left."""
        links = (
            (self.places.get(node, node), link_for(site, link))
            for site in self.sites
            for node, link in site.links.items()
        )
        calls = ((self.places[node], each.program(link_for)) for node, each in self.calls.items())
        kept: Any = [tuple(pair for pair in pairs if pair[1]) for pairs in (links, calls)]
        code = source.decorations(self.function, self.name)[-1].__code__
        fewest = min(
            (site.fewest_elements for each in self.walk() for site in each.sites), default=0
        )
        return (
            Program(self.function, self.name, code, int(fewest / growth), *kept)
            if any(kept)
            else None
        )


def routines(module: nn.Module, kind: type) -> Iterator[Routine]:
    """For each method of `kind`, the module's own class, that may call an activation."""
    held = {**module._modules, **vars(module)}
    wanted = _ACTIVATION_NAMES | {
        name for name, value in held.items() if name != "_modules" and _holds_activation(value)
    }
    alone = {"dropout", *(name for name, child in module._modules.items() if stands_alone(child))}
    alone |= {"batch_norm"} if module._modules else set()  # A leaf keeps its exact type.
    walks_itself = isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict))
    for name, function in methods(kind).items():
        is_wanted = wanted & _names_within(function, name) or alone & _names_within(
            function, name, 0
        )
        if (name == "forward" and walks_itself) or is_wanted:
            inner = source.decorations(function, name)[-1]
            arguments = dict.fromkeys(inner.__code__.co_varnames[:1], module)
            yield _Search(module, wanted).routine(name, function, arguments, 0)
    for name, member in _definitions(kind).items():
        if isinstance(member, (staticmethod, classmethod, property)):
            inside: Any = member.fget if isinstance(member, property) else member.__func__
            if isinstance(inside, FunctionType) and (calls := _called_activations(inside)):
                yield Routine(name, inside, problem="it is not a plain method", mentions=calls)


def _called_activations(function: FunctionType) -> frozenset[str]:
    names = _ACTIVATION_NAMES & source.names_in(function.__code__)
    return frozenset(filter(str.islower, names))


def growth(module: nn.Module) -> float:
    """How many times the size of its input a module's tensors may be, going by its layers."""
    widths = []
    for each in module.modules():
        if isinstance(each, (nn.Upsample, nn.modules.conv._ConvTransposeNd)):
            return math.inf
        if isinstance(each, nn.Linear):
            widths.append((each.in_features, each.out_features))
        elif isinstance(each, nn.modules.conv._ConvNd):
            widths.append((each.in_channels, each.out_channels))
        elif {"nx", "nf"} <= vars(each).keys():  # GPT-2's Conv1D
            widths.append((vars(each)["nx"], vars(each)["nf"]))
    narrowest = min((inputs for inputs, _ in widths), default=1)
    widest = max((outputs for _, outputs in widths), default=1)
    return max(widest / max(narrowest, 1), 1)


def _holds_activation(value: Any, depth: int = 2) -> bool:
    if type(value) in (list, tuple) or isinstance(value, nn.Module):
        members = value.children() if isinstance(value, nn.Module) else value[:64]
        if depth and any(_holds_activation(member, depth - 1) for member in members):
            return True
    return callable(value) and is_activation(value)


def _definitions(kind: type) -> dict[str, Any]:
    return {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}


def methods(kind: type) -> dict[str, FunctionType]:
    return {
        name: value
        for name, value in _definitions(kind).items()
        if isinstance(value, FunctionType) and (name == "forward" or not hasattr(nn.Module, name))
        if not name.startswith("__")
    }


def _as_function(callee: Any, name: str) -> Any:
    """A decorator may put a module in a function's place, as transformers does for hub kernels."""
    forward: Any = vars(type(callee)).get("forward") if isinstance(callee, nn.Module) else None
    wraps = isinstance(forward, FunctionType) and forward.__name__ != name
    return forward if wraps and source.decorations(forward, name)[-1].__name__ == name else callee


def _is_worth_following(function: Any) -> bool:
    if not isinstance(function, FunctionType) or role_of(function):
        return False
    package = (function.__module__ or "").partition(".")[0]
    is_method_of_torchs = package == "torch" and "." in function.__qualname__
    return is_method_of_torchs or package not in ("torch", "fused_act", *sys.stdlib_module_names)


def _names_within(function: FunctionType, name: str, depth: int = _DEEPEST_CALL) -> frozenset[str]:
    """Those that it mentions, or that the functions which it names do."""
    inner = source.decorations(function, name)[-1]
    return _cached_names(inner, inner.__code__, name, depth)


@functools.lru_cache(maxsize=1 << 14)
def _cached_names(function: FunctionType, code: CodeType, name: str, depth: int) -> frozenset[str]:
    names = source.names_in(code)
    owner = source.enclosed(function).get("__class__")
    named = [(each, _as_function(function.__globals__.get(each), each)) for each in names]
    if isinstance(owner, type) and name in names:
        named += [(name, vars(base).get(name)) for base in owner.__mro__[1:]]
    for each, called in named if depth else ():
        if _is_worth_following(called):
            names = names | _names_within(called, each, depth - 1)
    return frozenset(names)


@dataclass
class _Search:
    module: nn.Module
    wanted: frozenset[str]

    def routine(
        self, name: str, function: FunctionType, arguments: dict[str, Any], depth: int
    ) -> Routine:
        found = Routine(name, function)
        if function is nn.Sequential.forward and is_from_its_package(nn.Sequential, "forward"):
            container = next(iter(arguments.values()), None)
            if isinstance(container, nn.Sequential):
                found.sites = SequentialSites(container).sites
            return found
        inner = source.decorations(function, name)[-1]
        try:
            text = source.read(inner)
        except Unreadable as reason:
            found.problem = str(reason)
            found.mentions = self.wanted & source.names_in(inspect.unwrap(inner).__code__)
            return found
        namespace = source.namespace(inner, arguments)
        names = Names(text.flow.function, namespace)
        found.sites = MethodSites(text.flow, names).sites
        found.places = {node: place for place, node in enumerate(text.nodes)}
        for node in text.nodes:
            if (
                isinstance(node, (ast.If, ast.IfExp))
                and (truth := names.truth(node.test)) is not None
            ):
                branch = node.orelse if truth else node.body
                found.switched_off.update(
                    *map(ast.walk, branch if isinstance(branch, list) else [branch])
                )
        anchors = {node for site in found.sites for node in site.links}
        for call in (node for node in text.flow.order if isinstance(node, ast.Call)):
            callee = names.resolve(call.func)
            is_a_child = isinstance(callee, nn.Module) and not isinstance(call.func, ast.Call)
            is_softmax = callee is UNKNOWN and getattr(call.func, "attr", None) in _SOFTMAXES
            if call not in anchors and not is_a_child and (is_softmax or is_activation(callee)):
                found.without_kernels[call] = source.short(call.func)
            elif depth < _DEEPEST_CALL and (called := self._follow(call, names, depth)):
                found.calls[call] = called
        return found

    def _follow(self, call: ast.Call, names: Names, depth: int) -> Routine | None:
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
        function = _as_function(names.resolve(call.func), name)
        given = [names.resolve(each) for each in call.args]
        if isinstance(call.func, ast.Attribute) and _is_super(call.func.value):
            owner, bases = names.resolve(ast.Name("__class__")), type(self.module).__mro__
            later = bases[bases.index(owner) + 1 :] if owner in bases else ()
            function = next((vars(base)[name] for base in later if name in vars(base)), None)
            given.insert(0, self.module)
        if not _is_worth_following(function):
            return None
        keywords = {each.arg: names.resolve(each.value) for each in call.keywords if each.arg}
        is_handed_one = any(_holds_activation(each, 1) for each in (*given, *keywords.values()))
        if not (is_handed_one or self.wanted & _names_within(function, name)):
            return None
        code = source.decorations(function, name)[-1].__code__
        known = given[: next((i for i, a in enumerate(call.args) if type(a) is ast.Starred), None)]
        arguments = dict(zip(code.co_varnames[: code.co_argcount], known, strict=False)) | keywords
        arguments = {key: value for key, value in arguments.items() if value is not UNKNOWN}
        return self.routine(name, function, arguments, depth + 1)


def _is_super(expression: ast.expr) -> bool:
    return isinstance(expression, ast.Call) and getattr(expression.func, "id", None) == "super"

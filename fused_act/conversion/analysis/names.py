"""What the names in a method stand for, found without running any of the model's code.

This only guides the search for sites: each link looks again at what it is really given.
"""

import ast
import contextlib
import inspect
from collections import Counter
from types import FunctionType
from typing import Any

from torch import nn

from ..._core.spellings import reader_of
from ..operations import ANCHORS, role_of

UNKNOWN = object()
_LISTS = (nn.ModuleList, nn.Sequential)


class Names:
    def __init__(self, function: ast.FunctionDef, namespace: dict[str, Any]) -> None:
        self._known = dict(namespace)
        self._lists: dict[str, Any] = {}
        names = (node for node in ast.walk(function) if isinstance(node, ast.Name))
        stores = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
        for node in ast.walk(function):
            if isinstance(node, (ast.For, ast.comprehension)):
                self._bind(node.target, node.iter)
            elif isinstance(node, ast.Assign):
                name = getattr(node.targets[0], "id", "")
                if stores[name] == 1 and name not in namespace:
                    self._known[name] = self.resolve(node.value)

    def alternatives(self, expression: ast.expr) -> list[Any]:
        """All that a loop variable or a computed index may stand for."""
        owner = self._lists.get(expression.id) if isinstance(expression, ast.Name) else None
        if isinstance(expression, ast.Subscript) and self.resolve(expression.slice) is UNKNOWN:
            owner = self.resolve(expression.value)
        return _members(owner) or [self.resolve(expression)]

    def resolve(self, expression: ast.expr) -> Any:
        """For a loop variable or a computed index, one module of the list stands for the rest."""
        if isinstance(expression, ast.Constant):
            return expression.value
        if isinstance(expression, ast.UnaryOp) and isinstance(expression.op, ast.USub):
            value = self.resolve(expression.operand)
            return -value if isinstance(value, (int, float)) else UNKNOWN
        if isinstance(expression, ast.Name):
            return self._known.get(expression.id, UNKNOWN)
        if isinstance(expression, ast.Call):
            return self._made(expression)
        if isinstance(expression, ast.Subscript):
            owner = self.resolve(expression.value)
            if isinstance(expression.slice, ast.Slice):
                return owner if _members(owner) else UNKNOWN
            return _member(owner, self.resolve(expression.slice))
        if isinstance(expression, ast.Attribute):
            return _attribute(self.resolve(expression.value), expression.attr)
        return UNKNOWN

    def is_number(self, expression: ast.expr) -> bool:
        if isinstance(expression, ast.BinOp):
            return self.is_number(expression.left) and self.is_number(expression.right)
        if isinstance(expression, ast.Call):
            return getattr(self.resolve(expression.func), "__module__", None) == "math"
        return isinstance(self.resolve(expression), (int, float))

    def truth(self, test: ast.expr) -> bool | None:
        """For a test of one of the model's settings, how it would come out now."""
        subject = test.left if isinstance(test, ast.Compare) else test
        if not isinstance(subject, ast.Attribute) or subject.attr == "training":
            return None
        value = self.resolve(subject)
        if not isinstance(test, ast.Compare):
            return value if type(value) is bool else None
        others = [self.resolve(each) for each in test.comparators]
        if type(value) is str and list(map(type, others)) == [str]:
            return {ast.Eq: [value] == others, ast.NotEq: [value] != others}.get(type(test.ops[0]))
        if value is UNKNOWN or others != [None]:
            return None
        return {ast.Is: value is None, ast.IsNot: value is not None}.get(type(test.ops[0]))

    def _made(self, call: ast.Call) -> Any:
        """For `nn.ReLU()(x)`, a module like the one that each call makes."""
        kind, values = self.resolve(call.func), [*call.args, *(k.value for k in call.keywords)]
        is_torchs = isinstance(kind, type) and kind.__module__ == nn.ReLU.__module__
        if not is_torchs or kind in (nn.PReLU, nn.MultiheadAttention):
            return UNKNOWN
        known = [self.resolve(value) for value in values]
        keywords = zip((str(k.arg) for k in call.keywords), known[len(call.args) :], strict=True)
        with contextlib.suppress(TypeError, AssertionError, ValueError):
            if not any(value is UNKNOWN for value in known):
                return kind(*known[: len(call.args)], **dict(keywords))
        return UNKNOWN

    def _bind(self, target: ast.expr, items: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._lists[target.id] = self.resolve(items)
            self._known[target.id] = _member(self._lists[target.id], UNKNOWN)
        elif isinstance(target, ast.Tuple) and isinstance(items, ast.Call):
            skipped = {"enumerate": 1, "zip": 0}.get(ast.unparse(items.func), len(target.elts))
            for part, source in zip(target.elts[skipped:], items.args, strict=False):
                self._bind(part, source)


def _is_module(owner: Any) -> bool:
    return isinstance(owner, nn.Module) and isinstance(owner._modules, dict)  # Not TorchScript's.


def _attribute(owner: Any, name: str) -> Any:
    """Properties and `__getattr__` are code, and so are not followed."""
    members = {**owner._parameters, **owner._modules} if _is_module(owner) else {}
    found = members[name] if name in members else inspect.getattr_static(owner, name, UNKNOWN)
    is_method = isinstance(found, FunctionType) and name not in getattr(owner, "__dict__", ())
    is_descriptor = hasattr(type(found), "__get__") and not isinstance(found, FunctionType)
    return UNKNOWN if (is_method and not isinstance(owner, type)) or is_descriptor else found


def _members(owner: Any) -> list[Any]:
    if isinstance(owner, (*_LISTS, nn.ModuleDict)):
        return list(owner._modules.values())
    return list(owner) if type(owner) in (list, tuple) else []


def _member(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict) and isinstance(key, str):
        found = dict.get(owner, key, UNKNOWN)
        # transformers' table of activations holds classes, and hands out new instances.
        is_made = type(owner).__name__ == "ClassInstantier" and isinstance(found, type)
        return found() if is_made and reader_of(found) else found
    if isinstance(owner, nn.ModuleDict) and isinstance(key, str):
        return owner._modules.get(key, UNKNOWN)
    members = _members(owner)
    if isinstance(key, int) and -len(members) <= key < len(members):
        return members[key]
    modules = [member for member in members if isinstance(member, nn.Module)]
    activations = [module for module in modules if role_of(module) in ANCHORS]
    return next(iter(activations or modules), UNKNOWN)

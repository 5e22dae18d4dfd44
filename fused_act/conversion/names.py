"""What the names in a method stand for, found without running any of the model's code.

This only guides the search for sites: each link looks again at what it is really given.
"""

import ast
from typing import Any

from torch import nn

UNKNOWN = object()
_LISTS = (nn.ModuleList, nn.Sequential)


class Names:
    def __init__(self, function: ast.FunctionDef, namespace: dict[str, Any]) -> None:
        self._known = dict(namespace)
        for node in ast.walk(function):
            if isinstance(node, ast.For):
                self._bind(node.target, node.iter)

    def resolve(self, expression: ast.expr) -> Any:
        """For a loop variable or a computed index, the list's first module stands for the rest."""
        if isinstance(expression, ast.Constant):
            return expression.value
        if isinstance(expression, ast.UnaryOp) and isinstance(expression.op, ast.USub):
            value = self.resolve(expression.operand)
            return -value if isinstance(value, (int, float)) else UNKNOWN
        if isinstance(expression, ast.Name):
            return self._known.get(expression.id, UNKNOWN)
        if isinstance(expression, ast.Subscript):
            owner = self.resolve(expression.value)
            if isinstance(expression.slice, ast.Slice):
                return owner if isinstance(owner, _LISTS) else UNKNOWN
            return _member(owner, self.resolve(expression.slice))
        if isinstance(expression, ast.Attribute):
            owner, name = self.resolve(expression.value), expression.attr
            members = {**owner._parameters, **owner._modules} if _is_module(owner) else {}
            return getattr(owner, "__dict__", {}).get(name, members.get(name, UNKNOWN))
        return UNKNOWN

    def is_number(self, expression: ast.expr) -> bool:
        if isinstance(expression, ast.BinOp):
            return self.is_number(expression.left) and self.is_number(expression.right)
        if isinstance(expression, ast.Call):
            return getattr(self.resolve(expression.func), "__module__", None) == "math"
        return isinstance(self.resolve(expression), (int, float))

    def _bind(self, target: ast.expr, items: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._known[target.id] = _member(self.resolve(items), 0)
        elif isinstance(target, ast.Tuple) and isinstance(items, ast.Call):
            skipped = {"enumerate": 1, "zip": 0}.get(ast.unparse(items.func), len(target.elts))
            for part, source in zip(target.elts[skipped:], items.args, strict=False):
                self._bind(part, source)


def _is_module(owner: Any) -> bool:
    return isinstance(owner, nn.Module) and isinstance(owner._modules, dict)  # Not TorchScript's.


def _member(owner: Any, key: Any) -> Any:
    if isinstance(owner, nn.ModuleDict) and isinstance(key, str):
        return owner._modules.get(key, UNKNOWN)
    if not isinstance(owner, _LISTS) or len(owner) == 0:
        return UNKNOWN
    return owner[key if isinstance(key, int) and -len(owner) <= key < len(owner) else 0]

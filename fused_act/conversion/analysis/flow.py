"""Where the value of an expression goes, in a method's source.

A step can only be deferred if its value reaches exactly one later step, and nothing else.
"""

import ast
from collections.abc import Iterator
from typing import TypeGuard

Step = ast.Call | ast.BinOp | ast.AugAssign
"""The source of one step. An augmented assignment is a statement, but has a value like the rest."""

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)
_CONDITIONAL = (
    *(ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.NamedExpr),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_SCOPES = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    *_CONDITIONAL[3:4],
    *_CONDITIONAL[5:],
)


def is_step(node: ast.AST | None) -> TypeGuard[Step]:
    return isinstance(node, Step)


def operands(step: Step) -> list[ast.expr]:
    """Of a call, its positional arguments."""
    if isinstance(step, ast.Call):
        return step.args
    return [step.left, step.right] if isinstance(step, ast.BinOp) else [step.target, step.value]


def _in_evaluation_order(node: ast.AST) -> Iterator[ast.AST]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        children.reverse()
    for child in children:
        yield from _in_evaluation_order(child)
    yield node


def _mentions(node: ast.AST, name: str) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id == name]


def _assigned_name(statement: ast.AST) -> ast.Name | None:
    target: ast.AST | None = None
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target = statement.targets[0]
    elif isinstance(statement, ast.AugAssign) or (
        isinstance(statement, ast.AnnAssign) and statement.value
    ):
        target = statement.target
    return target if isinstance(target, ast.Name) else None


def _reads(node: ast.AST, name: str) -> list[ast.Name]:
    """With augmented assignments and `del`, which need the old value too."""
    augmented = [n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign)]
    return [n for n in _mentions(node, name) if not isinstance(n.ctx, ast.Store) or n in augmented]


def _only_assigns(statement: ast.stmt) -> bool:
    """Such a statement cannot leave the block, or switch a mode."""
    if isinstance(statement, ast.If):
        return all(map(_only_assigns, (*statement.body, *statement.orelse)))
    if isinstance(statement, ast.Assign):
        stores = (n for target in statement.targets for n in ast.walk(target))
        return not any(isinstance(n, (ast.Attribute, ast.Subscript)) for n in stores)
    return _assigned_name(statement) is not None


def optional_step(statement: ast.AST) -> ast.Assign | None:
    """The assignment of `if condition: x = step(x)`, where nothing else reads x."""
    if not isinstance(statement, ast.If) or statement.orelse or len(statement.body) != 1:
        return None
    assignment, target = statement.body[0], _assigned_name(statement.body[0])
    if not (
        target and isinstance(assignment, ast.Assign) and isinstance(assignment.value, ast.Call)
    ):
        return None
    reads = _reads(statement, target.id)
    return assignment if len(reads) == 1 and reads == assignment.value.args[:1] else None


class Flow:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.order = [n for statement in function.body for n in _in_evaluation_order(statement)]
        self.time = {node: time for time, node in enumerate(self.order)}
        self.parent = {
            child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)
        }
        self._shared = {
            name.id
            for node in self.order
            if isinstance(node, _SCOPES)
            for name in ast.walk(node)
            if isinstance(name, ast.Name)
        }
        for node in self.order:
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._shared.update(node.names)
        self._use: dict[ast.AST, ast.AST] = {}
        self._in_branches: dict[ast.AST, list[Step]] = {}
        self.used_elsewhere: dict[ast.AST, ast.AST] = {}
        """For a read of a variable that has other readers, the step that made its value."""
        for node in self.order:
            if is_step(node) and self._always_runs(node):
                self._follow(node)
        self._source = {use: step for step, use in self._use.items()}

    def use(self, step: Step) -> ast.AST | None:
        """The one expression that the step's value becomes: the step itself, or a variable."""
        return self._use.get(step)

    def source(self, expression: ast.AST) -> Step | None:
        """The step whose value reaches this expression, and nothing else."""
        step = self._source.get(expression)
        return step if is_step(step) else None

    def sources_in_branches(self, expression: ast.AST) -> list[Step]:
        """The steps that end a branch of an `if`, and whose value then reaches only this."""
        return self._in_branches.get(expression, [])

    def between(self, first: ast.AST, second: ast.AST) -> list[ast.AST]:
        """What may run after the first and before the second."""
        untaken = {
            node
            for test, outcome in self.conditions(first)
            for statement in getattr(self.parent[test], "orelse", []) * outcome
            for node in ast.walk(statement)
        }
        return [n for n in self.order[self.time[first] + 1 : self.time[second]] if n not in untaken]

    def conditions(self, node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
        """The test of each `if` around it, and how that has to come out."""
        for outer in self.ancestors(node):
            if isinstance(outer, ast.If) and node is not outer.test:
                yield outer.test, node in outer.body
            node = outer

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node is not self.function:
            node = self.parent[node]
            yield node

    def in_nested_scope(self, node: ast.AST) -> bool:
        return any(isinstance(n, _SCOPES) and n is not self.function for n in self.ancestors(node))

    def _statement(self, node: ast.AST) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def is_optional(self, step: ast.AST) -> bool:
        """If it is skipped, its input goes wherever its value would have."""
        assignment = optional_step(self.parent[self._statement(step)])
        return assignment is not None and assignment.value is step

    def _always_runs(self, node: ast.AST) -> bool:
        """Once each time its statement does, and where no handler could see a half-made chain."""
        if self.in_nested_scope(node) or not isinstance(self._statement(node), _SIMPLE):
            return False
        return not any(
            isinstance(n, _CONDITIONAL) or type(n).__name__.startswith("Try")
            for n in self.ancestors(node)
        )

    def _following(self, statement: ast.AST) -> list[ast.stmt]:
        for _, block in ast.iter_fields(self.parent[statement]):
            if isinstance(block, list) and statement in block:
                return block[block.index(statement) + 1 :]
        return []

    def _follow(self, step: Step) -> None:
        statement = self._statement(step)
        target = _assigned_name(statement)
        is_whole = step is statement or (
            not isinstance(statement, ast.AugAssign) and getattr(statement, "value", None) is step
        )
        if not is_whole:
            self._use[step] = step
        if not is_whole or target is None or target.id in self._shared:
            return
        last: ast.AST = self.parent[statement] if self.is_optional(step) else statement
        own = last
        while not self._following(last) and isinstance(self.parent[last], ast.If):
            last = self.parent[last]
        following = self._following(last)
        reader = next((s for s in following if _mentions(s, target.id)), None)
        reads = _reads(reader, target.id) if reader else []
        if reader is None or not reads:
            return
        between = following[: following.index(reader)]
        optional = optional_step(reader)
        if optional is not None and _mentions(optional.targets[0], target.id):
            reader = optional
        if len(reads) > 1 or self._is_read_after(reader, target.id):
            self.used_elsewhere.update(dict.fromkeys(reads if last is own else (), step))
            return
        is_direct = self._statement(reads[0]) is reader and self._always_runs(reads[0])
        if not (is_direct and all(map(_only_assigns, between))):
            return
        if last is own:
            self._use[step] = reads[0]
        elif not self.is_optional(step):
            self._in_branches.setdefault(reads[0], []).append(step)

    def _is_read_after(self, statement: ast.stmt, name: str) -> bool:
        assigned = _assigned_name(statement)
        if isinstance(statement, ast.Return) or (assigned is not None and assigned.id == name):
            return False
        if any(isinstance(n, (ast.For, ast.While)) for n in self.ancestors(statement)):
            return len(_reads(self.function, name)) > 1
        for node in (statement, *self.ancestors(statement)):
            for later in [] if node is self.function else self._following(node):
                if _reads(later, name):
                    return True
                assigned = _assigned_name(later)
                if isinstance(later, ast.Return) or (assigned is not None and assigned.id == name):
                    return False
        return False

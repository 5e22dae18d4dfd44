"""Compiles a function again, with the steps of its sites going through links.

No statement moves, and none but those steps changes, so branches, loops and casts stay live. The
original body stands beside the new one, for the calls that fusion cannot serve or would slow down.
"""

import ast
import copy
import functools
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._core.extension import native
from ..analysis import source
from ..analysis.flow import operands, optional_step
from .links import Link
from .pending import force
from .watchers import is_private, is_traced

_PARTS = "_fused_act"
_CALL = nn.Module.__call__


class Program(NamedTuple):
    """All that a rewritten function depends on. It refers to no module."""

    function: Any
    name: str
    code: CodeType
    """Of the function behind any decorators."""
    fewest_elements: int
    """Of its first argument."""
    links: tuple[tuple[int, Link], ...]
    """By the step's place among the source's nodes, or in a Sequential."""
    calls: tuple[tuple[int, "Program"], ...]


class Rewritten:
    """Stands for a function, for as long as that has not been patched or reloaded."""

    def __init__(self, program: Program) -> None:
        self.original, self.code = program.function, program.code
        *wrappers, self.inner = source.decorations(program.function, program.name)
        self.fewest_elements = program.fewest_elements
        self.steps: dict[int, Any] = dict(program.links)
        self.steps |= {place: rewritten(called) for place, called in program.calls}
        fused = _sequential(self) if self.original is nn.Sequential.forward else _rewrite(self)
        replaced = self.inner
        for wrapper in reversed(wrappers):
            fused, replaced = _rewrap(wrapper, replaced, fused), wrapper
        self.fused = fused

    force = staticmethod(force)

    def in_place_of(self, found: Any) -> Any:
        callee = _method_behind(found) if isinstance(found, nn.Module) else found
        is_method = type(callee) is MethodType
        function = callee.__func__ if is_method else callee
        if function is not self.original or self.inner.__code__ is not self.code:
            return found
        return MethodType(self.fused, callee.__self__) if is_method else self.fused

    def declines(self, input: Any) -> bool:
        """Compilers do their own fusing."""
        if is_dynamo_compiling() or native is None or native.is_small(input, self.fewest_elements):
            return True
        return not native.is_eager() and is_traced()


rewritten = functools.lru_cache(maxsize=1024)(Rewritten)


def _method_behind(module: nn.Module) -> Any:
    """For a module in a function's place. Hugging Face's passes calls to the model's own copy."""
    copies = getattr(type(module).forward, "__globals__", {}).get("_ACTIVE_KERNEL_FUNCS")
    own = ((copies and copies.get()) or {}).get(id(module), (module,))[0]
    is_direct = is_private(module) and is_private(own) and type(own).__call__ is _CALL
    return own.forward if is_direct else None


def _sequential(parts: Rewritten) -> Any:
    links = parts.steps

    def forward(self: nn.Sequential, input: Any) -> Any:
        if parts.declines(input):
            for module in self:
                input = module(input)
            return input
        for place, module in enumerate(self):
            input = links[place].call(module, input) if place in links else module(force(input))
        return force(input)

    return functools.wraps(nn.Sequential.forward)(forward)


def _rewrite(parts: Rewritten) -> FunctionType:
    """The links come in as the default of an added keyword."""
    old = parts.inner
    text = source.read(old)
    module, tree = copy.deepcopy((text.module, text.flow.function))
    nodes = list(ast.walk(tree))
    untouched = copy.deepcopy(tree.body)
    redirect = _Redirect({nodes[place]: (place, step) for place, step in parts.steps.items()}, tree)
    linked = [redirect.visit(statement) for statement in tree.body]
    inputs = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)][1:2] or ["None"]
    declines = ast.parse(f"{_PARTS}.declines({inputs[0]})", mode="eval").body
    for node in ast.walk(declines):
        ast.copy_location(node, tree.body[0])
    tree.body = [ast.copy_location(ast.If(declines, untouched, linked), tree.body[0])]
    tree.args.kwonlyargs.append(ast.arg(_PARTS))
    tree.args.kw_defaults.append(None)
    code = source.compile_like(ast.fix_missing_locations(module), old.__code__)
    assert code is not None
    cells = dict(zip(old.__code__.co_freevars, old.__closure__ or (), strict=True))
    new = _like(old, code, tuple(cells[name] for name in code.co_freevars))
    new.__kwdefaults__ = {**(old.__kwdefaults__ or {}), _PARTS: parts}
    return new


def _rewrap(wrapper: FunctionType, old: FunctionType, new: FunctionType) -> FunctionType:
    """The decorator's own code and state, around another function."""
    held = source.enclosed(wrapper)
    cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
    closure = tuple(CellType(new) if held.get(name) is old else cell for name, cell in cells)
    return _like(wrapper, wrapper.__code__, closure)


def _like(old: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> FunctionType:
    new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, closure)
    new.__kwdefaults__ = old.__kwdefaults__
    functools.update_wrapper(new, old)
    return new


def _part(name: str, place: int | None = None) -> ast.expr:
    parts: ast.expr = ast.Name(_PARTS, ast.Load())
    if place is not None:
        parts = ast.Subscript(
            ast.Attribute(parts, "steps", ast.Load()), ast.Constant(place), ast.Load()
        )
    return ast.Attribute(parts, name, ast.Load())


class _Redirect(ast.NodeTransformer):
    def __init__(self, steps: dict[Any, tuple[int, Any]], function: ast.FunctionDef) -> None:
        self._steps = steps
        inner = (
            node for node in ast.walk(function) if isinstance(node, (ast.FunctionDef, ast.ClassDef))
        )
        self._nested = {each for node in inner if node is not function for each in ast.walk(node)}

    def visit(self, node: Any) -> Any:
        if isinstance(node, (ast.Global, ast.Nonlocal)) and node not in self._nested:
            return ast.copy_location(ast.Pass(), node)  # The untouched body has declared it.
        optional = optional_step(node)
        ends_a_chain = (
            optional and optional.value in self._steps and self._ends_a_chain(optional.value)
        )
        self.generic_visit(node)
        if optional and ends_a_chain:
            name = optional.targets[0]
            assert isinstance(name, ast.Name)
            forced = ast.Call(_part("force"), [ast.Name(name.id, ast.Load())], [])
            node.orelse = [ast.copy_location(ast.Assign([name], forced), node)]
        return ast.copy_location(self._linked(node), node) if node in self._steps else node

    def _ends_a_chain(self, node: ast.AST) -> bool:
        link = self._steps[node][1]
        return isinstance(link, Link) and link.is_last and not link.is_first

    def _linked(self, node: Any) -> Any:
        place, link = self._steps[node]
        if not isinstance(link, Link):
            callee = ast.Call(_part("in_place_of", place), [node.func], [])
            return ast.Call(callee, node.args, node.keywords)
        target = _part("call" if link.callee is None else "apply", place)
        if isinstance(node, ast.AugAssign):
            assert isinstance(node.target, ast.Name)
            call = ast.Call(target, [ast.Name(node.target.id, ast.Load()), node.value], [])
            return ast.Assign([node.target], call)
        if isinstance(node, ast.BinOp):
            return ast.Call(target, operands(node), [])
        first = node.func if link.callee is None else node.func.value
        return ast.Call(target, [first, *node.args], node.keywords)

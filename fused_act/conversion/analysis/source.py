"""Reads a function's source, behind its decorators, and checks it against the code that runs."""

import ast
import contextlib
import dis
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from .flow import Flow

_INTROSPECTION = {"locals", "vars", "eval", "exec", "_getframe", "currentframe"}


class Unreadable(Exception):
    """Says why a function's source cannot be trusted."""


class Source(NamedTuple):
    module: ast.Module
    """The function, inside as much of its file as decides its scopes and its mangled names."""
    flow: Flow
    nodes: list[ast.AST]
    """The function's, in the order of `ast.walk`."""


def enclosed(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def decorations(function: FunctionType, name: str) -> list[FunctionType]:
    """The function, and then each one that it holds and wraps."""
    found = [function]
    while True:
        held = [each for each in enclosed(found[-1]).values() if isinstance(each, FunctionType)]
        wrapped = vars(found[-1]).get("__wrapped__")
        inner = [each for each in held if each is wrapped]
        if not inner and found[-1].__code__.co_name != name:
            inner = [each for each in held if each.__name__ == name]
        if not inner or inner[0] in found:
            return found
        found.append(inner[0])


def read(function: FunctionType) -> Source:
    code = function.__code__
    if "__wrapped__" in vars(function):
        raise Unreadable("its decorator hides it")
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        raise Unreadable("it is a generator")
    if _INTROSPECTION & set(code.co_names):
        raise Unreadable("it looks at its own variables")
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    if not text:
        raise Unreadable("its source is not available")
    return _find(code, text)


def namespace(function: FunctionType, arguments: dict[str, Any]) -> dict[str, Any]:
    """The names whose values are known before the function runs."""
    code = function.__code__
    own = {*code.co_varnames, *code.co_cellvars}
    names = {name: value for name, value in function.__globals__.items() if name not in own}
    return names | enclosed(function) | arguments


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        raise Unreadable("its source has changed since it was loaded") from None


@functools.lru_cache(maxsize=1024)
def _find(code: CodeType, text: str) -> Source:
    body = _parse(text).body
    for statement in (each for each in body if (each.end_lineno or 0) >= code.co_firstlineno):
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and _first_line(node) == code.co_firstlineno:
                futures = [n for n in body if getattr(n, "module", None) == "__future__"]
                module = ast.Module([*futures, statement], [])
                compiled = compile_like(module, code)
                if compiled is not None and list(_meaning(compiled)) == list(_meaning(code)):
                    return Source(module, Flow(node), list(ast.walk(node)))
                raise Unreadable("its source differs from the code that was loaded")
    raise Unreadable("its source is not available")


def _first_line(function: ast.FunctionDef) -> int:
    return min([function.lineno, *(node.lineno for node in function.decorator_list)])


def compile_like(module: ast.Module, like: CodeType) -> CodeType | None:
    codes = [compile(module, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno):
            return code
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return None


def _meaning(code: CodeType) -> Iterator[Any]:
    """Its instructions, less the ways of calling a method that depend on the file's imports."""
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), instruction.argval
        if isinstance(value, CodeType):
            yield from _meaning(value)
        elif name not in ("PUSH_NULL", "EXTENDED_ARG"):
            yield name, None if instruction.opcode in (*dis.hasjrel, *dis.hasjabs) else repr(value)


def short(node: ast.AST) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 40 else f"{text[:37]}..."

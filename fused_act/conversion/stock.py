"""Tells a library's own function from one that has been patched in its place."""

import os
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any


class Stock:
    """An attribute of a class or a Python module, as its package defined it."""

    __slots__ = ("function", "name", "owner")

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.function = owner, name, None
        self.adopt()

    def adopt(self) -> bool:
        """It may have been patched before we first looked, and restored since."""
        if self.function is None and is_from_its_package(self.owner, self.name):
            self.function = getattr(self.owner, self.name)
            return True
        return False


def is_from_its_package(owner: Any, name: str) -> bool:
    function = getattr(owner, name)
    if isinstance(function, (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)):
        return True
    if isinstance(owner, ModuleType):
        path = owner.__name__
    else:
        path = next(base for base in owner.__mro__ if name in vars(base)).__module__
    folder = os.path.dirname(sys.modules[path.partition(".")[0]].__file__ or "")
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(folder + os.sep)


def patched(relied_on: Iterable[Stock]) -> Stock | None:
    for stock in relied_on:
        if getattr(stock.owner, stock.name) is not stock.function and not stock.adopt():
            return stock
    return None

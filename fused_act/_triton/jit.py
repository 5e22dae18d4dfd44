"""The decorator for the functions that the extension launches."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """No number specialises the kernel: new shapes would compile it again, and the extension
    tells compiled kernels apart by their pointers and constants alone."""
    parameters = inspect.signature(function).parameters.values()
    numbers = [each.name for each in parameters if isinstance(each.annotation, tl.dtype)]
    return triton.jit(do_not_specialize=numbers)(function)

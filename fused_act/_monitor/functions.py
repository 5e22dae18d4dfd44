"""Sees the activations that a module calls as torch's functions or as tensor methods."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.activation import Activation
from ..conversion.operations import FUNCTIONS, Role, read_step

_ACTIVATIONS = frozenset(
    callee for callee, operation in FUNCTIONS.items() if operation.role is Role.ACTIVATION
)


class FunctionWatcher(TorchFunctionMode):
    fused_act_onlooker = True
    """The extension looks for this, and then runs its kernels as if there were no mode."""

    def __init__(self, report: Callable[[Activation, Any, Tensor], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        if torch.compiler.is_compiling() or function not in _ACTIVATIONS:
            return output
        settings = {name: value for name, value in (kwargs or {}).items() if name != "input"}
        step = read_step(Role.ACTIVATION, function, args[1:], settings)
        if step is not None and type(output) is Tensor:
            self._report(step[0], args, output)
        return output

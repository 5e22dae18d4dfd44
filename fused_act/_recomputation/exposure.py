"""Notices code that takes hold of an activation's memory behind autograd's back."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .packing import FEWEST_ELEMENTS, Checks

_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_TO_NUMPY = (Tensor.numpy, Tensor.__array__)


class ExposureWatcher(TorchFunctionMode):
    """A write such as `y.data.clamp_(-6, 6)` may change nothing in the call that is checked."""

    fused_act_onlooker = True

    def __init__(self, checks: Checks) -> None:
        super().__init__()
        self._checks = checks

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_compiling():
            if function == _DATA:
                self._checks.is_exposed |= args[0].grad_fn is not None
            elif function in _TO_NUMPY:
                self._checks.is_exposed |= args[0].numel() >= FEWEST_ELEMENTS
        return function(*args, **kwargs or {})

"""Where a thread is in the model, which tells a module's call sites apart."""

import sys
import threading
from collections import Counter
from collections.abc import Container
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..nn import BatchNormAct

CHANNELS_FIRST = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.GroupNorm,
    BatchNormAct,
)
FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)


class Running(NamedTuple):
    module: nn.Module
    watches_functions: bool
    frame: FrameType


class Progress(threading.local):
    def __init__(self) -> None:
        self.modules: list[Running] = []
        self.watches_functions = False
        self.is_announced = False
        """A fused call is running, and its own steps are not to be counted again."""
        self.step = 0
        self.calls: Counter[str] = Counter()
        """Of each module, in this pass through the model."""
        self.last_layer: nn.Module | None = None
        self.random_state: Tensor | None = None
        """From before the `BiasAct` that is running."""
        self._places: set[Any] = set()

    def running(self) -> Running | None:
        """The innermost module. An interrupt ends calls without their forward hooks."""
        while self.modules:
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame is not self.modules[-1].frame:
                frame = frame.f_back
            if frame is not None:
                return self.modules[-1]
            self.modules.pop()
            self.is_announced = False
        return None

    def start_pass(self, step: int) -> None:
        self.step = step
        self.calls.clear()

    def starts_a_pass(self, module: nn.Module, watched: Container[int]) -> bool:
        """For a call from `model.forward` or another method, whose start no hook sees.

        A pass ends when a module is called again from the same place in the model's code.
        """
        place: list[Any] = [id(module)]
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and id(owner) in watched:
                place.append((frame.f_code, frame.f_lasti))
        is_new = not self._places or tuple(place) in self._places
        if is_new:
            self._places.clear()
        self._places.add(tuple(place))
        return is_new

    def forget_places(self) -> None:
        self._places.clear()

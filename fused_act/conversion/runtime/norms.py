"""A batch norm that a chain has deferred, as a module or as a call of `F.batch_norm`."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..._core.activations import Activation
from ..._core.routing import batch_norm_act
from ...nn import run_batch_norm


class ModuleNorm(NamedTuple):
    module: Any
    dimensions: tuple[int, ...]

    def alone(self, x: Tensor) -> Tensor:
        return self.module.forward(x)

    def fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        return run_batch_norm(self.module, x, activation, residual)

    def statistics(self) -> list[Tensor]:
        return list(self.module.buffers())


class FunctionNorm(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @property
    def dimensions(self) -> tuple[int, ...]:
        return 2, 3, 4, 5

    def alone(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, *self)

    def fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        return batch_norm_act(activation, x, self[:2], *self[2:], residual)

    def statistics(self) -> list[Tensor]:
        return [tensor for tensor in self[:2] if tensor is not None]

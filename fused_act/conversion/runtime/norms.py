"""A norm that a chain has deferred, as a module or as a call of torch's function."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.activation import Activation
from ..._core.norms import batch_norm_act, group_norm_act, has_small_planes, run_batch_norm

FEWEST_IN_A_CHANNEL = 32


class ModuleBatchNorm(NamedTuple):
    module: Any
    dimensions: tuple[int, ...]

    def takes(self, x: Tensor) -> bool:
        return x.dim() in self.dimensions

    def alone(self, x: Tensor) -> Tensor:
        return self.module.forward(x)

    def fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        return run_batch_norm(self.module, x, activation, residual)

    def statistics(self) -> list[Tensor]:
        return list(self.module.buffers())


class FunctionBatchNorm(NamedTuple):
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def takes(self, x: Tensor) -> bool:
        return 2 <= x.dim() <= 5

    def alone(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, *self)

    def fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        return batch_norm_act(activation, x, self[:2], *self[2:], residual)

    def statistics(self) -> list[Tensor]:
        return [tensor for tensor in self[:2] if tensor is not None]


class FunctionGroupNorm(NamedTuple):
    num_groups: int
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5

    def takes(self, x: Tensor) -> bool:
        """On a GPU, torch's result is contiguous whatever the input's layout."""
        return x.is_cpu or x.is_contiguous()

    def alone(self, x: Tensor) -> Tensor:
        return F.group_norm(x, *self)

    def fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        assert residual is None
        return group_norm_act(activation, x, *self)

    def statistics(self) -> list[Tensor]:
        return []


class InstanceNorm(NamedTuple):
    module: Any
    dimensions: int

    def takes(self, x: Tensor) -> bool:
        """torch's result is always contiguous."""
        is_usual = x.dim() == self.dimensions and x.size(1) == self.module.num_features
        if not (is_usual and x.is_contiguous()):
            return False
        return math.prod(x.shape[2:]) > 1

    def alone(self, x: Tensor) -> Tensor:
        return self.module.forward(x)

    def fused(self, x: Tensor, activation: Activation, residual: Tensor | None) -> Tensor:
        assert residual is None
        norm = self.module
        settings = (x.size(1), norm.weight, norm.bias, norm.eps)
        # CUDA's autocast widens group norm, but not instance norm.
        with torch.autocast("cuda", enabled=False) if x.is_cuda else contextlib.nullcontext():
            return group_norm_act(activation, x, *settings)

    def statistics(self) -> list[Tensor]:
        return []


BatchNorm = ModuleBatchNorm | FunctionBatchNorm
Norm = BatchNorm | FunctionGroupNorm | InstanceNorm


def is_too_small(norm: Norm, x: Tensor) -> bool:
    """A fused norm keeps five numbers for each channel, and a group norm for each sample's."""
    if isinstance(norm, BatchNorm):
        return x.numel() < FEWEST_IN_A_CHANNEL * x.size(1)
    return has_small_planes(x)


def read_group_norm(module: nn.GroupNorm) -> FunctionGroupNorm:
    return FunctionGroupNorm(module.num_groups, module.weight, module.bias, module.eps)


def read_instance_norm(dimensions: int, module: Any) -> InstanceNorm | None:
    """One that keeps running statistics is left to torch."""
    has_statistics = module.track_running_stats or module.running_mean is not None
    return None if has_statistics else InstanceNorm(module, dimensions)

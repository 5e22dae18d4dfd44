"""Patterns as a model would spell them, for timing `convert` by itself."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conversion import convert
from ..conversion.converted import conversion_of


class ResidualReLU(nn.Module):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return F.relu(x + residual)


class LeakyGain(nn.Module):
    def __init__(self, slope: float, gain: float) -> None:
        super().__init__()
        self.slope, self.gain = slope, gain

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        return F.leaky_relu(x + bias, self.slope) * self.gain


class ReLUDropout(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(p)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        return self.dropout(F.relu(x + bias))


class GatedTanh(nn.Module):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return torch.tanh(x) * torch.sigmoid(gate)


class SwiGLU(nn.Module):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return F.silu(x) * gate


def lazily(model: nn.Module) -> Callable[..., Tensor]:
    """Converts `model` at the first call, whose arguments are its example."""

    def call(*arguments: Tensor) -> Tensor:
        if conversion_of(model) is None:
            convert(model, *(argument.detach() for argument in arguments))
        return model(*arguments)

    return call

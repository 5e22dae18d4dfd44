"""Patterns as a model would spell them, for timing `convert` by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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

"""Drop-in subclasses of torch's activation modules, and modules for the fused operations.

TorchScript compiles only the first branch of each drop-in's `forward`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import functional
from ._core.activations import MODULES, NAMED, Activation, resolve, step_form
from ._core.chain import Chain, check_scalars, is_symbolic
from ._core.hooks import has_hooks
from ._core.norm_holder import NormHolder
from ._core.routing import activate, batch_norm_act


class ReLU(nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.relu(input, self.inplace)
        else:
            return activate(NAMED["relu"], input, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.leaky_relu(input, self.negative_slope, self.inplace)
        else:
            return activate(Activation("leaky_relu", self.negative_slope), input, self.inplace)


class Threshold(nn.Threshold):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.threshold(input, self.threshold, self.value, self.inplace)
        else:
            return activate(
                Activation("threshold", self.threshold, self.value), input, self.inplace
            )


class ReLU6(nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # noqa: SIM114
            return F.hardtanh(input, self.min_val, self.max_val, self.inplace)
        elif self.min_val != 0 or self.max_val != 6:
            return F.hardtanh(input, self.min_val, self.max_val, self.inplace)
        else:
            return activate(NAMED["relu6"], input, self.inplace)


class Sigmoid(nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.sigmoid(input)
        else:
            return activate(NAMED["sigmoid"], input)


class Tanh(nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.tanh(input)
        else:
            return activate(NAMED["tanh"], input)


class ELU(nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.elu(input, self.alpha, self.inplace)
        else:
            return functional.elu(input, self.alpha, self.inplace)


class SELU(nn.SELU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.selu(input, self.inplace)
        else:
            return activate(NAMED["selu"], input, self.inplace)


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.gelu(input, approximate=self.approximate)
        else:
            return functional.gelu(input, self.approximate)


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.silu(input, self.inplace)
        else:
            return activate(NAMED["silu"], input, self.inplace)


class Softplus(nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softplus(input, self.beta, self.threshold)
        else:
            return functional.softplus(input, self.beta, self.threshold)


class Softmax(nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softmax(input, self.dim)
        else:
            return functional.softmax(input, self.dim)


class GLU(nn.GLU):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.glu(input, self.dim)
        else:
            return functional.glu(input, self.dim)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.dropout(input, self.p, self.training, self.inplace)
        else:
            return functional.dropout(input, self.p, self.training, self.inplace)


class SquaredReLU(nn.Module):
    """`relu(x) ** 2`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.squared_relu(input)


class Step(nn.Module):
    """1 where `x >= 0`, else 0. Its gradient is 0, or with `straight_through` 1 on [-1, 1]."""

    def __init__(self, straight_through: bool = False) -> None:
        super().__init__()
        self.straight_through = straight_through

    def forward(self, input: Tensor) -> Tensor:
        return functional.step(input, self.straight_through)

    def extra_repr(self) -> str:
        return "straight_through=True" if self.straight_through else ""


# Our replacement for each of torch's modules.
DROP_INS: dict[type[nn.Module], type[nn.Module]] = {
    ours.__bases__[0]: ours
    for ours in (
        *(ReLU, LeakyReLU, Threshold, ReLU6, Sigmoid, Tanh, ELU, SELU, GELU, SiLU, Softplus),
        *(Softmax, GLU, Dropout),
    )
}

MODULES.update({ours: MODULES[theirs] for theirs, ours in DROP_INS.items() if theirs in MODULES})
MODULES[SquaredReLU] = lambda _: NAMED["squared_relu"]
MODULES[Step] = lambda module: step_form(module.straight_through)


class BiasAct(nn.Module):
    """`dropout(clamp(gain * act(input + bias + residual) * gate))`, with a bias that starts at 0.

    `activation` is a name or an activation module.
    """

    def __init__(
        self,
        channels: int,
        activation: str | nn.Module,
        *,
        bias_dim: int = -1,
        gain: float = 1.0,
        clamp: float | None = None,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        resolve(activation)
        check_scalars(gain, clamp, dropout)
        self.activation = activation
        self.bias_dim = bias_dim
        self.gain = gain
        self.clamp = clamp
        self.dropout = dropout
        self.bias = nn.Parameter(torch.zeros(channels, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(
        self, input: Tensor, residual: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        activation, input, chain = self.formula(input, residual, gate)
        return activate(activation, input, False, chain)

    def formula(
        self, input: Tensor, residual: Tensor | None = None, gate: Tensor | None = None
    ) -> tuple[Activation, Tensor, Chain]:
        """What `forward` computes."""
        scalars = (self.gain, self.clamp, self.dropout, self.training)
        return (
            resolve(self.activation),
            input,
            Chain(self.bias, self.bias_dim, residual, gate, *scalars),
        )

    def extra_repr(self) -> str:
        return (
            f"{len(self.bias)}, {resolve(self.activation).name!r}, bias_dim={self.bias_dim}, "
            f"gain={self.gain}, clamp={self.clamp}, dropout={self.dropout}"
        )


class BatchNormAct(NormHolder):
    """`act(batch_norm(input) + residual)` for inputs of 2 to 5 dimensions.

    The other arguments, the running statistics and the state_dict are `torch.nn.BatchNorm2d`'s.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | nn.Module = "relu",
        **options: bool,
    ) -> None:
        settings = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(nn.BatchNorm2d(*settings, **options))
        resolve(activation)
        self.activation = activation

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if not is_symbolic(input) and not 2 <= input.dim() <= 5:
            raise ValueError(f"expected 2D to 5D input (got {input.dim()}D input)")
        if type(self.norm) is nn.BatchNorm2d and not has_hooks(self.norm):
            return run_batch_norm(self, input, self.activation, residual)
        images = input if input.dim() == 4 else input.unsqueeze(-1).flatten(2).unsqueeze(-1)
        normalised = self.norm(images).view_as(input)
        return activate(resolve(self.activation), normalised, False, Chain(residual=residual))

    def extra_repr(self) -> str:
        return f"activation={resolve(self.activation).name!r}"


def run_batch_norm(
    norm: Any,
    input: Tensor,
    activation: str | nn.Module | Activation,
    residual: Tensor | None = None,
) -> Tensor:
    """`batch_norm_act` with the parameters, mode and bookkeeping of a batch norm module."""
    updates = norm.training and norm.track_running_stats
    batches = norm.num_batches_tracked if updates else None
    momentum = norm.momentum
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    uses_running = updates or not norm.training
    mean, variance = (norm.running_mean, norm.running_var) if uses_running else (None, None)
    from_batch = norm.training or (mean is None and variance is None)
    settings = (norm.weight, norm.bias, from_batch, momentum, norm.eps)
    # Counted first, as a checkpoint may stop its recomputation inside the call.
    if batches is not None:
        batches.add_(1)
    try:
        return batch_norm_act(resolve(activation), input, (mean, variance), *settings, residual)
    except (RuntimeError, TypeError, ValueError):
        if batches is not None:  # A refused call changes nothing.
            batches.sub_(1)
        raise

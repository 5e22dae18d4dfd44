"""Drop-in subclasses of torch's activation modules, and modules for the fused operations.

TorchScript compiles only the first branch of each drop-in's `forward`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import functional
from ._core.activation import Activation
from ._core.chain import Chain, check_scalars, is_symbolic
from ._core.hooks import has_hooks
from ._core.norm_holder import NormHolder
from ._core.norms import group_norm_act, run_batch_norm
from ._core.records import NAMED, bind
from ._core.routing import activate
from ._core.spellings import learn_modules, of_relu6, resolve

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "BatchNormAct",
    "BiasAct",
    "Dropout",
    "GroupNormAct",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "QuickGELU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Snake",
    "Softcap",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "SquaredReLU",
    "Step",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]


class ReLU(nn.ReLU):
    """`max(x, 0)`.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.relu(input, self.inplace)
        else:
            return activate(NAMED["relu"], input, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """`x` where `x > 0`, else `negative_slope * x`.

    Args:
        negative_slope: the derivative below 0.
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.leaky_relu(input, self.negative_slope, self.inplace)
        else:
            return activate(Activation("leaky_relu", self.negative_slope), input, self.inplace)


class Threshold(nn.Threshold):
    """`value` where `x <= threshold`, else `x`.

    Args:
        threshold: the largest input that is replaced.
        value: what replaces it.
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.threshold(input, self.threshold, self.value, self.inplace)
        else:
            return activate(bind("threshold", self.threshold, self.value), input, self.inplace)


class ReLU6(nn.ReLU6):
    """`min(max(x, 0), 6)`.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardtanh(input, self.min_val, self.max_val, self.inplace)
        else:
            return activate(of_relu6(self), input, self.inplace)


class Hardtanh(nn.Hardtanh):
    """`min(max(x, min_val), max_val)`.

    Args:
        min_val: the lower limit.
        max_val: the upper limit.
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardtanh(input, self.min_val, self.max_val, self.inplace)
        else:
            return activate(bind("hardtanh", self.min_val, self.max_val), input, self.inplace)


class Hardshrink(nn.Hardshrink):
    """`x` where `abs(x) > lambd`, else 0.

    Args:
        lambd: half the width of the zeroed band.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardshrink(input, self.lambd)
        else:
            return activate(Activation("hardshrink", self.lambd), input)


class Softshrink(nn.Softshrink):
    """`x - lambd * sign(x)` where `abs(x) > lambd`, else 0.

    Args:
        lambd: half the width of the zeroed band; at least 0.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softshrink(input, self.lambd)
        else:
            return activate(bind("softshrink", self.lambd), input)


class Hardsigmoid(nn.Hardsigmoid):
    """`min(max(x + 3, 0), 6) / 6`.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardsigmoid(input, self.inplace)
        else:
            return activate(NAMED["hardsigmoid"], input, self.inplace)


class Hardswish(nn.Hardswish):
    """`x * min(max(x + 3, 0), 6) / 6`.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardswish(input, self.inplace)
        else:
            return activate(NAMED["hardswish"], input, self.inplace)


class Sigmoid(nn.Sigmoid):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.sigmoid(input)
        else:
            return activate(NAMED["sigmoid"], input)


class Tanh(nn.Tanh):
    """`(exp(x) - exp(-x)) / (exp(x) + exp(-x))`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.tanh(input)
        else:
            return activate(NAMED["tanh"], input)


class Tanhshrink(nn.Tanhshrink):
    """`x - tanh(x)`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.tanhshrink(input)
        else:
            return functional.tanhshrink(input)


class Softsign(nn.Softsign):
    """`x / (1 + abs(x))`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softsign(input)
        else:
            return activate(NAMED["softsign"], input)


class ELU(nn.ELU):
    """`x` where `x > 0`, else `alpha * (exp(x) - 1)`.

    Args:
        alpha: the depth of the floor.
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.elu(input, self.alpha, self.inplace)
        else:
            return activate(bind("elu", self.alpha), input, self.inplace)


class SELU(nn.SELU):
    """`1.0507 * elu(x, 1.6733)`, which makes a network self-normalising.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.selu(input, self.inplace)
        else:
            return activate(NAMED["selu"], input, self.inplace)


class CELU(nn.CELU):
    """`x` where `x > 0`, else `alpha * (exp(x / alpha) - 1)`.

    Args:
        alpha: the depth of the floor; not 0. A negative one runs on torch's op.
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.celu(input, self.alpha, self.inplace)
        else:
            return activate(bind("celu", self.alpha), input, self.inplace)


class GELU(nn.GELU):
    """`x * Φ(x)`, where Φ is the normal distribution function.

    Args:
        approximate: "none", or "tanh" for the usual approximation of Φ.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.gelu(input, approximate=self.approximate)
        else:
            return functional.gelu(input, self.approximate)


class SiLU(nn.SiLU):
    """`x * sigmoid(x)`.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.silu(input, self.inplace)
        else:
            return activate(NAMED["silu"], input, self.inplace)


class Softplus(nn.Softplus):
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x > threshold`.

    Args:
        beta: the sharpness of the bend.
        threshold: where the curve becomes a line.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softplus(input, self.beta, self.threshold)
        else:
            return activate(bind("softplus", self.beta, self.threshold), input)


class LogSigmoid(nn.LogSigmoid):
    """`-log(1 + exp(-x))`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.logsigmoid(input)
        else:
            return activate(NAMED["logsigmoid"], input)


class Mish(nn.Mish):
    """`x * tanh(softplus(x))`.

    Args:
        inplace: whether to write the result over the input.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.mish(input, self.inplace)
        else:
            return activate(NAMED["mish"], input, self.inplace)


class PReLU(nn.PReLU):
    """`x` where `x > 0`, else `weight * x`.

    Args:
        num_parameters: 1, or the number of channels along dimension 1.
        init: the learned `weight`'s first value.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.prelu(input, self.weight)
        else:
            return activate(bind("prelu", self.weight), input)


class Softmax(nn.Softmax):
    """`exp(x) / sum(exp(x))`.

    Args:
        dim: the dimension to sum along.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softmax(input, self.dim)
        else:
            return functional.softmax(input, self.dim)


class LogSoftmax(nn.LogSoftmax):
    """`x - log(sum(exp(x)))`.

    Args:
        dim: the dimension to sum along.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.log_softmax(input, self.dim)
        else:
            return functional.log_softmax(input, self.dim)


class Softmin(nn.Softmin):
    """`exp(-x) / sum(exp(-x))`.

    Args:
        dim: the dimension to sum along.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softmin(input, self.dim)
        else:
            return functional.softmin(input, self.dim)


class Softmax2d(nn.Softmax2d):
    """`exp(x) / sum(exp(x))` over the channels of an image, or of a batch of them."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softmax(input, -3)
        else:
            is_refused = not is_symbolic(input) and input.dim() not in (3, 4)
            return super().forward(input) if is_refused else functional.softmax(input, -3)


class GLU(nn.GLU):
    """`first * sigmoid(second)`, of the two halves of the input.

    Args:
        dim: the dimension to halve.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.glu(input, self.dim)
        else:
            return functional.glu(input, self.dim)


class Dropout(nn.Dropout):
    """In training, 0 with probability `p`, else `x / (1 - p)`. It keeps one bit an element.

    Args:
        p: between 0 and 1.
        inplace: whether to write the result over the input.
    """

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
    """1 where `x >= 0`, else 0.

    Args:
        straight_through: whether the gradient passes where `abs(x) <= 1`. Otherwise it is 0.
    """

    def __init__(self, straight_through: bool = False) -> None:
        super().__init__()
        self.straight_through = straight_through

    def forward(self, input: Tensor) -> Tensor:
        return functional.step(input, self.straight_through)

    def extra_repr(self) -> str:
        return "straight_through=True" if self.straight_through else ""


class QuickGELU(nn.Module):
    """`x * sigmoid(1.702 * x)`."""

    def forward(self, input: Tensor) -> Tensor:
        return activate(NAMED["quick_gelu"], input)


class Softcap(nn.Module):
    """`cap * tanh(x / cap)`.

    Args:
        cap: the positive bound on the result.
    """

    def __init__(self, cap: float) -> None:
        super().__init__()
        bind("softcap", cap)
        self.cap = cap

    def forward(self, input: Tensor) -> Tensor:
        return functional.softcap(input, self.cap)

    def extra_repr(self) -> str:
        return f"cap={self.cap}"


class Snake(nn.Module):
    """`x + sin(alpha * x) ** 2 / (alpha + 1e-9)`, with a learned `alpha` that starts at 1.

    Args:
        channels: the input's size along dimension 1. Each has its own alpha.
    """

    beta: Tensor | None
    """Set it to a Parameter, to learn the divisor apart from `alpha`."""

    def __init__(
        self,
        channels: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels, device=device, dtype=dtype))
        self.register_parameter("beta", None)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.ones_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        return functional.snake(input, self.alpha, self.beta)

    def extra_repr(self) -> str:
        return str(len(self.alpha))


learn_modules(globals())


class BiasAct(nn.Module):
    """`dropout(clamp(gain * act(input + bias + residual) * gate))`, with a bias that starts at 0.

    Args:
        channels: the length of the bias.
        activation: a name, or an elementwise activation module.
        bias_dim: the dimension to add the bias along.
        gain, clamp: a factor, and a limit on the magnitude.
        dropout: the probability of a zero, in training.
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

    The running statistics and the state_dict are `torch.nn.BatchNorm2d`'s.

    Args:
        num_features, eps, momentum, affine, track_running_stats: as for that class.
        activation: a name, or an elementwise activation module.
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
            return run_batch_norm(self, input, resolve(self.activation), residual)
        images = input if input.dim() == 4 else input.unsqueeze(-1).flatten(2).unsqueeze(-1)
        normalised = self.norm(images).view_as(input)
        return activate(resolve(self.activation), normalised, False, Chain(residual=residual))

    def extra_repr(self) -> str:
        return f"activation={resolve(self.activation).name!r}"


class GroupNormAct(nn.GroupNorm):
    """`act(group_norm(input))`, with the state_dict of `torch.nn.GroupNorm`.

    Args:
        num_groups, num_channels, eps, affine: as for that class.
        activation: a name, or an elementwise activation module.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | nn.Module = "silu",
        **options: bool,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **options)
        resolve(activation)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        settings = (self.num_groups, self.weight, self.bias, self.eps)
        return group_norm_act(resolve(self.activation), input, *settings)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={resolve(self.activation).name!r}"

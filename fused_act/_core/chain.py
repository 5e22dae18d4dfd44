"""The neighbours fused with an activation, and the checks on them."""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor
from torch.fx import Proxy

from .activation import Activation
from .records import RECORDS


class Fusion(TypedDict, total=False):
    """The keywords of `skip + dropout(clamp(gain * act(input + bias + residual) * gate))`."""

    bias: Tensor | None
    bias_dim: int
    residual: Tensor | None
    gate: Tensor | None
    gain: float
    clamp: float | None
    dropout: float
    training: bool
    skip: Tensor | None


class Chain(NamedTuple):
    """`Fusion` with its defaults. The extension reads the fields by position."""

    bias: Tensor | None = None
    bias_dim: int = -1
    residual: Tensor | None = None
    gate: Tensor | None = None
    gain: float = 1.0
    clamp: float | None = None
    dropout: float = 0.0
    training: bool = True
    sigmoid_gate: bool = False
    skip: Tensor | None = None

    @property
    def operands(self) -> dict[str, Tensor | None]:
        """Those that broadcast to the input, and may promote it."""
        return {"residual": self.residual, "gate": self.gate, "skip": self.skip}

    def with_operands(self, change: Callable[[Tensor], Tensor]) -> "Chain":
        changed: Any = {name: t if t is None else change(t) for name, t in self.operands.items()}
        return self._replace(**changed)

    @property
    def drop_probability(self) -> float:
        return self.dropout if self.training else 0.0

    @property
    def is_empty(self) -> bool:
        no_tensors = all(tensor is None for tensor in (self.bias, *self.operands.values()))
        return no_tensors and self.gain == 1 and self.clamp is None and self.drop_probability == 0


def check_scalars(gain: float, clamp: float | None, dropout: float) -> None:
    for name, value in (("gain", gain), ("clamp", clamp), ("dropout", dropout)):
        if not isinstance(value, (Real, torch.SymFloat, torch.SymInt)) and not (
            name == "clamp" and value is None
        ):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if clamp is not None and not clamp >= 0:
        raise ValueError(f"clamp must be at least 0, got {clamp}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout}")


def check(input: Tensor, chain: Chain, inplace: bool = False) -> None:
    """Raises for a bad call. Under torch.fx and jit.trace, shapes are left to the recorded ops."""
    check_scalars(chain.gain, chain.clamp, chain.dropout)
    operands = {"bias": chain.bias, **chain.operands}
    if is_symbolic(input, *operands.values()) or torch.jit.is_tracing():
        return
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    for name, operand in operands.items():
        if operand is None:
            continue
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
        is_number = name != "bias" and operand.dim() == 0 and operand.device.type == "cpu"
        if operand.device != input.device and not is_number:
            raise ValueError(f"{name} is on {operand.device}, but input is on {input.device}")
        if name == "bias":
            _check_bias(input, operand, chain.bias_dim)
            continue
        if not input.is_nested and not _broadcasts(operand.shape, input.shape):
            raise ValueError(
                f"{name} of shape {tuple(operand.shape)} does not broadcast to the input's "
                f"shape {tuple(input.shape)}"
            )
        if inplace and (promoted := result_dtype(input, operand)) != input.dtype:
            raise RuntimeError(
                f"inplace=True cannot write the {promoted} result of {name} to a "
                f"{input.dtype} input"
            )


def check_learned(input: Tensor, activation: Activation) -> None:
    parameters = dict(zip(RECORDS[activation.name].signature, activation[1:], strict=False))
    if is_symbolic(input, *parameters.values()) or torch.jit.is_tracing():
        return
    channels = input.size(1) if input.dim() > 1 else 1
    for name, values in parameters.items():
        if not isinstance(values, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(values).__name__}")
        if values.device != input.device:
            raise RuntimeError(f"{name} is on {values.device}, but input is on {input.device}")
        if values.dim() > 1 or values.numel() not in (1, channels):
            raise RuntimeError(
                f"{name} must have one value, or one for each of the input's {channels} channels; "
                f"got shape {tuple(values.shape)}"
            )
        if not input.is_floating_point():
            raise RuntimeError(f"{name} needs a floating-point input, got {input.dtype}")


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, Proxy) for value in values)


def result_dtype(input: Tensor, *operands: Tensor | None) -> torch.dtype:
    """torch's promotion, for operands that broadcast to the input."""
    dtype = input.dtype
    for operand in operands:
        if operand is None:
            continue
        # Beside a tensor with dimensions, one without only counts if it is of a higher kind.
        yields = operand.dim() == 0 < input.dim() and _kind(operand.dtype) <= _kind(dtype)
        dtype = dtype if yields else torch.promote_types(dtype, operand.dtype)
    return dtype


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    trailing = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == full for size, full in trailing)


def _check_bias(input: Tensor, bias: Tensor, dim: int) -> None:
    if bias.dim() != 1:
        raise ValueError(f"bias must have 1 dimension, got shape {tuple(bias.shape)}")
    if bias.is_complex() and not input.is_complex():
        raise TypeError(f"bias is {bias.dtype}, but input is {input.dtype}")
    if not -input.dim() <= dim < input.dim():
        raise IndexError(f"bias_dim {dim} is out of range for an input of {input.dim()} dimensions")
    if bias.size(0) != input.size(dim):
        raise ValueError(
            f"bias has {bias.size(0)} elements, but the input has {input.size(dim)} "
            f"along bias_dim {dim}"
        )

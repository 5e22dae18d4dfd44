"""The kernels' work in plain torch ops, from and to the state that they save.

The extension calls `backward` where a kernel would be wrong: when the gradient must itself be
differentiable, or is batched, traced or dual. It calls `forward` for the "torch" back end under
saved-tensor hooks. Lists of tensors come in the order of csrc/ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._core.activations import ROWS, Activation
from .._core.chain import Chain
from . import masks, philox, reference
from .curvatures import CURVATURES, CURVATURES_AT_OUTPUT

_aten = torch.ops.aten


class KernelSlope(Protocol):
    """A smooth activation's two backward passes on the kernels: see csrc/ops/slope_gradient.h."""

    def through_slope(self, grad: Tensor, at: Tensor) -> Tensor: ...
    def second(self, upstream: Tensor, grad: Tensor, at: Tensor) -> tuple[Tensor, Tensor]: ...


class Formula(NamedTuple):
    kernel: str
    a: float
    b: float
    bias_dim: int
    gain: float
    clamp: float | None
    dropout: float
    sigmoid_gate: bool
    source: str
    """What backward finds the slope from: "masks", "output" or "operands"."""

    def pre_activation(self, input: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return reference.pre_activation(input, Chain(bias, self.bias_dim, residual), input.dtype)

    def value(self, z: Tensor) -> Tensor:
        return ROWS[self.kernel].plain(z, self.a, self.b)

    def through_slope(self, grad: Tensor, at: Tensor) -> Tensor:
        """`at` is the output if that is the source, and otherwise the activation's input."""
        row = ROWS[self.kernel]
        if self.source != "output" and row.backward is not None:
            return row.backward(grad, at, self.a, self.b)
        assert row.backward_from_output is not None
        output = at if self.source == "output" else self.value(at)
        return row.backward_from_output(grad, output, self.a, self.b)

    def through_curvature(self, grad: Tensor, at: Tensor) -> Tensor:
        if self.source == "output":
            return grad * CURVATURES_AT_OUTPUT[self.kernel](at)
        if self.kernel not in CURVATURES:
            return torch.zeros_like(grad)
        grad = grad * CURVATURES[self.kernel](at, self.a, self.b)
        return _aten.threshold_backward(grad, at, 0) if self.kernel == "squared_relu" else grad


def forward(formula: Formula, inputs: Sequence[Any], output: Tensor, bits: Sequence[Any]) -> None:
    input, bias, gate, residual, skip = inputs
    passed_mask, positive_mask = bits
    z = formula.pre_activation(input, bias, residual)
    keep = philox.keep_mask(output, formula.dropout) if formula.dropout > 0 else None
    passed = keep
    if formula.source == "masks":
        row = ROWS[formula.kernel]
        passed = torch.ones_like(z, dtype=torch.bool) if keep is None else keep
        if row.active is not None and positive_mask is not None:
            masks.pack(row.active(z, formula.a), output, positive_mask)
        elif row.active is not None:
            passed = passed & row.active(z, formula.a)
        if formula.clamp is not None:
            unclamped = row.plain(z, formula.a, formula.b) * formula.gain
            passed = passed & (unclamped.abs() <= formula.clamp)
    if passed is not None and passed_mask is not None:
        masks.pack(passed, output, passed_mask)
    scalars = (formula.gain, formula.clamp, formula.dropout, True, formula.sigmoid_gate)
    activation = Activation(formula.kernel, formula.a, formula.b)
    chain = Chain(None, -1, None, gate, *scalars, skip)
    output.copy_(reference.activate(activation, z, chain, keep=keep))


def backward(
    formula: Formula,
    strides: Sequence[int],
    attach: masks.Attach,
    grad: Tensor,
    saved: Sequence[Any],
    wants_gate: bool = False,
    kernel_slope: KernelSlope | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the activation's input and of the gate."""
    input, bias, gate, residual, passed, positive = saved
    grad = reference.widen(grad, grad.dtype)
    through_slope = (kernel_slope or formula).through_slope

    if formula.source == "output":
        return through_slope(grad, input.to(grad.dtype)), None

    if formula.source == "masks":
        grad = times(grad, formula.gain * reference.keep_scale(formula.dropout))
        grad = masks.backward(grad, strides, passed, positive, formula.a, attach)
        if ROWS[formula.kernel].is_flat:
            zeros = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            grad = _aten.threshold_backward(grad, attach(zeros), 0)
        return grad, None

    z = formula.pre_activation(input, bias, residual)
    gate = None if gate is None else gate.to(grad.dtype)
    if passed is not None:
        # Selecting every operand keeps a dropped element's gradient 0 where its slope is NaN.
        keep = masks.unpack(passed, grad, strides) > 0
        grad = torch.where(keep, grad * reference.keep_scale(formula.dropout), 0)
        z = torch.where(keep, z, 0)
        gate = None if gate is None else torch.where(keep, gate, 0)
    if gate is not None and formula.sigmoid_gate:
        gate = torch.sigmoid(gate)
    value = functools.cache(lambda: times(formula.value(z), formula.gain))
    if formula.clamp is not None:
        grad = torch.where(times(value(), gate).abs() <= formula.clamp, grad, 0)
    grad_gate = grad * value() if wants_gate else None
    if wants_gate and formula.sigmoid_gate:
        grad_gate = _aten.sigmoid_backward(grad_gate, gate)
    return through_slope(times(times(grad, gate), formula.gain), z), grad_gate


def second_backward(
    formula: Formula, of_gate: bool, upstream: Tensor, saved: Sequence[Any], wants: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The second pass of csrc/kernel/pipeline.h: the gradients of the input, the gate and `grad`."""
    widened: list[Any] = [t if t is None else reference.widen(t, upstream.dtype) for t in saved]
    at, gate, grad = widened
    upstream = times(reference.widen(upstream, upstream.dtype), formula.gain)
    both, gate_slope = upstream * grad, None
    if gate is not None and formula.sigmoid_gate:
        gate = torch.sigmoid(gate)
        gate_slope = gate * (1 - gate)
    crossed = times(both, gate_slope)
    results: tuple[Callable[[], Tensor], ...] = (
        lambda: formula.through_curvature(times(both, gate), at),
        lambda: formula.through_slope(crossed, at),
        lambda: formula.through_slope(times(upstream, gate), at),
    )
    if of_gate:
        results = (
            results[1],
            lambda: crossed * formula.value(at) * (1 - 2 * gate),
            lambda: times(upstream * formula.value(at), gate_slope),
        )
    return tuple(find() if wanted else None for find, wanted in zip(results, wants, strict=True))


def times(tensor: Tensor, factor: Tensor | float | None) -> Tensor:
    if factor is None or (isinstance(factor, float) and factor == 1):
        return tensor
    return tensor * factor

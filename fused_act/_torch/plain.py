"""The kernels' work in plain torch ops, from and to the state that they save.

The extension calls `backward` where a kernel would be wrong: when the gradient must itself be
differentiable, or is batched, traced or dual. It calls `forward` for the "torch" back end under
saved-tensor hooks. Lists of tensors come in the order of csrc/ops.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._core.activation import Activation
from .._core.chain import Chain
from .._core.records import RECORDS
from . import masks, philox, reference

_aten = torch.ops.aten


class KernelDerivative(Protocol):
    """A smooth activation's derivatives on the kernels: see csrc/ops/activation_gradient.h."""

    def backward(self, grad: Tensor, at: Tensor) -> Tensor: ...
    def double_backward(
        self, upstream: Tensor, grad: Tensor, at: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class Saved(NamedTuple):
    input: Any
    """Or the output, if that is the source."""
    bias: Any = None
    gate: Any = None
    residual: Any = None
    a: Any = None
    b: Any = None
    passed: Any = None
    positive: Any = None


class Formula(NamedTuple):
    name: str
    a: Any
    b: Any
    c: float
    bias_dim: int
    gain: float
    clamp: float | None
    dropout: float
    sigmoid_gate: bool
    source: str
    """What backward finds the derivative from: "masks", "output" or "operands"."""

    @property
    def activation(self) -> Activation:
        return Activation(*self[:4])

    def with_learned(self, a: Tensor | None, b: Tensor | None) -> "Formula":
        return self if a is None else self._replace(a=a, b=b)

    def pre_activation(self, input: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return reference.pre_activation(input, Chain(bias, self.bias_dim, residual), input.dtype)

    def value(self, z: Tensor) -> Tensor:
        return RECORDS[self.name].forward(z, self.activation)

    def backward(self, grad: Tensor, at: Tensor) -> Tensor:
        """`at` is the output if that is the source, and otherwise the activation's input."""
        return derivative(self.activation, grad, at, self.source == "output")


def derivative(activation: Activation, grad: Tensor, at: Tensor, at_output: bool = False) -> Tensor:
    """`grad * act'(x)`, where `at` is x or act(x)."""
    record = RECORDS[activation.name]
    if not at_output and record.backward is not None:
        return record.backward(grad, at, activation)
    assert record.backward_from_output is not None
    output = at if at_output else record.forward(at, activation)
    return record.backward_from_output(grad, output, activation)


def forward(formula: Formula, inputs: Sequence[Any], output: Tensor, bits: Sequence[Any]) -> None:
    input, bias, gate, residual, a, b, skip = inputs
    passed_mask, positive_mask = bits
    formula = formula.with_learned(a, b)
    z = formula.pre_activation(input, bias, residual)
    keep = philox.keep_mask(output, formula.dropout) if formula.dropout > 0 else None
    passed = keep
    if formula.source == "masks":
        active = RECORDS[formula.name].active
        passed = torch.ones_like(z, dtype=torch.bool) if keep is None else keep
        if active is not None and positive_mask is not None:
            masks.pack(active(z, formula.activation), output, positive_mask)
        elif active is not None:
            passed = passed & active(z, formula.activation)
        if formula.clamp is not None:
            passed = passed & ((formula.value(z) * formula.gain).abs() <= formula.clamp)
    if passed is not None and passed_mask is not None:
        masks.pack(passed, output, passed_mask)
    scalars = (formula.gain, formula.clamp, formula.dropout, True, formula.sigmoid_gate)
    chain = Chain(None, -1, None, gate, *scalars, skip)
    output.copy_(reference.activate(formula.activation, z, chain, keep=keep))


def backward(
    formula: Formula,
    strides: Sequence[int],
    attach: masks.Attach,
    grad: Tensor,
    saved: Sequence[Any],
    wants_gate: bool = False,
    on_kernels: KernelDerivative | None = None,
    wants_learned: bool = False,
) -> tuple[Any, ...]:
    """The gradients of the activation's input and of the gate, then the terms of a's and of b's."""
    input, bias, gate, residual, a, b, passed, positive = saved
    grad, formula = reference.widen(grad, grad.dtype), formula.with_learned(a, b)
    through_activation = (on_kernels or formula).backward

    if formula.source == "output":
        return through_activation(grad, input.to(grad.dtype)), None, None, None

    if formula.source == "masks":
        grad = times(grad, formula.gain * reference.keep_scale(formula.dropout))
        grad = masks.backward(grad, strides, passed, positive, formula.a, attach)
        if formula.name == "step":
            zeros = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            grad = _aten.threshold_backward(grad, attach(zeros), 0)
        return grad, None, None, None

    z = formula.pre_activation(input, bias, residual)
    gate = None if gate is None else gate.to(grad.dtype)
    if passed is not None:
        # Selecting every operand keeps a dropped element's gradient 0 where its derivative is NaN.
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
    grad = times(times(grad, gate), formula.gain)
    of_parameters = RECORDS[formula.name].parameter_gradients
    terms = of_parameters(grad, z, formula.activation) if of_parameters and wants_learned else ()
    return (through_activation(grad, z), grad_gate, *terms, None, None)[:4]


def double_backward(
    formula: Formula, of_gate: bool, upstream: Tensor, saved: Sequence[Any], wants: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Differentiates one of `backward`'s results, by the input, the gate and the gradient."""
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        operands: list[Any] = [
            _as_a_variable(each) if is_wanted else each
            for each, is_wanted in zip(saved, wants, strict=True)
        ]
        at, gate, grad = operands
        result = backward(formula, (), masks.detached, grad, Saved(at, gate=gate), of_gate)[of_gate]
    wanted: Any = [each for each, is_wanted in zip(operands, wants, strict=True) if is_wanted]
    if not (wanted and result.requires_grad):
        return None, None, None
    options: Any = {"create_graph": records, "materialize_grads": True}
    found = iter(torch.autograd.grad(result, wanted, upstream.to(result.dtype), **options))
    return tuple(next(found) if is_wanted else None for is_wanted in wants)


def _as_a_variable(tensor: Tensor) -> Tensor:
    """A new one, as a tensor may have several roles. Transforms forbid `requires_grad_`."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor + torch.zeros((), dtype=tensor.dtype, device=tensor.device, requires_grad=True)


def times(tensor: Tensor, factor: Tensor | float | None) -> Tensor:
    if factor is None or (isinstance(factor, float) and factor == 1):
        return tensor
    return tensor * factor

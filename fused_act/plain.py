"""The kernels' work in plain torch ops, from and to the state that they save.

The extension calls `backward` where a kernel would be wrong: when the gradient must itself be
differentiable, or is batched, traced or dual. It calls `forward` for the "torch" back end under
saved-tensor hooks. Lists of tensors come in the order of csrc/ops.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import philox, reference
from .activations import ROWS, Activation
from .chain import Chain

_aten = torch.ops.aten

Attach = Callable[[Tensor], Tensor]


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

    def finish(self, z: Tensor, gate: Tensor | None, keep: Tensor | None) -> Tensor:
        scalars = (self.gain, self.clamp, self.dropout, True, self.sigmoid_gate)
        chain = Chain(None, -1, None, gate, *scalars)
        return reference.activate(Activation(self.kernel, self.a, self.b), z, chain, keep=keep)


def forward(formula: Formula, inputs: Sequence[Any], output: Tensor, masks: Sequence[Any]) -> None:
    input, bias, gate, residual = inputs
    passed_mask, positive_mask = masks
    z = formula.pre_activation(input, bias, residual)
    keep = philox.keep_mask(output, formula.dropout) if formula.dropout > 0 else None
    passed = keep
    if formula.source == "masks":
        row = ROWS[formula.kernel]
        passed = torch.ones_like(z, dtype=torch.bool) if keep is None else keep
        if row.active is not None and positive_mask is not None:
            _pack(row.active(z, formula.a), output, positive_mask)
        elif row.active is not None:
            passed = passed & row.active(z, formula.a)
        if formula.clamp is not None:
            unclamped = row.plain(z, formula.a, formula.b) * formula.gain
            passed = passed & (unclamped.abs() <= formula.clamp)
    if passed is not None and passed_mask is not None:
        _pack(passed, output, passed_mask)
    output.copy_(formula.finish(z, gate, keep))


def backward(
    formula: Formula, strides: Sequence[int], attach: Attach, grad: Tensor, saved: Sequence[Any]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the activation's input and of the gate."""
    input, bias, gate, residual, passed, positive = saved
    grad = reference.widen(grad, grad.dtype)

    def unpacked(mask: Tensor) -> Tensor:
        return _unpack(mask, grad.dtype).as_strided(grad.shape, strides)

    if formula.source == "output":
        from_output = ROWS[formula.kernel].backward_from_output
        assert from_output is not None
        return from_output(grad, input.to(grad.dtype), formula.a, formula.b), None

    if formula.source == "masks":
        factor = formula.gain * reference.keep_scale(formula.dropout)
        grad = grad if factor == 1 else grad * factor
        if positive is not None:
            grad = _aten.leaky_relu_backward(grad, attach(unpacked(positive)), formula.a, False)
        if passed is not None:
            grad = _aten.threshold_backward(grad, attach(unpacked(passed)), 0)
        if ROWS[formula.kernel].is_flat:
            zeros = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
            grad = _aten.threshold_backward(grad, attach(zeros), 0)
        return grad, None

    with torch.enable_grad():
        z = _own(formula.pre_activation(input, bias, residual))
        gate = None if gate is None else _own(gate.to(grad.dtype))
        y = formula.finish(z, gate, None if passed is None else unpacked(passed) > 0)
    grad_z, grad_gate = _differentiate(y, (z, gate), grad)
    return grad_z, grad_gate


def norm_forward(
    formula: Formula,
    training: bool,
    momentum: float,
    eps: float,
    inputs: Sequence[Any],
    running: Sequence[Any],
    output: Tensor,
    statistics: Tensor,
    masks: Sequence[Any],
) -> None:
    input, weight, bias, residual = inputs
    if input.numel() == 0:
        statistics.zero_()
        return
    x = input.double()
    mean, variance = _moments(x) if training else (statistic.double() for statistic in running)
    if training and running[0] is not None:
        count = x.numel() // x.size(1)
        for past, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            past.copy_(torch.lerp(past.double(), new, momentum))
    inv_std = (variance + eps).rsqrt()
    scale = inv_std if weight is None else inv_std * weight
    error = mean - mean.to(statistics.dtype)
    shift = (0 if bias is None else bias) - error * scale
    statistics.copy_(torch.cat((mean, error, inv_std, scale, shift)))
    z = _normalize(x, mean, inv_std, weight, bias).to(statistics.dtype)
    forward(formula, (z, None, None, residual), output, masks)


def norm_backward(
    formula: Formula,
    training: bool,
    eps: float,
    strides: Sequence[int],
    attach: Attach,
    grad: Tensor,
    saved: Sequence[Any],
) -> tuple[Tensor | None, ...]:
    input, weight, bias, residual, passed, positive, statistics = saved
    with torch.enable_grad():
        x, weight, bias = (
            None if tensor is None else _own(tensor.to(statistics.dtype))
            for tensor in (input, weight, bias)
        )
        assert x is not None
        if training and x.numel() > 0:
            mean, variance = _moments(x)
            inv_std = (variance + eps).rsqrt()
        else:
            mean, _, inv_std, _, _ = statistics.view(5, x.size(1))
        z = _normalize(x, mean, inv_std, weight, bias)
        if residual is not None:
            z = z + residual
    if formula.source == "operands" and not z.requires_grad:
        return None, None, None, None
    grad_z, _ = backward(formula, strides, attach, grad, (z, None, None, None, passed, positive))
    assert grad_z is not None
    return *_differentiate(z, (x, weight, bias), grad_z), grad_z


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    return mean, variance


def _normalize(
    x: Tensor, mean: Tensor, inv_std: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    shape = (x.size(1), *[1] * (x.dim() - 2))
    z = (x - mean.view(shape)) * (inv_std if weight is None else inv_std * weight).view(shape)
    return z if bias is None else z + bias.reshape(shape)


def _own(tensor: Tensor) -> Tensor:
    """A new node, so that a tensor gets a gradient for each role, and its hooks do not run."""
    return tensor.view_as(tensor)


def _differentiate(y: Tensor, inputs: Sequence[Tensor | None], grad: Tensor) -> list[Tensor | None]:
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    create_graph = torch.is_grad_enabled()
    grads = iter(torch.autograd.grad(y, wanted, grad, create_graph=create_graph) if wanted else ())
    return [next(grads) if t is not None and t.requires_grad else None for t in inputs]


def _pack(bits: Tensor, order: Tensor, mask: Tensor) -> None:
    flat = torch.empty_like(order, dtype=torch.uint8).copy_(bits).as_strided((bits.numel(),), (1,))
    by_byte = F.pad(flat, (0, -len(flat) % 8)).view(-1, 8)
    mask.copy_((by_byte << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(1))


def _unpack(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """1 for a set bit and 0 for a clear one, by looking up eight at a time."""
    values = torch.arange(256, device=mask.device)
    table = (values[:, None] >> values[:8] & 1).to(dtype)
    return table.index_select(0, mask.int())

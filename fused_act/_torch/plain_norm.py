"""What plain.py does for the elementwise formula, for batch norm. See csrc/kernel/channels.h."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.extension import native
from . import masks, plain, reference

Gradients = tuple[Tensor | None, ...]


def forward(
    formula: plain.Formula,
    training: bool,
    momentum: float,
    eps: float,
    inputs: Sequence[Any],
    running: Sequence[Any],
    output: Tensor,
    statistics: Tensor,
    bits: Sequence[Any],
) -> None:
    input, weight, bias, residual = inputs
    if input.numel() == 0:
        statistics.zero_()
        return
    x = input.double()
    if training:
        centered, mean, variance = _moments(x)
    else:
        mean, variance = (statistic.double() for statistic in running)
        centered = x - reference.along(mean, 1, x)
    if training and running[0] is not None:
        count = x.numel() // x.size(1)
        for past, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            past.copy_(torch.lerp(past.double(), new, momentum))
    inv_std = (variance + eps).rsqrt()
    scale = plain.times(inv_std, weight)
    error = mean - mean.to(statistics.dtype)
    shift = (0 if bias is None else bias) - error * scale
    statistics.copy_(torch.cat((mean, error, inv_std, scale, shift)))
    z = _affine(centered, scale, bias).to(statistics.dtype)
    plain.forward(formula, (z, None, None, residual, None, None, None), output, bits)


def backward(
    formula: plain.Formula,
    training: bool,
    eps: float,
    strides: Sequence[int],
    attach: masks.Attach,
    grad: Tensor,
    saved: Sequence[Any],
    on_kernels: plain.KernelDerivative | None,
) -> Gradients:
    input, weight, bias, residual, passed, positive, statistics = saved
    count = input.numel() // max(1, input.size(1))
    through_statistics = training and count > 0
    centered, inv_std = _centered(input, statistics, eps, through_statistics)
    scale = plain.times(inv_std, weight)
    z = _affine(centered, scale, bias) if formula.source == "operands" else None
    operands = plain.Saved(z, residual=residual, passed=passed, positive=positive)
    grad_z = plain.backward(formula, strides, attach, grad, operands, False, on_kernels)[0]

    grad_bias, grad_weight = _sum(grad_z), _sum(grad_z * centered) * inv_std
    if not through_statistics:
        return _affine(grad_z, scale), grad_weight, grad_bias, grad_z
    share = -scale / count
    grad_input = _affine(
        grad_z, scale, share * grad_bias, (centered, share * grad_weight * inv_std)
    )
    return grad_input, grad_weight, grad_bias, grad_z


def recorded_backward(
    formula: plain.Formula,
    eps: float,
    strides: Sequence[int],
    grad: Tensor,
    saved: Sequence[Any],
    on_kernels: plain.KernelDerivative | None,
    unrecorded_backward: Callable[[], Sequence[Any]],
) -> Gradients:
    """In training. Differentiating `backward` op by op would take half as many passes again."""
    settings = (formula, eps, strides, on_kernels)
    return FusedBatchNormGradient.apply(grad, *saved, settings, unrecorded_backward)


class FusedBatchNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Gradients:
        *tensors, ctx.settings, unrecorded_backward = arguments
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return tuple(unrecorded_backward())

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Gradients:
        grads: Gradients = ()
        if any(tensor is not None for tensor in upstream):
            grad, *saved = ctx.saved_tensors
            of_input = torch.zeros_like(grad) if upstream[0] is None else upstream[0]
            grads = _double_backward((of_input, *upstream[1:]), grad, saved, *ctx.settings)
        wanted = itertools.zip_longest(grads, ctx.needs_input_grad)
        return tuple(grad if is_wanted else None for grad, is_wanted in wanted)


def _double_backward(
    upstream: Sequence[Any],
    grad: Tensor,
    saved: Sequence[Any],
    formula: plain.Formula,
    eps: float,
    strides: Sequence[int],
    on_kernels: plain.KernelDerivative | None,
) -> Gradients:
    """The gradients of `grad`, the input, the weight, the bias and the residual."""
    input, weight, bias, residual, passed, positive, statistics = saved
    count, dtype = input.numel() // input.size(1), statistics.dtype
    of_input, of_residual = upstream[0].to(dtype), upstream[3]
    of_weight, of_bias = (0 if tensor is None else tensor for tensor in upstream[1:3])
    # The saved statistics have no history for a third derivative to follow.
    centered, inv_std = _centered(input, statistics, eps, afresh=torch.is_grad_enabled())
    scale = plain.times(inv_std, weight)
    input_mean, input_moment = _sum(of_input) / count, _sum(of_input * centered) / count
    linear = (of_weight - scale * inv_std * input_moment) * inv_std

    # Its temporaries die with it. Kept alive, they would push the rest out of a CPU's cache.
    def through_activation() -> tuple[Tensor, Tensor, Tensor | None]:
        """All four first gradients are linear in grad_z, and `of_z` is what reaches that."""
        of_z = _affine(centered, linear, of_bias - scale * input_mean, (of_input, scale))
        of_z = of_z if of_residual is None else of_z + of_residual
        z = _affine(centered, scale, bias) if formula.source == "operands" else None
        if on_kernels and z is not None:
            z, widened = formula.pre_activation(z, None, residual), grad.to(dtype)
            curved, grad_grad = on_kernels.double_backward(of_z, widened, z)
            return on_kernels.backward(widened, z), grad_grad, curved
        operands = plain.Saved(z, residual=residual, passed=passed, positive=positive)
        of_z = plain.backward(formula, strides, masks.detached, of_z, operands)[0].to(grad.dtype)
        return plain.backward(formula, strides, masks.detached, grad, operands)[0], of_z, None

    grad_z, grad_grad, curved = through_activation()
    z_sum, z_moment = _sum(grad_z), _sum(grad_z * centered)
    by_input = -scale * inv_std**2 * z_moment / count
    terms = [(of_input, by_input), (grad_z, linear)]
    grad_scale = _sum(of_input * grad_z) - input_mean * z_sum - inv_std**2 * input_moment * z_moment
    grad_bias = torch.zeros_like(z_sum)
    if curved is not None:
        terms.append((curved, scale))
        grad_scale, grad_bias = grad_scale + _sum(curved * centered), _sum(curved)
    directly = (of_weight - 2 * scale * inv_std * input_moment) * z_moment
    grad_inv_std = plain.times(grad_scale, weight) + directly
    mean = by_input * input_mean + (linear * z_sum + scale * grad_bias) / count
    grad_input = _affine(centered, -(inv_std**3) * grad_inv_std / count, -mean, *terms)
    return grad_grad, grad_input, grad_scale * inv_std, grad_bias, curved


def _sum(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x less its channels' means, the means, and the variances."""
    count = x.numel() // x.size(1)
    mean = _sum(x) / count
    centered = x + reference.along(-mean, 1, x)
    return centered, mean, _sum(centered * centered) / count


def _centered(input: Tensor, statistics: Tensor, eps: float, afresh: bool) -> tuple[Tensor, Tensor]:
    """Also returns the reciprocals of the deviations."""
    x = input.to(statistics.dtype)
    if afresh:
        centered, _, variance = _moments(x)
        return centered, (variance + eps).rsqrt()
    mean, _, inv_std, _, _ = statistics.view(5, x.size(1))
    return x - reference.along(mean, 1, x), inv_std


def _affine(
    x: Tensor, scale: Tensor, shift: Tensor | None = None, *more: tuple[Tensor, Tensor]
) -> Tensor:
    """`more` holds further tensors to add, each with its scale."""
    total = x * reference.along(scale, 1, x)
    # In place spares a CPU's cache, but vmap cannot write a batch into a single tensor.
    in_place = native.is_eager(total, shift, *itertools.chain(*more))
    add, addcmul = (Tensor.add_, Tensor.addcmul_) if in_place else (Tensor.add, Tensor.addcmul)
    if shift is not None:
        total = add(total, reference.along(shift, 1, x))
    for term, its_scale in more:
        total = addcmul(total, term, reference.along(its_scale, 1, x))
    return total

"""What torch.compile is given where plain ops would lose.

Inductor writes a piecewise-linear activation's mask on the CPU at a small fraction of memory
speed, so there a large chain that needs a gradient becomes an operator (csrc/ops/operators.cpp).
Everywhere else it gets plain ops, which it can fuse with their neighbours.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import masks, reference
from . import internals
from .activation import Activation
from .chain import Chain
from .extension import KERNEL_IDS, native
from .records import RECORDS

_FEWEST_ELEMENTS = 1 << 15
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def serves(activation: Activation, input: Tensor, chain: Chain) -> bool:
    if native is None or not torch.compiler.is_dynamo_compiling():
        return False
    # torch 2.11 traces `is_exporting()` as always true, and has the truth in this flag.
    if torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True):
        return False
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    has_tail = chain.gate is not None or chain.skip is not None or chain.drop_probability > 0
    if RECORDS[activation.name].active is None or has_tail:
        return False
    tensors = [tensor for tensor in (input, chain.bias, chain.residual) if tensor is not None]
    return (
        all(type(t) in (Tensor, torch.nn.Parameter) and t.dtype in _DTYPES for t in tensors)
        and input.device.type == "cpu"
        and (chain.residual is None or chain.residual.dtype == input.dtype)
        and torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors)
        and not internals.is_transforming()
        and guard_or_false(input.numel() >= _FEWEST_ELEMENTS)
    )


def activate(activation: Activation, input: Tensor, chain: Chain, inplace: bool = False) -> Tensor:
    name, a, b, _ = activation
    residual = None if chain.residual is None else chain.residual.expand_as(input)
    bias_dim = None if chain.bias is None else chain.bias_dim % input.dim()
    formula = (KERNEL_IDS[name], a, b, chain.gain, chain.clamp, bias_dim)
    output = torch.ops.fused_act.masked_forward(input, chain.bias, residual, *formula)[0]
    return input.copy_(output) if inplace else output


def _fake_forward(input: Tensor, bias: Any, residual: Any, *formula: Any) -> tuple[Tensor, ...]:
    kernel, _, _, _, clamp, _ = formula
    masks = native.masks_saved(kernel, clamp is not None)
    sizes = [(input.numel() + 7) // 8 if is_saved else 0 for is_saved in masks]
    return torch.empty_like(input), *(input.new_empty(size, dtype=torch.uint8) for size in sizes)


def _fake_backward(
    grad: Tensor, passed: Tensor, positive: Tensor, strides: list[int], *formula: Any
) -> tuple[Tensor, Tensor]:
    bias_dim, wide = formula[-1], torch.promote_types(grad.dtype, torch.float32)
    channels = 0 if bias_dim is None else grad.size(bias_dim)
    return grad.new_empty_strided(grad.shape, strides), grad.new_empty(channels, dtype=wide)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.strides, ctx.formula = output[0].stride(), inputs[3:]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    _kernel, slope, _b, gain, _clamp, bias_dim = ctx.formula
    if torch.is_grad_enabled():
        passed, positive = (mask if len(mask) else None for mask in ctx.saved_tensors)
        scaled = reference.widen(grad, grad.dtype) * gain
        grad_sum = masks.backward(scaled, ctx.strides, passed, positive, slope)
        grad_bias = (
            None if bias_dim is None else grad_sum.movedim(bias_dim, 0)[..., None].flatten(1).sum(1)
        )
    else:
        backward = torch.ops.fused_act.masked_backward
        grad_sum, grad_bias = backward(grad, *ctx.saved_tensors, ctx.strides, *ctx.formula)
    grads = zip((grad_sum, grad_bias, grad_sum), ctx.needs_input_grad, strict=False)
    return *(result if wanted else None for result, wanted in grads), *[None] * len(ctx.formula)


if native is not None:
    torch.library.register_fake("fused_act::masked_forward", _fake_forward)
    torch.library.register_fake("fused_act::masked_backward", _fake_backward)
    torch.library.register_autograd("fused_act::masked_forward", _backward, setup_context=_save)

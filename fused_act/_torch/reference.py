"""Every operation in plain torch ops, for the calls that no kernel serves.

The code also runs on torch.fx proxies, so it branches on a shape or dtype only for real tensors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from .._core.activation import Activation
from .._core.chain import Chain, is_symbolic, result_dtype
from .._core.records import RECORDS

NARROW_DTYPES = (torch.float16, torch.bfloat16)


def activate(
    activation: Activation,
    input: Tensor,
    chain: Chain,
    inplace: bool = False,
    keep: Tensor | None = None,
) -> Tensor:
    """The whole formula. `keep` is dropout's mask; without it, torch's own stream draws one."""
    record = RECORDS[activation.name]
    if chain.is_empty and not _torch_differs(activation, input, inplace):
        if not inplace:
            return record.forward(input, activation)
        if record.in_place is not None:
            return record.in_place(input, activation)
    if inplace:
        # Autograd may save these, and any of them may share the input's memory.
        chain = chain.with_operands(lambda operand: operand.clone())
        return input.copy_(activate(activation, input.clone(), chain, keep=keep))

    dtype = _output_dtype(input, *chain.operands.values())
    z = pre_activation(input, chain, dtype)
    gate = None if chain.gate is None else widen(chain.gate, dtype)
    p = chain.drop_probability
    if p > 0:
        keep = _draw_keep(z, p) if keep is None else keep
        # Selecting here too keeps a dropped element's gradient 0 where its slope is NaN.
        z = torch.where(keep, z, 0)
        gate = None if gate is None else torch.where(keep, gate, 0)
    y = z if activation.name == "identity" and not chain.is_empty else record.forward(z, activation)
    if chain.gain != 1:
        y = y * chain.gain
    if gate is not None:
        y = y * (torch.sigmoid(gate) if chain.sigmoid_gate else gate)
    if chain.clamp is not None:
        y = torch.where(y.abs() <= chain.clamp, y, y.detach().clamp(-chain.clamp, chain.clamp))
    if keep is not None:
        y = torch.where(keep, y * keep_scale(p), 0)
    if chain.skip is not None:
        y = y + widen(chain.skip, dtype)
    return y if dtype is None else y.to(dtype)


def glu(activation: Activation, input: Tensor, dim: int) -> Tensor:
    if activation.name == "sigmoid" and (is_symbolic(input) or input.dtype not in NARROW_DTYPES):
        return F.glu(input, dim)
    halves = input.chunk(2, dim)
    return activate(activation, halves[1], Chain(gate=halves[0]))


def batch_norm(
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    *settings: Any,
) -> Tensor:
    """Not yet rounded. The settings are `training`, `momentum` and `eps`."""
    if weight is None and bias is not None:  # torch's second derivative would lose the bias's part.
        weight = torch.ones_like(bias)
    operands: Any = (input, *running, weight, bias)
    if is_symbolic(*operands) or input.dtype not in NARROW_DTYPES:
        return F.batch_norm(*operands, *settings)
    wide: Any = [t.float() if t is not None and t.dtype == input.dtype else t for t in operands]
    normalized = F.batch_norm(*wide, *settings)
    for statistic, updated in zip(running, wide[1:3], strict=True):
        if settings[0] and statistic is not None and statistic is not updated:
            statistic.copy_(updated)
    return normalized


def batch_norm_act(
    activation: Activation, input: Tensor, *norm_arguments: Any, residual: Tensor | None
) -> Tensor:
    dtype = _output_dtype(input, residual)
    y = activate(activation, batch_norm(input, *norm_arguments), Chain(residual=residual))
    return y if dtype is None else y.to(dtype)


def group_norm_act(
    activation: Activation, input: Tensor, groups: int, weight: Any, bias: Any, eps: float
) -> Tensor:
    if weight is None and bias is not None:  # torch's backward would need it.
        weight = torch.ones_like(bias)
    if is_symbolic(input) or input.dtype not in NARROW_DTYPES:
        return activate(activation, F.group_norm(input, groups, weight, bias, eps), Chain())
    wide: Any = [t if t is None or t.dtype != input.dtype else t.float() for t in (weight, bias)]
    return group_norm_act(activation, input.float(), groups, *wide, eps=eps).to(input.dtype)  # type: ignore[misc]


def pre_activation(input: Tensor, chain: Chain, dtype: Any) -> Tensor:
    z = widen(input, dtype)
    if chain.bias is not None:
        bias = chain.bias if dtype is None else chain.bias.to(z.dtype)
        if chain.bias_dim == -1:
            z = z + bias
        elif is_symbolic(z):
            z = (z.movedim(chain.bias_dim, -1) + bias).movedim(-1, chain.bias_dim)
        else:
            z = z + along(bias, chain.bias_dim, z)
    return z if chain.residual is None else z + widen(chain.residual, dtype)


def along(values: Tensor, dim: int, like: Tensor) -> Tensor:
    """1-D `values`, shaped to broadcast along that dimension of `like`."""
    return values.reshape(values.size(0), *[1] * (like.dim() - 1 - dim % like.dim()))


def widen(tensor: Tensor, dtype: Any) -> Tensor:
    """`tensor` in the type that a chain whose result is `dtype` computes in."""
    if dtype is None:
        return tensor
    return tensor.to(dtype).to(_record(torch.promote_types, dtype, torch.float32))


def keep_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def _output_dtype(input: Tensor, *operands: Tensor | None) -> Any:
    """None for integer and complex inputs, which are left to torch's own rules."""
    if not is_symbolic(input, *operands):
        return result_dtype(input, *operands) if input.is_floating_point() else None
    dtype = input.dtype
    for operand in operands:
        if operand is not None:
            dtype = _record(torch.promote_types, dtype, _record(torch.result_type, input, operand))
    return dtype


def _record(function: Any, *args: Any) -> Any:
    """Calls a dtype function, which torch.fx does not record by itself."""
    for arg in args:
        if isinstance(arg, Proxy):
            return arg.tracer.create_proxy("call_function", function, args, {})
    return function(*args)


def _draw_keep(z: Tensor, p: float) -> Tensor:
    return torch.zeros_like(z, dtype=torch.bool) if p == 1 else torch.rand_like(z) >= p


def _torch_differs(activation: Activation, input: Tensor, inplace: bool) -> bool:
    """Whether torch's own op breaks a rule that the kernels keep."""
    if RECORDS[activation.name].torch_rounds:
        return not is_symbolic(input) and input.dtype in NARROW_DTYPES
    # In place, it reads the branch from the output's sign.
    return inplace and activation.name in ("leaky_relu", "elu") and activation.a < 0

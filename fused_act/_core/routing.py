"""Sends each call to the kernels or to the reference.

The extension returns None for any call that is not a valid one on eager tensors of one
shape and dtype. Such a call is checked here, and offered again once its operands match. It returns
NotImplemented for a valid call that torch's own op would finish sooner.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _triton
from .._torch import philox, reference
from . import extension, operators
from .activation import Activation
from .backends import AUTO, CPP, NAMES, TORCH, TRITON, choice
from .chain import Chain, check, check_learned, is_symbolic, result_dtype
from .extension import native
from .records import LEARNED, NAMED, RECORDS

_ALONE = Chain()
_CAST_BY_AUTOCAST = frozenset(name for name, record in RECORDS.items() if record.autocast)


def activate(
    activation: Activation, input: Tensor, inplace: bool = False, chain: Chain | None = None
) -> Tensor:
    """The elementwise formula."""
    if activation[0] in _CAST_BY_AUTOCAST and not inplace:
        input = _cast_by_autocast(activation, input)
        if activation[0] in LEARNED and chain is not None and chain.residual is not None:
            chain = chain._replace(residual=_cast_by_autocast(activation, chain.residual))
    eager = native is not None and not is_dynamo_compiling()
    if eager:
        output = native.activate(choice.backend, activation, input, inplace, chain)
        if output is NotImplemented:
            return reference.activate(activation, input, _ALONE, inplace)
        if output is not None:
            return output
    chain = _ALONE if chain is None else chain
    check(input, chain, inplace)
    if activation.name in LEARNED:
        check_learned(input, activation)
    if would_round_a_number(input, *chain.operands.values()):
        wide = activate(activation, input.float(), False, chain)
        return input.copy_(wide) if inplace else wide.to(input.dtype)
    if eager and native.is_eager(input, chain.bias, *chain.operands.values()):
        return _activate_eager(activation, input, inplace, chain)
    if choice.backend in (AUTO, CPP) and operators.serves(activation, input, chain):
        return operators.activate(activation, input, chain, inplace)
    permit_reference(input)
    return reference.activate(activation, input, chain, inplace)


def would_round_a_number(input: Tensor, *operands: Tensor | None) -> bool:
    """A 0-dim operand does not widen a 16-bit result, but torch computes with it unrounded."""
    if is_symbolic(input, *operands) or input.dtype not in reference.NARROW_DTYPES:
        return False
    has_one = any(t is not None and t.dim() == 0 and t.dtype != input.dtype for t in operands)
    return has_one and result_dtype(input, *operands) == input.dtype


def _activate_eager(activation: Activation, input: Tensor, inplace: bool, chain: Chain) -> Tensor:
    dtype = result_dtype(input, *chain.operands.values())
    if input.is_floating_point() and dtype.is_floating_point:
        bias = chain.bias
        matched = chain.with_operands(lambda operand: matched_to(operand, input, dtype))._replace(
            bias=bias if bias is None or bias.is_floating_point() else bias.double()
        )
        if activation.name in LEARNED:
            if bias is not None and (input.dim() < 2 or chain.bias_dim % input.dim() != 1):
                # The kernels know one dimension of channels.
                z = reference.pre_activation(input, Chain(bias, chain.bias_dim), dtype)
                with torch.autocast(input.device.type, enabled=False):
                    output = activate(activation, z, False, chain._replace(bias=None))
                return input.copy_(output) if inplace else output.to(dtype)
            activation = _for_each_channel(activation, input)
        output = native.activate(
            choice.backend, activation, input.to(dtype), bool(inplace), matched
        )
        if isinstance(output, Tensor):
            return output
    permit_reference(input)
    p = chain.drop_probability
    keep = philox.keep_mask(input, p) if p > 0 else None
    output = reference.activate(activation, input, chain, inplace, keep)
    if inplace or chain.is_empty or output.stride() == input.stride():
        return output
    return torch.empty_like(input, dtype=output.dtype).copy_(output)


def _for_each_channel(activation: Activation, input: Tensor) -> Activation:
    channels = input.size(1) if input.dim() > 1 else 1
    learned = (each for each in activation[1:3] if isinstance(each, Tensor))
    floating = (each if each.is_floating_point() else each.double() for each in learned)
    return Activation(activation.name, *(each.expand(channels) for each in floating))  # type: ignore[arg-type]


def dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """torch's own op serves the calls that drop nothing, and refuses the bad ones."""
    drops = training is True and isinstance(p, (float, int)) and 0 < p <= 1
    if drops and native is not None and not is_dynamo_compiling() and isinstance(input, Tensor):
        is_ours = native.is_eager(input) and input.is_floating_point()
        if is_ours:
            return activate(NAMED["identity"], input, inplace, Chain(dropout=p))
    if drops:
        permit_reference(input)
    return F.dropout(input, p, training, inplace)


def glu(activation: Activation, input: Tensor, dim: int) -> Tensor:
    if activation.name in _CAST_BY_AUTOCAST:
        input = _cast_by_autocast(activation, input)
    if native is not None and not is_dynamo_compiling():
        output = native.glu(choice.backend, activation, input, dim)
        if output is NotImplemented:
            return F.glu(input, dim)
        if output is not None:
            return output
    check(input, _ALONE)
    if not (is_symbolic(input) or torch.jit.is_tracing()):
        if input.dim() == 0:
            raise RuntimeError("glu needs an input with at least 1 dimension, got 0")
        if input.size(dim) % 2:
            raise RuntimeError(f"glu halves dim {dim}, which must be even, got {input.size(dim)}")
    if activation.name in LEARNED:
        halves = input.chunk(2, dim)
        return activate(activation, halves[1], False, Chain(gate=halves[0]))
    permit_reference(input)
    return reference.glu(activation, input, dim)


def autocast_widens(input: Tensor) -> bool:
    return (
        torch.is_autocast_enabled("cuda")
        and isinstance(input, Tensor)
        and input.is_cuda
        and input.dtype in reference.NARROW_DTYPES
    )


def widened_by_autocast(input: Tensor) -> Tensor:
    """For the ops that CUDA's autocast runs in fp32."""
    return input.float() if autocast_widens(input) else input


def _cast_by_autocast(activation: Activation, input: Tensor) -> Tensor:
    if RECORDS[activation.name].autocast == "fp32":
        return widened_by_autocast(input)
    is_eligible = isinstance(input, Tensor) and input.dtype in (
        torch.float32,
        *reference.NARROW_DTYPES,
    )
    if is_eligible and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return input.to(torch.get_autocast_dtype(input.device.type))
    return input


def matched_to(operand: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
    if operand.device != input.device:
        # A number on the CPU. Unlike a copy, `fill_` neither waits for the GPU nor breaks a graph.
        operand = input.new_empty((), dtype=dtype).fill_(operand)
    return operand.to(dtype) if operand.shape == input.shape else operand.to(dtype).expand_as(input)


def permit_reference(input: Tensor) -> None:
    """Raises if a named back end was asked for, since it never falls back."""
    if choice.backend in (CPP, TRITON):
        raise RuntimeError(
            f"the {NAMES[choice.backend]!r} back end cannot serve {_obstacle(input)}"
        )
    if native is None and choice.backend != TORCH and not is_compiling():
        extension.warn_once()


def _obstacle(input: Tensor) -> str:
    if native is None:
        return f"any call: {extension.problem}"
    if is_compiling() or not native.is_eager(input):
        return "traced or transformed calls, or any tensors but plain strided CPU and CUDA ones"
    if choice.backend == TRITON and (reason := _triton.obstacle(input.device)):
        return f"tensors on {input.device} here. {reason}"
    if not native.serves(choice.backend, input.device):
        return f"tensors on {input.device} here; `python -m fused_act info` shows what is usable"
    return f"this call on a {input.dtype} input: the kernels do not take one of its arguments"

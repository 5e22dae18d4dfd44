"""Sends each call to the kernels or to the reference.

The extension returns None for any call that is not a valid one on ordinary eager tensors of one
shape and dtype. Such a call is checked here, and offered again once its operands match. It returns
NotImplemented for a valid call that torch's own op would finish sooner.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .. import _triton
from .._torch import philox, reference
from . import extension, operators
from .activations import NAMED, WIDENED_BY_AUTOCAST, Activation
from .backends import AUTO, CPP, NAMES, TORCH, TRITON, choice
from .chain import Chain, check, is_symbolic, result_dtype
from .extension import native

_ALONE = Chain()


def activate(
    activation: Activation, input: Tensor, inplace: bool = False, chain: Chain | None = None
) -> Tensor:
    """The elementwise formula."""
    if activation[0] in WIDENED_BY_AUTOCAST and not inplace:
        input = widened_by_autocast(input)
    eager = native is not None and not is_dynamo_compiling()
    if eager:
        output = native.activate(choice.backend, activation, input, inplace, chain)
        if output is NotImplemented:
            return reference.activate(activation, input, _ALONE, inplace)
        if output is not None:
            return output
    chain = _ALONE if chain is None else chain
    check(input, chain, inplace)
    if _would_round_a_number(input, *chain.operands.values()):
        wide = activate(activation, input.float(), False, chain)
        return input.copy_(wide) if inplace else wide.to(input.dtype)
    if eager and native.is_ordinary(input, chain.bias, *chain.operands.values()):
        return _activate_ordinary(activation, input, inplace, chain)
    if choice.backend in (AUTO, CPP) and operators.serves(activation, input, chain):
        return operators.activate(activation, input, chain, inplace)
    _permit_reference(input)
    return reference.activate(activation, input, chain, inplace)


def _would_round_a_number(input: Tensor, *operands: Tensor | None) -> bool:
    """A 0-dim operand does not widen a 16-bit result, but torch computes with it unrounded."""
    if is_symbolic(input, *operands) or input.dtype not in reference.NARROW_DTYPES:
        return False
    has_one = any(t is not None and t.dim() == 0 and t.dtype != input.dtype for t in operands)
    return has_one and result_dtype(input, *operands) == input.dtype


def _activate_ordinary(
    activation: Activation, input: Tensor, inplace: bool, chain: Chain
) -> Tensor:
    dtype = result_dtype(input, *chain.operands.values())
    if input.is_floating_point() and dtype.is_floating_point:
        bias = chain.bias
        matched = chain.with_operands(lambda operand: _match(operand, input, dtype))._replace(
            bias=bias if bias is None or bias.is_floating_point() else bias.double()
        )
        output = native.activate(
            choice.backend, activation, input.to(dtype), bool(inplace), matched
        )
        if isinstance(output, Tensor):
            return output
    _permit_reference(input)
    p = chain.drop_probability
    keep = philox.keep_mask(input, p) if p > 0 else None
    output = reference.activate(activation, input, chain, inplace, keep)
    if inplace or chain.is_empty or output.stride() == input.stride():
        return output
    return torch.empty_like(input, dtype=output.dtype).copy_(output)


def dropout(input: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """torch's own op serves the calls that drop nothing, and refuses the bad ones."""
    drops = training is True and isinstance(p, (float, int)) and 0 < p <= 1
    if drops and native is not None and not is_dynamo_compiling() and isinstance(input, Tensor):
        is_ours = native.is_ordinary(input) and input.is_floating_point()
        if is_ours:
            return activate(NAMED["identity"], input, inplace, Chain(dropout=p))
    if drops:
        _permit_reference(input)
    return F.dropout(input, p, training, inplace)


def glu(activation: Activation, input: Tensor, dim: int) -> Tensor:
    if activation.name in WIDENED_BY_AUTOCAST:
        input = widened_by_autocast(input)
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
    _permit_reference(input)
    return reference.glu(activation, input, dim)


def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if native is not None and not is_dynamo_compiling() and isinstance(input, Tensor):
        wanted = torch.float32 if dtype is None and _is_widened_by_autocast(input) else dtype
        # The kernels widen as they read, where a cast would double the bytes moved.
        widens = wanted is torch.float32 and input.dtype in reference.NARROW_DTYPES
        if wanted is not None and not widens:
            input = input.to(wanted)
        output = native.softmax(choice.backend, input, dim, widens)
        if output is not None and output is not NotImplemented:
            return output
    output = F.softmax(input, dim, dtype=dtype)  # First, so that a bad call gets torch's error.
    _permit_reference(input)
    return output


def batch_norm_act(
    activation: Activation,
    input: Tensor,
    running: tuple[Tensor | None, Tensor | None],
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
) -> Tensor:
    settings = (weight, bias, training, momentum, eps)
    if activation.name in WIDENED_BY_AUTOCAST and _is_widened_by_autocast(input):
        return _in_two_steps(activation, input, running, settings, residual)
    eager = native is not None and not is_dynamo_compiling()
    if eager:
        output = native.batch_norm_act(
            choice.backend, activation, input, *running, *settings, residual
        )
        if output is not None:
            return output
    if residual is not None:
        check(input, Chain(residual=residual))
    if eager and residual is not None and native.is_ordinary(input, residual):
        if result_dtype(input, residual) != input.dtype or _would_round_a_number(input, residual):
            return _in_two_steps(activation, input, running, settings, residual)
        if (matched := _match(residual, input, input.dtype)) is not residual:
            return batch_norm_act(activation, input, running, *settings, matched)
    if choice.backend in (CPP, TRITON):
        # A bad call gets torch's error, and a refused one leaves the statistics alone.
        mean, variance = (None if t is None else t.clone() for t in running)
        reference.batch_norm_act(activation, input, (mean, variance), *settings, residual=residual)
    _permit_reference(input)
    chain = Chain(residual=residual)
    if choice.backend == AUTO and operators.serves(activation, input, chain):
        # The sum is formed before the one rounding, as in the kernels.
        normalized = reference.batch_norm(input, running, *settings)
        chain = Chain(residual=None if residual is None else residual.to(normalized.dtype))
        return operators.activate(activation, normalized, chain).to(input.dtype)
    return reference.batch_norm_act(activation, input, running, *settings, residual=residual)


def _in_two_steps(
    activation: Activation, input: Tensor, running: Any, settings: Any, residual: Tensor | None
) -> Tensor:
    """The norm keeps the input's dtype, and only what follows it is wider."""
    chain = Chain(residual=residual)
    check(input, chain)  # Before the statistics move.
    normalized = batch_norm_act(NAMED["identity"], input, running, *settings, residual=None)  # type: ignore[misc]
    return activate(activation, normalized, chain=chain)


def _is_widened_by_autocast(input: Tensor) -> bool:
    return (
        torch.is_autocast_enabled("cuda")
        and isinstance(input, Tensor)
        and input.is_cuda
        and input.dtype in reference.NARROW_DTYPES
    )


def widened_by_autocast(input: Tensor) -> Tensor:
    """For the ops that CUDA's autocast runs in fp32."""
    return input.float() if _is_widened_by_autocast(input) else input


def _match(operand: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
    if operand.device != input.device:
        # A number on the CPU. Unlike a copy, `fill_` neither waits for the GPU nor breaks a graph.
        operand = input.new_empty((), dtype=dtype).fill_(operand)
    return operand.to(dtype) if operand.shape == input.shape else operand.to(dtype).expand_as(input)


def _permit_reference(input: Tensor) -> None:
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
    if is_compiling() or not native.is_ordinary(input):
        return "traced or transformed calls, or any tensors but plain strided CPU and CUDA ones"
    if choice.backend == TRITON and (reason := _triton.obstacle(input.device)):
        return f"tensors on {input.device} here. {reason}"
    if not native.serves(choice.backend, input.device):
        return f"tensors on {input.device} here; `python -m fused_act info` shows what is usable"
    return f"this call on a {input.dtype} input: its tensors must all be plain floating-point ones"

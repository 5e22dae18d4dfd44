"""Sends a norm with its activation to the kernels or to the reference, as `routing` does."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch import reference
from . import operators
from .activation import Activation
from .backends import AUTO, CPP, TORCH, TRITON, choice
from .chain import Chain, check, check_learned, result_dtype
from .extension import native
from .records import LEARNED, NAMED, RECORDS
from .routing import (
    activate,
    autocast_widens,
    matched_to,
    permit_reference,
    widened_by_autocast,
    would_round_a_number,
)

# On an H100, contiguous planes of 256 elements gave 0.9x of eager, and those of 1,024 gave 1.8x.
FEWEST_IN_A_PLANE, _FEWEST_IN_A_GPU_PLANE = 128, 512
# Regrouping gained 2.9x on planes of 7, and lost on tensors of 4,096 elements.
_SHORTEST_GOOD_PLANE, _FEWEST_TO_REGROUP = 8, 1 << 15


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
    if _runs_apart(activation, input):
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
    if eager and residual is not None and native.is_eager(input, residual):
        if result_dtype(input, residual) != input.dtype or would_round_a_number(input, residual):
            return _in_two_steps(activation, input, running, settings, residual)
        if (matched := matched_to(residual, input, input.dtype)) is not residual:
            return batch_norm_act(activation, input, running, *settings, matched)
    if choice.backend in (CPP, TRITON):
        # A bad call gets torch's error, and a refused one leaves the statistics alone.
        mean, variance = (None if t is None else t.clone() for t in running)
        reference.batch_norm_act(activation, input, (mean, variance), *settings, residual=residual)
    permit_reference(input)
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
    chain = Chain(residual=residual)
    check(input, chain)  # Before the statistics move.
    normalized = batch_norm_act(NAMED["identity"], input, running, *settings, residual=None)  # type: ignore[misc]
    return activate(activation, normalized, chain=chain)


def _runs_apart(activation: Activation, input: Tensor) -> bool:
    """The norm's kernels have no room for learned parameters, and keep the input's dtype."""
    if activation.name in LEARNED:
        check_learned(input, activation)  # Before the statistics move.
        return True
    return RECORDS[activation.name].autocast == "fp32" and autocast_widens(input)


def has_small_planes(input: Tensor) -> bool:
    """There group norm's work and memory by channel outweigh those by element."""
    return math.prod(input.shape[2:]) < (
        FEWEST_IN_A_PLANE if input.is_cpu else _FEWEST_IN_A_GPU_PLANE
    )


def _is_planar(input: Tensor) -> bool:
    """Whether its result is contiguous, as that of a contiguous tensor's slice is."""
    return input.is_contiguous() or (
        native.is_eager(input) and torch.empty_like(input, device="meta").is_contiguous()
    )


def _on_small_planes(
    activation: Activation, input: Tensor, groups: int, weight: Any, bias: Any, eps: float
) -> Tensor:
    """On a CPU, torch's norm works plane by plane. So where those are tiny, each group stands as
    one plane, and the weight and the bias follow as a batch norm's whose statistics do nothing."""
    if native.is_eager(input, weight, bias) and _is_worth_regrouping(input, groups):
        normalized = F.group_norm(input.view(len(input), groups, -1), groups, eps=eps)
        idle = input.new_zeros(input.size(1)), input.new_ones(input.size(1))
        settings = (*idle, weight, bias, False, 0.0, 0.0, None)
        output = native.batch_norm_act(AUTO, activation, normalized.view_as(input), *settings)
        if output is not None:
            return output
    return activate(activation, F.group_norm(input, groups, weight, bias, eps))


def _is_worth_regrouping(input: Tensor, groups: int) -> bool:
    if not (input.is_cpu and input.dim() > 1 and input.numel() >= _FEWEST_TO_REGROUP):
        return False
    if input.dtype in reference.NARROW_DTYPES:  # It would round before the weight is applied.
        return False
    if type(groups) is not int or groups <= 0 or input.size(1) % groups:
        return False
    plane = math.prod(input.shape[2:])
    return plane < _SHORTEST_GOOD_PLANE <= input.size(1) // groups * plane


def group_norm_act(
    activation: Activation,
    input: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if autocast_widens(input):
        input, weight, bias = map(widened_by_autocast, (input, weight, bias))  # type: ignore[arg-type]
    settings, is_eager = (groups, weight, bias, eps), False
    if _runs_apart(activation, input):
        return activate(activation, group_norm_act(NAMED["identity"], input, *settings))
    if native is not None and not is_dynamo_compiling():
        is_small = choice.backend == AUTO and type(input) is Tensor and has_small_planes(input)
        if is_small and _is_planar(input):
            return _on_small_planes(activation, input.contiguous(), *settings)
        output = native.group_norm_act(choice.backend, activation, input, *settings)
        if output is not None:
            return output
        is_eager = input is not None and native.is_eager(input)
    if is_eager and choice.backend != TORCH and not input.is_contiguous():
        return group_norm_act(activation, input.contiguous(), *settings)  # Samples interleave.
    # First, so that a bad call gets torch's error.
    output = reference.group_norm_act(activation, input, *settings)
    permit_reference(input)
    is_laid_out = not is_eager or output.stride() == input.stride()
    return output if is_laid_out else torch.empty_like(input).copy_(output)


def run_batch_norm(
    norm: Any,
    input: Tensor,
    activation: Activation,
    residual: Tensor | None = None,
) -> Tensor:
    """`batch_norm_act` with the parameters, mode and bookkeeping of a batch norm module."""
    updates = norm.training and norm.track_running_stats
    batches = norm.num_batches_tracked if updates else None
    momentum = norm.momentum
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    uses_running = updates or not norm.training
    mean, variance = (norm.running_mean, norm.running_var) if uses_running else (None, None)
    from_batch = norm.training or (mean is None and variance is None)
    settings = (norm.weight, norm.bias, from_batch, momentum, norm.eps)
    # Counted first, as a checkpoint may stop its recomputation inside the call.
    if batches is not None:
        batches.add_(1)
    try:
        return batch_norm_act(activation, input, (mean, variance), *settings, residual)
    except (RuntimeError, TypeError, ValueError):
        if batches is not None:  # A refused call changes nothing.
            batches.sub_(1)
        raise

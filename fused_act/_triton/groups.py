"""csrc/kernel/groups.h in Triton. A program takes one group, BLOCK channels at a time."""

import triton
import triton.language as tl

from .channels import (
    NORM_FORWARD,
    read,
    variance_of,
    write_gradient_tables,
    write_norm_tables,
    write_parameter_gradients,
)
from .jit import kernel


@triton.jit
def _place(done: tl.tensor, group: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    in_group = done + tl.arange(0, BLOCK)
    return tl.program_id(0).to(tl.int64) * group + in_group, in_group < group, channels


@triton.jit
def _totals(totals: tl.tensor, place: tl.tuple) -> tl.tuple:
    c, live, channels = place
    return read((totals, 1), c, live, 0), read((totals + channels, 1), c, live, 0)


@kernel
def groups_kernel(
    totals: tl.tensor,
    statistics: tl.tensor,
    pivot: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad_bias: tl.tensor,
    grad_weight: tl.tensor,
    grad_linear: tl.tensor,
    grad_constant: tl.tensor,
    count: tl.float64,
    momentum: tl.float64,
    eps: tl.float64,
    pivot_stride: tl.int64,
    mean_stride: tl.int64,
    var_stride: tl.int64,
    weight_stride: tl.int64,
    bias_stride: tl.int64,
    channels: tl.int64,
    group: tl.int32,
    parameters: tl.int64,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Its first arguments are those of `channels_kernel`, though it has no running statistics."""
    firsts, seconds = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    elements = tl.full((), count, tl.float64) * group
    if STEP == NORM_FORWARD:
        first = tl.full((BLOCK,), 0, tl.int64) + tl.program_id(0).to(tl.int64) * group
        first_pivot = read((pivot, pivot_stride), first, first < channels, 0)
        for done in range(0, group, BLOCK):
            place = _place(done, group, channels, BLOCK)
            own, squares = _totals(totals, place)
            d = tl.where(
                place[1], read((pivot, pivot_stride), place[0], place[1], 0) - first_pivot, 0.0
            )
            firsts += own + d * count
            seconds += squares + d * (2 * own + d * count)
        sums = (tl.sum(firsts), tl.sum(seconds))
        moments = (first_pivot + sums[0] / elements, 1 / tl.sqrt(variance_of(sums, elements) + eps))
        for done in range(0, group, BLOCK):
            place = _place(done, group, channels, BLOCK)
            c, live = place[0] % parameters, place[1]
            affine = (
                read((weight, weight_stride), c, live, 1),
                read((bias, bias_stride), c, live, 0),
            )
            write_norm_tables(statistics, place, moments, affine)
    else:
        for done in range(0, group, BLOCK):
            place = _place(done, group, channels, BLOCK)
            gradients = (grad_bias, grad_weight)
            scaled = write_parameter_gradients(gradients, statistics, place, _totals(totals, place))
            firsts += scaled[0]
            seconds += scaled[1]
        of_bias, of_weight = tl.sum(firsts) / elements, tl.sum(seconds) / elements
        for done in range(0, group, BLOCK):
            place = _place(done, group, channels, BLOCK)
            write_gradient_tables(
                (grad_linear, grad_constant), statistics, place, of_bias, of_weight
            )

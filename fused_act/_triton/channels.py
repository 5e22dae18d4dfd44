"""csrc/kernel/channels.h in Triton. A table is a pointer, or None, and a stride."""

import triton
import triton.language as tl

from . import elementary as m
from .jit import kernel

# A program adds up AT_ONCE partial sums of each of its BLOCK channels.
AT_ONCE = tl.constexpr(256)
TOTALS, NORM_FORWARD, NORM_BACKWARD = map(tl.constexpr, range(3))
MEAN, MEAN_ERROR, INV_STD, SCALE, SHIFT = map(tl.constexpr, range(5))


@triton.jit
def read(table: tl.tuple, channel: tl.tensor, live: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if table[0] is None:
        return tl.full(channel.shape, ABSENT, tl.float64)
    else:
        return m.widen(tl.load(table[0] + channel * table[1], live, other=0.0)).to(tl.float64)


@triton.jit
def write(table: tl.tuple, channel: tl.tensor, live: tl.tensor, values: tl.tensor) -> None:
    if table[0] is not None:
        m.store_rounded(table[0] + channel * table[1], values, live)


@triton.jit
def write_norm_tables(
    statistics: tl.tensor, place: tl.tuple, moments: tl.tuple, affine: tl.tuple
) -> None:
    c, live, channels = place
    mean, inv_std = moments
    scale = affine[0] * inv_std
    mean_error = mean - mean.to(statistics.dtype.element_ty).to(tl.float64)
    statistics += c
    tl.store(statistics + MEAN * channels, mean, live)
    tl.store(statistics + MEAN_ERROR * channels, mean_error, live)
    tl.store(statistics + INV_STD * channels, inv_std, live)
    tl.store(statistics + SCALE * channels, scale, live)
    tl.store(statistics + SHIFT * channels, affine[1] - mean_error * scale, live)


@triton.jit
def variance_of(totals: tl.tuple, count: tl.tensor) -> tl.tensor:
    offset = totals[0] / count
    return m.at_least(totals[1] / count - offset * offset, 0.0)


@triton.jit
def _prepare_forward(
    tables: tl.tuple,
    statistics: tl.tensor,
    place: tl.tuple,
    totals: tl.tuple,
    scalars: tl.tuple,
    FROM_BATCH: tl.constexpr,
) -> None:
    pivot, running, weight, bias = tables
    running_mean, running_var = running
    c, live, _channels = place
    count, momentum, eps = scalars
    mean, variance = read(running_mean, c, live, 0), read(running_var, c, live, 0)
    if FROM_BATCH:
        past_mean, past_variance = mean, variance
        mean = read(pivot, c, live, 0) + totals[0] / count
        variance = variance_of(totals, count)
        unbiased = variance * count / (count - 1)
        write(running_mean, c, live, past_mean * (1 - momentum) + mean * momentum)
        write(running_var, c, live, past_variance * (1 - momentum) + unbiased * momentum)
    affine = (read(weight, c, live, 1), read(bias, c, live, 0))
    write_norm_tables(statistics, place, (mean, 1 / tl.sqrt(variance + eps)), affine)


@triton.jit
def _statistic(statistics: tl.tensor, place: tl.tuple, WHICH: tl.constexpr) -> tl.tensor:
    return read((statistics + WHICH * place[2], 1), place[0], place[1], 0)


@triton.jit
def write_parameter_gradients(
    gradients: tl.tuple, statistics: tl.tensor, place: tl.tuple, totals: tl.tuple
) -> tl.tuple:
    """Returns the bias's and the weight's, times the scale."""
    about_the_mean = totals[1] - _statistic(statistics, place, MEAN_ERROR) * totals[0]
    grad_weight = about_the_mean * _statistic(statistics, place, INV_STD)
    write((gradients[0], 1), place[0], place[1], totals[0])
    write((gradients[1], 1), place[0], place[1], grad_weight)
    scale = _statistic(statistics, place, SCALE)
    return scale * totals[0], scale * grad_weight


@triton.jit
def write_gradient_tables(
    tables: tl.tuple,
    statistics: tl.tensor,
    place: tl.tuple,
    of_bias: tl.tensor,
    of_weight: tl.tensor,
) -> None:
    linear = -of_weight * _statistic(statistics, place, INV_STD)
    write((tables[0], 1), place[0], place[1], linear)
    constant = -of_bias - linear * _statistic(statistics, place, MEAN_ERROR)
    write((tables[1], 1), place[0], place[1], constant)


@kernel
def channels_kernel(
    partials: tl.tensor,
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
    sample_channels: tl.int64,
    per_channel: tl.int32,
    pieces: tl.int32,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    c = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = c < channels
    sums = tl.zeros((BLOCK, AT_ONCE), tl.float64)
    weighted_sums = sums
    if partials is not None:
        in_sample = (c % sample_channels)[:, None]
        sample = partials + (c[:, None] - in_sample) * per_channel
        for first in range(0, per_channel, AT_ONCE):
            i = first + tl.arange(0, AT_ONCE)[None, :]
            at = sample + ((i // pieces * sample_channels + in_sample) * pieces + i % pieces)
            present = live[:, None] & (i < per_channel)
            sums += tl.load(at, present, other=0.0).to(tl.float64)
            if STEP != TOTALS or grad_weight is not None:
                weighted = tl.load(at + per_channel * channels, present, other=0.0)
                weighted_sums += weighted.to(tl.float64)
    place, totals = (c, live, channels), (tl.sum(sums, 1), tl.sum(weighted_sums, 1))
    if STEP == TOTALS:
        write((grad_bias, 1), c, live, totals[0])
        write((grad_weight, 1), c, live, totals[1])
    elif STEP == NORM_FORWARD:
        running = ((running_mean, mean_stride), (running_var, var_stride))
        tables = ((pivot, pivot_stride), running, (weight, weight_stride), (bias, bias_stride))
        scalars = (count, momentum, eps)
        _prepare_forward(tables, statistics, place, totals, scalars, partials is not None)
    else:
        scaled = write_parameter_gradients((grad_bias, grad_weight), statistics, place, totals)
        tables = (grad_linear, grad_constant)
        write_gradient_tables(tables, statistics, place, scaled[0] / count, scaled[1] / count)

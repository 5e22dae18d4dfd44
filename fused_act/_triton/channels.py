"""csrc/kernel/channels.h in Triton. A table is a pointer, or None, and a stride."""

import triton
import triton.language as tl

from . import elementary as m
from .jit import kernel

# A program adds up AT_ONCE partial sums of each of its BLOCK channels.
AT_ONCE = tl.constexpr(256)
BIAS_GRADIENT, NORM_FORWARD, NORM_BACKWARD = map(tl.constexpr, range(3))
MEAN, MEAN_ERROR, INV_STD, SCALE, SHIFT = map(tl.constexpr, range(5))


@triton.jit
def _read(table: tl.tuple, channel: tl.tensor, live: tl.tensor, ABSENT: tl.constexpr) -> tl.tensor:
    if table[0] is None:
        return tl.full(channel.shape, ABSENT, tl.float64)
    else:
        return m.widen(tl.load(table[0] + channel * table[1], live, other=0.0)).to(tl.float64)


@triton.jit
def _write(table: tl.tuple, channel: tl.tensor, live: tl.tensor, values: tl.tensor) -> None:
    if table[0] is not None:
        m.store_rounded(table[0] + channel * table[1], values, live)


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
    c, live, channels = place
    count, momentum, eps = scalars
    mean, variance = _read(running_mean, c, live, 0), _read(running_var, c, live, 0)
    if FROM_BATCH:
        past_mean, past_variance = mean, variance
        offset = totals[0] / count
        mean = _read(pivot, c, live, 0) + offset
        variance = m.at_least(totals[1] / count - offset * offset, 0.0)
        unbiased = variance * count / (count - 1)
        _write(running_mean, c, live, past_mean * (1 - momentum) + mean * momentum)
        _write(running_var, c, live, past_variance * (1 - momentum) + unbiased * momentum)
    inv_std = 1 / tl.sqrt(variance + eps)
    scale = _read(weight, c, live, 1) * inv_std
    mean_error = mean - mean.to(statistics.dtype.element_ty).to(tl.float64)
    statistics += c
    tl.store(statistics + MEAN * channels, mean, live)
    tl.store(statistics + MEAN_ERROR * channels, mean_error, live)
    tl.store(statistics + INV_STD * channels, inv_std, live)
    tl.store(statistics + SCALE * channels, scale, live)
    tl.store(statistics + SHIFT * channels, _read(bias, c, live, 0) - mean_error * scale, live)


@triton.jit
def _prepare_backward(
    tables: tl.tuple, statistics: tl.tensor, place: tl.tuple, totals: tl.tuple, count: tl.tensor
) -> None:
    grad_bias, grad_weight, grad_tilt, grad_shift = tables
    c, live, channels = place
    mean_error = _read((statistics + MEAN_ERROR * channels, 1), c, live, 0)
    inv_std = _read((statistics + INV_STD * channels, 1), c, live, 0)
    share = -_read((statistics + SCALE * channels, 1), c, live, 0) / count
    total = totals[0]
    weighted = (totals[1] - mean_error * total) * inv_std
    tilt = share * weighted * inv_std
    _write(grad_bias, c, live, total)
    _write(grad_weight, c, live, weighted)
    _write(grad_tilt, c, live, tilt)
    _write(grad_shift, c, live, share * total - tilt * mean_error)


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
    grad_tilt: tl.tensor,
    grad_shift: tl.tensor,
    count: tl.float64,
    momentum: tl.float64,
    eps: tl.float64,
    pivot_stride: tl.int64,
    mean_stride: tl.int64,
    var_stride: tl.int64,
    weight_stride: tl.int64,
    bias_stride: tl.int64,
    channels: tl.int64,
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
        for first in range(0, per_channel, AT_ONCE):
            i = first + tl.arange(0, AT_ONCE)[None, :]
            at = partials + ((i // pieces * channels + c[:, None]) * pieces + i % pieces)
            present = live[:, None] & (i < per_channel)
            sums += tl.load(at, present, other=0.0).to(tl.float64)
            if STEP != BIAS_GRADIENT:
                weighted = tl.load(at + per_channel * channels, present, other=0.0)
                weighted_sums += weighted.to(tl.float64)
    place, totals = (c, live, channels), (tl.sum(sums, 1), tl.sum(weighted_sums, 1))
    if STEP == BIAS_GRADIENT:
        _write((grad_bias, 1), c, live, totals[0])
    elif STEP == NORM_FORWARD:
        running = ((running_mean, mean_stride), (running_var, var_stride))
        tables = ((pivot, pivot_stride), running, (weight, weight_stride), (bias, bias_stride))
        scalars = (count, momentum, eps)
        _prepare_forward(tables, statistics, place, totals, scalars, partials is not None)
    else:
        gradients = ((grad_bias, 1), (grad_weight, 1), (grad_tilt, 1), (grad_shift, 1))
        _prepare_backward(gradients, statistics, place, totals, count)

"""csrc/normalization.h in Triton. A table is a pointer, or None, and a stride."""

import triton
import triton.language as tl

from . import elementary as m

BLOCK = tl.constexpr(128)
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


@triton.jit(do_not_specialize=["channels"])
def prepare_forward_kernel(
    tables: tl.tuple,
    statistics: tl.tensor,
    channels: tl.int64,
    count: tl.float64,
    momentum: tl.float64,
    eps: tl.float64,
) -> None:
    sums, squares, pivot, running_mean, running_var, weight, bias = tables
    c = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = c < channels
    mean, variance = _read(running_mean, c, live, 0), _read(running_var, c, live, 0)
    if sums[0] is not None:
        past_mean, past_variance = mean, variance
        offset = _read(sums, c, live, 0) / count
        mean = _read(pivot, c, live, 0) + offset
        variance = m.at_least(_read(squares, c, live, 0) / count - offset * offset, 0.0)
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


@triton.jit(do_not_specialize=["channels"])
def prepare_backward_kernel(
    tables: tl.tuple, statistics: tl.tensor, channels: tl.int64, count: tl.float64
) -> None:
    sums, weighted_sums, grad_weight, grad_bias, grad_tilt, grad_shift = tables
    c = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = c < channels
    mean_error = _read((statistics + MEAN_ERROR * channels, 1), c, live, 0)
    inv_std = _read((statistics + INV_STD * channels, 1), c, live, 0)
    share = -_read((statistics + SCALE * channels, 1), c, live, 0) / count
    total = _read(sums, c, live, 0)
    weighted = (_read(weighted_sums, c, live, 0) - mean_error * total) * inv_std
    tilt = share * weighted * inv_std
    _write(grad_bias, c, live, total)
    _write(grad_weight, c, live, weighted)
    _write(grad_tilt, c, live, tilt)
    _write(grad_shift, c, live, share * total - tilt * mean_error)

"""Draws a report by depth, and its history by step."""

import math
from os import PathLike
from typing import Any

from .report import Report
from .statistics import Statistics
from .verdicts import history

_HEALTHY, _UNWELL, _FLAT = "#3b6ea5", "#c8442f", "#b9c2cc"


def plot(report: Report, rows: dict[str, Statistics], path: str | PathLike[str] | None) -> Any:
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter
    except ImportError as error:
        raise ImportError("plot needs matplotlib: `pip install matplotlib`") from error

    layers = list(report.layers.values())
    depths = range(len(layers))
    width = min(18, max(7, 0.28 * len(layers)))
    figure = Figure(figsize=(width + 4.5, 5.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex="col", sharey="row", width_ratios=(width, 4.5))
    (top, gradients), (bottom, flats) = grid

    for depth, name in enumerate(report.layers):
        past = history(rows[name])
        style = {"color": colormaps["viridis"](depth / max(len(layers), 1)), "marker": "."}
        gradients.plot(list(past), [each.grad_rms or math.nan for each in past.values()], **style)
        flats.plot(list(past), [each.flat for each in past.values()], **style)
    flats.set(xlabel="step; lighter lines are later layers")

    sizes = [layer.grad_rms or math.nan for layer in layers]
    top.plot(depths, sizes, "o-", color=_HEALTHY)
    fading = [depth for depth in depths if "vanishing" in layers[depth].problems]
    if fading:
        top.plot(fading, [sizes[depth] for depth in fading], "o", color=_UNWELL, label="vanishing")
    if zeros := [depth for depth in depths if layers[depth].grad_rms == 0]:
        floor = top.get_xaxis_transform()
        top.plot(zeros, [0.04] * len(zeros), "v", color=_UNWELL, transform=floor, label="exactly 0")
    if fading or zeros:
        top.legend(frameon=False)
    top.set(ylabel="gradient RMS", yscale="log" if any(size > 0 for size in sizes) else "linear")

    for offset, label, colour, shares in (
        (-0.2, "outputs on a flat part", _FLAT, [layer.saturated for layer in layers]),
        (0.2, "dead units", _UNWELL, [layer.dead_share for layer in layers]),
    ):
        bottom.bar([depth + offset for depth in depths], shares, 0.4, color=colour, label=label)
    bottom.set(ylabel="share", ylim=(0, 1), xlabel="activation, from input to output")
    bottom.yaxis.set_major_formatter(PercentFormatter(1))
    every = 1 + len(layers) // 80
    names = list(report.layers)[::every]
    rotation = 90 * any(len(name) > 3 for name in names)
    bottom.set_xticks(depths[::every], names, rotation=rotation, parse_math=False)
    bottom.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1))
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        figure.savefig(path, dpi=120)
    return figure

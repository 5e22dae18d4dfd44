"""The manual's charts, from a device's results."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

CHARTED = {
    "relu": "ReLU",
    "sigmoid": "sigmoid",
    "gelu": "GELU",
    "tanh": "tanh",
    "bias_leaky_relu_gain": "bias + Leaky ReLU + gain",
    "gated_tanh": "tanh * sigmoid",
    "bias_relu_dropout": "bias + ReLU + dropout",
}
CONTENDERS = {
    "converted": ("fused_act.convert", "#d9632b"),
    "compile": ("torch.compile", "#3b6ea5"),
    "selective checkpoints": ("selective checkpointing", "#9db8d9"),
    "checkpoints": ("checkpointing", "#b9bec4"),
}
_BLANK = {"facecolor": "white", "linewidth": 0, "pad": 0}


def whole_models(stored: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8.5, 4.6), layout="constrained")
    rows = [row for row in stored["rows"] if row["section"] == "peers"]
    panels = {"kept_bytes": "memory kept for backward", "seconds": "time of a training step"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for place, (kind, (label, colour)) in enumerate(CONTENDERS.items()):
            shares = [row[key][kind] / row[key]["eager"] for row in rows]
            heights = [line + 0.21 * (place - 1.5) for line in range(len(rows))]
            bars = axes.barh(heights, shares, 0.21, color=colour, label=label)
            axes.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=7, bbox=_BLANK)
        axes.axvline(1, color="#555555", linewidth=0.8, zorder=0)
        axes.set_title(title, fontsize=11)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_yticks(range(len(rows)), [row["model"] for row in rows])
    axes.invert_yaxis()
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    figure.supxlabel(f"share of eager PyTorch's, fp32 ({stored['hardware']})", fontsize=9)
    return figure


def operations(stored: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    rows = {
        (row["pattern"], *row["shape"]): row
        for row in stored["rows"]
        if row["section"] == "targets"
    }
    for offset, side, label, colour in (
        (-0.2, 1024, "4 MiB", "#9db8d9"),
        (0.2, 4096, "64 MiB", "#3b6ea5"),
    ):
        ratios = [rows[name, side, side]["against_eager"] for name in CHARTED]
        bars = axes.barh(
            [i + offset for i in range(len(ratios))], ratios, 0.4, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="#555555", linewidth=0.8)
    axes.set_yticks(range(len(CHARTED)), list(CHARTED.values()))
    axes.invert_yaxis()
    axes.set_xlabel(
        f"speed against eager PyTorch, forward + backward, fp32 ({stored['hardware']})", fontsize=9
    )
    axes.legend(frameon=False, title="tensor size")
    axes.spines[["top", "right"]].set_visible(False)
    return figure

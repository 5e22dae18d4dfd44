"""Draws docs/images/curves.png from the kernels."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import fused_act
from fused_act._core.records import LEARNED, RECORDS, bind
from fused_act._core.routing import activate

CURVES = {
    name: bind(
        name,
        **{k: torch.tensor([v]) if name in LEARNED else v for k, v in record.examples[0].items()},
    )
    for name, record in RECORDS.items()
    if name != "identity"
}


def main() -> None:
    figure = Figure(figsize=(12, 9), layout="constrained")
    for place, (name, activation) in enumerate(CURVES.items(), 1):
        axes = figure.add_subplot(-(-len(CURVES) // 6), 6, place)
        reach = {"relu6": 8, "squared_relu": 2}.get(name, 4)
        x = torch.linspace(-reach, reach, 801, requires_grad=True)
        with fused_act.backend("cpp"):
            y = activate(activation, x)
        (slope,) = torch.autograd.grad(y.sum(), x)
        axes.axhline(0, color="#d5d9de", linewidth=0.8)
        axes.plot(x.detach(), y.detach(), color="#3b6ea5", label="value")
        axes.plot(x.detach(), slope, "--", color="#c8442f", label="derivative")
        axes.set_title(name, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "curves.png", dpi=90)


if __name__ == "__main__":
    main()

"""Draws docs/images/curves.png from the kernels."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import fused_act
from fused_act import nn

CURVES = {
    "ReLU": nn.ReLU(),
    "Leaky ReLU (0.1)": nn.LeakyReLU(0.1),
    "ReLU6": nn.ReLU6(),
    "Threshold (1, -1)": nn.Threshold(1, -1),
    "Sigmoid": nn.Sigmoid(),
    "Tanh": nn.Tanh(),
    "ELU": nn.ELU(),
    "SELU": nn.SELU(),
    "GELU": nn.GELU(),
    "SiLU": nn.SiLU(),
    "Softplus": nn.Softplus(),
    "Squared ReLU": nn.SquaredReLU(),
    "Step": nn.Step(),
    "Step, straight through": nn.Step(straight_through=True),
    "GELU, tanh form": nn.GELU("tanh"),
}


def main() -> None:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    for axes, (name, module) in zip(figure.subplots(3, 5).flat, CURVES.items(), strict=True):
        reach = {"ReLU6": 8, "Squared ReLU": 2}.get(name, 4)
        x = torch.linspace(-reach, reach, 801, requires_grad=True)
        with fused_act.backend("cpp"):
            y = module(x)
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

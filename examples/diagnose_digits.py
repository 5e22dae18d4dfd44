"""Two networks that fail on scikit-learn's digits, what the monitor says, and one that works.

python examples/diagnose_digits.py [folder for the pictures]
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import fused_act
from fused_act import Monitor


def digits() -> list[Tensor]:
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, labels, random_state=0, stratify=labels)
    return [torch.from_numpy(part) for part in split]


def network(activation: Callable[[], nn.Module], depth: int) -> nn.Module:
    torch.manual_seed(0)
    hidden = [module for _ in range(depth) for module in (nn.Linear(64, 64), activation())]
    return fused_act.convert(nn.Sequential(*hidden, nn.Linear(64, 10), nn.Softmax(1)))


def train(model: nn.Module, learning_rate: float, epochs: int = 30) -> tuple[float, Monitor]:
    """Returns the accuracy on held-out digits, and the monitor."""
    images, held_out, labels, answers = digits()
    optimizer = torch.optim.SGD(model.parameters(), learning_rate, momentum=0.9)
    with fused_act.monitor(model) as health:
        for _ in range(epochs):
            for batch in torch.randperm(len(images)).split(64):
                optimizer.zero_grad()
                F.nll_loss(model(images[batch]).add(1e-12).log(), labels[batch]).backward()
                optimizer.step()
    return (model(held_out).argmax(1) == answers).float().mean().item(), health


EXPERIMENTS = {
    "sigmoid": ("Ten sigmoid layers", nn.Sigmoid, 10, 0.05),
    "relu": ("Three ReLU layers, with a learning rate of 1", nn.ReLU, 3, 1.0),
    "leaky_relu": ("Three Leaky ReLU layers", nn.LeakyReLU, 3, 0.05),
}


def main(folder: Path) -> None:
    for name, (title, activation, depth, learning_rate) in EXPERIMENTS.items():
        accuracy, health = train(network(activation, depth), learning_rate)
        print(f"\n{title}: {accuracy:.1%} of held-out digits are right\n\n{health.report()}")
        health.plot(folder / f"health_{name}.png")


if __name__ == "__main__":
    main(Path(*sys.argv[1:]))

"""Fine-tunes a pretrained ResNet-18 on scikit-learn's digits, with and without `convert`.

python examples/fine_tune.py    # needs timm and scikit-learn, and downloads 45 MB of weights
"""

import copy
import time
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fused_act

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
STEPS, BATCH, SIDE = 40, 32, 96


class Outcome(NamedTuple):
    losses: list[float]
    seconds: float


def batches() -> list[tuple[Tensor, Tensor]]:
    digits = load_digits()
    images = torch.tensor(digits.images[: STEPS * BATCH], dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, SIDE, mode="bilinear").expand(-1, 3, -1, -1).to(DEVICE)
    labels = torch.tensor(digits.target[: STEPS * BATCH], device=DEVICE)
    return list(zip(images.contiguous().split(BATCH), labels.split(BATCH), strict=True))


def fine_tune(model: nn.Module, data: list[tuple[Tensor, Tensor]]) -> Outcome:
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)

    def step(images: Tensor, labels: Tensor) -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    losses, start = [step(*data[0])], time.perf_counter()
    losses += [step(*batch) for batch in data[1:]]
    seconds = (time.perf_counter() - start) / (len(data) - 1)
    return Outcome(losses, seconds)


def main() -> None:
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(DEVICE)
    converted = fused_act.convert(copy.deepcopy(model))  # The one line.
    data = batches()
    print(f"{'':<12}{'first loss':>12}{'last loss':>12}{'step, ms':>12}")
    for name, twin in (("unconverted", model), ("converted", converted)):
        losses, seconds = fine_tune(twin, data)
        print(f"{name:<12}{losses[0]:>12.4f}{losses[-1]:>12.4f}{seconds * 1e3:>12.1f}")
    print(f"\n{fused_act.explain(converted, data[0][0])}")


if __name__ == "__main__":
    main()

"""Measures a step of a copy of the model, with and without the conversion."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from .._core.internals import has_storage, tree_map_only
from .._core.timing import kept_bytes, peak_bytes, race
from .analysis.obstacles import parents
from .api import plan_all, revert
from .converted import attach, conversion_of
from .sandbox import Sandbox, random_state_kept

_SECONDS, _FEWEST_ROUNDS = 0.5, 3


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a batch that is a slice would take the whole data set, and that would count."""
    is_slice = has_storage(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_slice else tensor


def compare(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> str:
    """A model that has not been converted is compared with what `convert` would make of it."""
    args, kwargs = tree_map_only(torch.Tensor, _compact, (args, kwargs))
    sandbox = Sandbox(model, args, kwargs)
    tensors = [*sandbox.model.parameters(), *sandbox.model.buffers()]
    after = sandbox.model
    before = revert(copy.deepcopy(after, {id(tensor): tensor for tensor in tensors}))
    if not any(map(conversion_of, after.modules())):
        callers = {path: module for path, module, obstacle in parents(after) if not obstacle}
        for path, conversion in plan_all(after, callers, recompute=True).items():
            attach(callers[path], conversion)
    inputs = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
    device = next((tensor.device for tensor in (*tensors, *inputs)), torch.device("cpu"))

    def step(twin: nn.Module) -> None:
        sandbox.backward(sandbox.forward(twin))
        after.zero_grad()

    def kept(twin: nn.Module) -> int:
        return kept_bytes(partial(sandbox.forward, twin), device)

    twins = {"before": before, "after": after}
    steps: dict[str, Any] = {name: partial(step, twin) for name, twin in twins.items()}
    with random_state_kept():
        timings = race(steps, device, _SECONDS, _FEWEST_ROUNDS)
        rows = {
            "kept for backward": ([kept(twin) / 2**20 for twin in twins.values()], "MiB"),
            "peak of a step": (
                [peak_bytes(each, device) / 2**20 for each in steps.values()],
                "MiB",
            ),
            "time of a step": ([timing.wall_seconds * 1e3 for timing in timings.values()], "ms"),
        }
    lines = [f"{f'On {device}':<20}{'unconverted':>16}{'converted':>16}"]
    for title, ((old, new), unit) in rows.items():
        change = f"{new / old - 1:>+8.0%}" if old else ""
        lines.append(f"{title:<20}{old:>12,.2f} {unit:<3}{new:>12,.2f} {unit:<3}{change}")
    return "\n".join(lines)

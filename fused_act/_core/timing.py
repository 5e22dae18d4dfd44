"""Times contenders side by side."""

import itertools
import math
import operator
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

Step = Callable[[], object]

_TURN_SECONDS = 0.004
_LONG_STEP_SECONDS = 0.15
_PATIENCE = 4
FEWEST_ROUNDS = 7


class Timing(NamedTuple):
    seconds: float
    """The median. On a GPU, the device's time."""
    spread: float
    """The interquartile range, as a share of the median."""
    wall_seconds: float


def _wall(step: Step, calls: int, device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / calls


def _on_device(step: Step, calls: int, wall: float) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the calls are queued, so that it never waits for the host.
    torch.cuda._sleep(int(wall * calls * 3e9))
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def race(
    steps: dict[str, Step], device: torch.device, seconds: float, rounds: int = FEWEST_ROUNDS
) -> dict[str, Timing]:
    """Takes turns in a shuffled order, so that no one always inherits another's cache or heap."""
    on_gpu = device.type == "cuda"
    turn = _TURN_SECONDS / (2 if on_gpu else 1)  # There each turn runs twice, once for each clock.
    calls, warm_ups = {}, {}
    for name, step in steps.items():
        _wall(step, 2, device)
        once = _wall(step, 1, device)
        calls[name] = max(1, int(turn / once))
        # The cache takes a few calls to change hands, unless one call sweeps it many times over.
        warm_ups[name] = 0 if once > _LONG_STEP_SECONDS else max(1, calls[name] // 3)
    walls: dict[str, list[float]] = {name: [] for name in steps}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    start = time.perf_counter()
    while not _has_run_enough(samples, rounds, time.perf_counter() - start, seconds):
        for name in random.sample(list(steps), len(steps)):
            for _ in range(warm_ups[name]):
                steps[name]()
            wall = _wall(steps[name], calls[name], device)
            walls[name].append(wall)
            samples[name].append(_on_device(steps[name], calls[name], wall) if on_gpu else wall)
    medians, wall_medians = _paired_medians(samples), _paired_medians(walls)
    return {
        name: Timing(medians[name], _spread(samples[name]), wall_medians[name]) for name in steps
    }


def _has_run_enough(
    samples: dict[str, list[float]], rounds: int, elapsed: float, seconds: float
) -> bool:
    """A noisy race goes on, until the ratio of its first two contenders is good to about 1%."""
    first, second, *_ = samples.values()
    if len(first) < rounds or elapsed < seconds:
        return False
    ratios = list(map(operator.truediv, first, second))
    return elapsed > _PATIENCE * seconds or _spread(ratios) / math.sqrt(len(ratios)) < 0.01


def _paired_medians(samples: dict[str, list[float]]) -> dict[str, float]:
    """A machine's speed drifts, so each time is first taken relative to the others of its round."""
    paces = [statistics.geometric_mean(times) for times in zip(*samples.values(), strict=True)]
    usual = statistics.median(paces)
    return {
        name: usual * statistics.median(map(operator.truediv, times, paces))
        for name, times in samples.items()
    }


def _spread(samples: list[float]) -> float:
    low, median, high = statistics.quantiles(samples, n=4)
    return (high - low) / median


def _allocated(step: Step, device: torch.device) -> tuple[int, int]:
    """At the peak, and while the step's result is still held, above what was allocated before."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        _result = step()
        peak = torch.accelerator.max_memory_allocated(device)
        return peak - before, torch.accelerator.memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _result = step()
    recorded: Any = profile.kineto_results
    events = (event for event in recorded.events() if event.name() == "[memory]")
    changes = [0, *(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))]
    return max(itertools.accumulate(changes)), sum(changes)


def peak_bytes(step: Step, device: torch.device) -> int:
    return _allocated(step, device)[0]


def kept_bytes(forward: Step, device: torch.device) -> int:
    """The result, and all that it holds for backward."""
    return _allocated(forward, device)[1]


@contextmanager
def saved_storages(ignored: Iterable[torch.Tensor] = ()) -> Iterator[dict[int, int]]:
    """Yields the size of each storage that the block saves for backward, by address."""
    sizes: dict[int, int] = {}
    skipped = {tensor.untyped_storage().data_ptr() for tensor in ignored}
    alive = []  # So that no address is used twice.

    def pack(tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in skipped:
            sizes[storage.data_ptr()] = storage.nbytes()
            alive.append(storage)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes

"""Runs jobs so that no two are ever timed at once."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._inductor.config

from fused_act.bench.command import isolated

Row = dict[str, Any]
Prepare = Callable[[Any], Callable[[], Row]]
"""Compiles what a job needs, and returns the function that times it."""


def run(device: str, prepare: Prepare, jobs: Sequence[Any]) -> Iterator[tuple[int, Row]]:
    """Yields each job's position and row. A failure is raised once the other jobs are done."""
    if device == "cpu":
        for position, job in enumerate(jobs):
            yield position, isolated(device, _prepare_and_time, prepare, job)
        return
    # Compiling for a GPU takes far longer than timing, so all the cores do that first.
    count = min(len(jobs), os.cpu_count() or 1, 14)
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(count), context.Lock(), context.SimpleQueue())
    numbered = list(enumerate(jobs))
    for index in range(count):
        context.Process(
            target=_work, args=(prepare, numbered[index::count], *shared), daemon=True
        ).start()
    failures = []
    for _ in jobs:
        position, outcome = shared[-1].get()
        if isinstance(outcome, str):
            failures.append(f"{jobs[position]}\n{outcome}")
        else:
            yield position, outcome
    if failures:
        raise RuntimeError("\n".join(failures))


def _prepare_and_time(prepare: Prepare, job: Any) -> Row:
    return prepare(job)()


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or the text of the error."""
    try:
        return function(*arguments)
    except Exception:
        return traceback.format_exc()
    finally:
        torch.cuda.empty_cache()


def _work(
    prepare: Prepare, share: list[tuple[int, Any]], ready: Any, turn: Any, outcomes: Any
) -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    timers = [(position, _attempt(prepare, job)) for position, job in share]
    ready.wait()
    with turn:
        for position, timer in timers:
            outcomes.put((position, timer if isinstance(timer, str) else _attempt(timer)))
    ready.wait()  # A process that exits holds up the GPU.

"""Runs jobs so that no two are ever timed at once."""

import argparse
import multiprocessing
import os
import queue
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import results
import torch
import torch._inductor.config

from fused_act._cli.bench import isolated
from fused_act._core.timing import FEWEST_ROUNDS

Row = dict[str, Any]
Prepare = Callable[[Any], Callable[[], Row]]
"""Compiles what a job needs, and returns the function that times it."""


def parser(description: str, seconds: float) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("sections", nargs="*", help="default: all")
    made.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    made.add_argument("--seconds", type=float, default=seconds, help="for each row")
    made.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    made.add_argument("--rehearse", action="store_true", help="tiny sizes; the times mean nothing")
    return made


def rounds(options: argparse.Namespace) -> int:
    return 2 if options.rehearse else FEWEST_ROUNDS


def run(device: str, prepare: Prepare, jobs: Sequence[tuple[str, Any]]) -> Iterator[Row]:
    """Times each section's jobs. A GPU's rows are stored as they come, as it runs to a deadline.

    A CPU's are stored by the section, so that an interrupt does not cut a published table short.
    """
    work = [job for _, job in jobs]
    if device == "cpu":
        timed: Any = enumerate(isolated(device, _prepare_and_time, prepare, job) for job in work)
    else:
        timed = _in_workers(prepare, work)
    rows = {}
    last_of_section = {section: position for position, (section, _) in enumerate(jobs)}
    for position, row in timed:
        rows[position] = {"section": jobs[position][0], **row}
        if device != "cpu" or position == last_of_section[jobs[position][0]]:
            results.store(device, [rows[each] for each in sorted(rows)])
        yield row


def _in_workers(prepare: Prepare, jobs: Sequence[Any]) -> Iterator[tuple[int, Row]]:
    """Compiling for a GPU takes far longer than timing, so all the cores do that first."""
    count = min(len(jobs), os.cpu_count() or 1, 14)
    context = multiprocessing.get_context("spawn")
    ready, turn, outcomes = context.Barrier(count), context.Lock(), context.Queue()
    shares = [list(enumerate(jobs))[index::count] for index in range(count)]
    workers = [
        context.Process(target=_work, args=(prepare, share, ready, turn, outcomes), daemon=True)
        for share in shares
    ]
    for worker in workers:
        worker.start()
    left, failures = len(jobs), 0
    while left and not any(worker.exitcode for worker in workers):
        try:
            position, outcome = outcomes.get(timeout=1)
        except queue.Empty:
            continue
        left -= 1
        if isinstance(outcome, str):
            failures += 1
            print(f"FAILED: {jobs[position]}\n{outcome}", flush=True)
        else:
            yield position, outcome
    if left or failures:
        raise SystemExit(f"{left + failures} of {len(jobs)} cases were not timed")


def _prepare_and_time(prepare: Prepare, job: Any) -> Row:
    return prepare(job)()


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or the text of the error."""
    try:
        torch.cuda.empty_cache()
        result = function(*arguments)
        torch.cuda.empty_cache()
        return result
    except Exception:
        return traceback.format_exc()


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

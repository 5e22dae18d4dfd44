"""`python -m fused_act bench`."""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._core.backends import NAMES
from .cases import LAYOUTS, MODES, Case, measure
from .diagnostics import machine
from .patterns import PATTERNS

CORE = ("relu", "leaky_relu", "sigmoid", "tanh")

HEADER = (
    f"{'pattern':<25}{'shape':<18}{'dtype':<9}{'ours µs':>10}{'eager µs':>10}{'ratio':>7}"
    f"{'±':>5}{'GB/s':>8}{'of copy':>8}{'saved B':>11}{'eager B':>11}"
)


def format_row(row: dict[str, Any]) -> str:
    seconds, saved = row["wall_seconds" if row["by_wall_time"] else "seconds"], row["saved_bytes"]
    return (
        f"{row['pattern']:<25}{'x'.join(map(str, row['shape'])):<18}{row['dtype']:<9}"
        f"{seconds['ours'] * 1e6:>10.1f}{seconds['eager'] * 1e6:>10.1f}"
        f"{row['against_eager']:>6.2f}x"
        f"{row['spread']:>5.0%}{row['gb_per_second']:>8.1f}{row['share_of_copy']:>8.0%}"
        f"{saved['ours']:>11}{saved['eager']:>11}"
    ) + _both_clocks(row)


def _both_clocks(row: dict[str, Any]) -> str:
    """On a GPU the device's time hides the host's, and the wall time the device's."""
    clocks = {"device": row["seconds"], "wall": row["wall_seconds"]}
    return "".join(
        f"  {name} {times['ours'] * 1e6:.1f} µs, {times['eager'] / times['ours']:.2f}x"
        for name, times in clocks.items()
        if row["wall_seconds"]
    )


# Unpinned threads make timings jump about. So does glibc, by handing memory back at whim: with
# these, it keeps blocks of up to 32 MiB, and maps larger ones afresh as it always does. Its
# caches of small blocks would pin the slivers that aligning a tensor leaves, and chance would then
# decide how many large blocks a contender cycles through.
STEADY_ENVIRONMENT = {
    "OMP_PROC_BIND": "true",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
}


def unpin() -> None:
    """OpenMP pins the main thread as it loads, which leaves a program started from it one core."""
    if "OMP_PROC_BIND" in os.environ:
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))


def steady_environment() -> None:
    """Restarts the program if it has to: these are read as the libraries load."""
    if not STEADY_ENVIRONMENT.keys() <= os.environ.keys():
        unpin()
        os.execve(sys.executable, sys.orig_argv, {**STEADY_ENVIRONMENT, **os.environ})


def isolated(device: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """On the CPU, calls `function` in a fork, so that no case inherits another's heap."""
    if device != "cpu":
        return function(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def write_results(path: Path, device: str, rows: Sequence[dict[str, Any]], **more: Any) -> None:
    """JSON with one row to a line, and six significant digits."""
    rounded = json.loads(json.dumps(rows), parse_float=lambda text: float(f"{float(text):.6g}"))
    head = json.dumps({**machine(torch.device(device)), **more}, indent=1)[:-2]
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rounded)
    path.write_text(f'{head},\n "rows": [\n{lines}\n ]\n}}\n')


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(int(size) for size in text.replace(",", "x").split("x"))
    if min(sizes) < 1:
        raise ValueError(text)
    return sizes if len(sizes) > 1 else (1, *sizes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    patterns = [*PATTERNS, "all"]
    add("--activation", nargs="+", choices=patterns, default=CORE, metavar="NAME",
        help=f"default: the core four. One of: {', '.join(patterns)}")  # fmt: skip
    add("--shape", nargs="+", type=_shape, help="such as 4096x1024; channels are dimension 1")
    add(
        "--dtype",
        nargs="+",
        choices=("float64", "float32", "float16", "bfloat16"),
        default=["float32"],
    )
    add("--device", help="default: cuda if there is a GPU, else cpu")
    add("--backend", choices=NAMES, default="auto")
    add("--interface", choices=("nn", "functional", "autograd", "stylegan", "convert"))
    add("--mode", choices=MODES, default="train", help="train is forward plus backward")
    add("--layout", choices=LAYOUTS, default="contiguous")
    add("--threads", type=int)
    add("--seconds", type=float, default=0.5, help="for each row; more if it is noisy")
    add("--json", type=Path, help="also write the results to this file")


def run(options: argparse.Namespace) -> int:
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cpu":
        steady_environment()
    largest = (4096, 4096) if device == "cpu" else (16384, 4096)
    shapes = options.shape or [(4, 64), (256, 1024), (4096, 1024), largest]
    patterns = PATTERNS if "all" in options.activation else options.activation
    rest = (options.backend, options.interface, options.mode, options.layout, options.threads)
    cases = [
        Case(pattern, shape, dtype, device, *rest)
        for pattern, dtype, shape in itertools.product(patterns, options.dtype, shapes)
    ]
    print(
        f"{machine(torch.device(device))['hardware']}, {options.backend} back end, {options.mode}"
    )
    print(HEADER)
    rows = []
    for case in tqdm(cases, leave=False, disable=None):
        rows.append(isolated(device, measure, case, options.seconds))
        tqdm.write(format_row(rows[-1]))
    if options.json:
        write_results(options.json, device, rows)
    return 0

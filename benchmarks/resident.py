"""Measures how far training on a CPU makes the process grow, which also depends on malloc."""

import multiprocessing
import os
import platform
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import results
import torch
from architectures import PUBLIC, sample_input
from models import COMPILED, FP32, Workload
from peers import OURS, PEERS

from fused_act._cli.bench import STEADY_ENVIRONMENT, isolated

TUNABLES = {"as it comes": "", "without its small caches": STEADY_ENVIRONMENT["GLIBC_TUNABLES"]}
STEPS = PROCESSES = 3


def status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) << 10


def growth(name: str, kind: str) -> int:
    """At its peak, without the parameters, their gradients and the libraries' code."""
    spec = PUBLIC[name]
    workload = Workload(sample_input(spec, (spec.batches[0], *spec.sample)), FP32, spec.call)
    model = PEERS[kind](spec.build().train(), spec)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    before = status_bytes("RssAnon")
    for _ in range(STEPS):
        workload.loss(model).backward()
    return status_bytes("VmHWM") - status_bytes("RssFile") - before


def median_growth(name: str, kind: str) -> float:
    return statistics.median(isolated("cpu", growth, name, kind) for _ in range(PROCESSES))


def main() -> None:
    rows = []
    for setting, tunables in TUNABLES.items():
        os.environ["GLIBC_TUNABLES"] = tunables  # It is read as a process starts.
        malloc = f"{' '.join(platform.libc_ver())}, {setting}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for name in COMPILED:
                grown = {k: process.submit(median_growth, name, k).result() for k in OURS[:2]}
                rows.append(
                    {"section": "resident", "model": name, "malloc": malloc, "bytes": grown}
                )
                print(rows[-1], flush=True)
    results.store("cpu", rows)


if __name__ == "__main__":
    main()

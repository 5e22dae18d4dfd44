"""Times the cases of sections.py, and stores them in results/. Run nothing else meanwhile."""

import argparse
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch._inductor.compile_fx  # Once here, and not in every fork.
import turns
from sections import Entry, sections, shrunken

from fused_act import backend
from fused_act._cli.bench import HEADER, STEADY_ENVIRONMENT, format_row, unpin
from fused_act._cli.cases import Case, contenders, measure
from fused_act._cli.patterns import Function
from fused_act._core.timing import peak_bytes


def liger(case: Case) -> dict[str, Function]:
    if case.device == "cpu" or importlib.util.find_spec("liger_kernel") is None:
        return {}
    if case.pattern == "swiglu":
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        return {"liger": LigerSiLUMulFunction.apply}
    if case.pattern == "softmax" and len(case.shape) == 2 and case.shape[1] <= 65536:
        from liger_kernel.ops.softmax import LigerSoftmaxFunction

        return {"liger": LigerSoftmaxFunction.apply}
    return {}


def compiled(function: Function) -> Function:
    """torch.compile keeps its results by code object, so each case gets a new one."""

    def call(*arguments: torch.Tensor) -> torch.Tensor:
        return function(*arguments)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, dynamic=False)


def prepare(options: argparse.Namespace, entry: Entry) -> Callable[[], turns.Row]:
    case = replace(entry.case, device=options.device)
    case = shrunken(case) if options.rehearse else case
    ours, eager = contenders(case).values()
    offered = {"eager_again": eager}
    if options.compile and entry.peers:
        offered |= {"compile": compiled(eager), "ours_compiled": compiled(ours)}
    peers = {name: offered[name] for name in entry.peers if name in offered}
    if entry.peers:
        peers |= liger(case)
    if case.device != "cpu" and (peers or case.backend == "triton"):
        with backend(case.backend):
            for function in (ours, *peers.values()):
                case.run(case.chained(function), *case.tensors())

    def time() -> turns.Row:
        row = {
            **measure(case, options.seconds, peers, turns.rounds(options)),
            "target": entry.target,
            "column": entry.column,
        }
        if entry.measures_peak:
            tensors = case.tensors()
            row["peak_bytes"] = {
                name: peak_bytes(partial(case.run, function, *tensors), torch.device(case.device))
                for name, function in contenders(case).items()
            }
        return row

    return time


def run_sections(names: list[str], options: argparse.Namespace) -> None:
    known = sections(options.device)
    jobs = [(name, entry) for name in names for entry in known[name].entries]
    print(f"\n{', '.join(names)}\n{HEADER}")
    for row in turns.run(options.device, partial(prepare, options), jobs):
        notes = [row[key] for key in ("mode", "layout", "interface", "backend")]
        notes += ["cuDNN"] * row["eager_uses_cudnn"]
        missed = ["MISSED"] * (row["against_eager"] < (row["target"] or 0))
        print(format_row(row), f"{row['against_best']:.2f}x best", *notes, *missed, flush=True)


def main() -> None:
    parser = turns.parser(__doc__, seconds=0.6)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    known = sections(options.device)
    if options.only or options.device != "cpu":
        run_sections([options.only] if options.only else options.sections or list(known), options)
        return
    unpin()
    for name in options.sections or known:
        environment = {**os.environ, **STEADY_ENVIRONMENT, **(known[name].environment or {})}
        command = [*sys.orig_argv, "--only", name]
        subprocess.run(command, executable=sys.executable, env=environment, check=True)


if __name__ == "__main__":
    main()

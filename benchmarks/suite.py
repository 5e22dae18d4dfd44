"""Times the cases of sections.py, and stores them in results/. Run nothing else meanwhile."""

import argparse
import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from typing import Any

import results
import torch
import torch._inductor.compile_fx  # Once here, and not in every fork.
from sections import Entry, sections

from fused_act.bench.cases import Case, measure
from fused_act.bench.command import HEADER, STEADY_ENVIRONMENT, format_row, isolated
from fused_act.bench.patterns import PATTERNS, Function


def liger(case: Case) -> dict[str, Function]:
    if case.device == "cpu" or importlib.util.find_spec("liger_kernel") is None:
        return {}
    from liger_kernel.transformers import functional

    ops = {"swiglu": functional.liger_swiglu}
    if len(case.shape) == 2 and case.shape[1] <= 65536:
        ops["softmax"] = functional.liger_softmax
    return {"liger": ops[case.pattern]} if case.pattern in ops else {}


def measure_entry(entry: Entry, options: argparse.Namespace) -> dict[str, Any]:
    case = replace(entry.case, device=options.device)
    peers = liger(case)
    eager, interfaces = PATTERNS[case.pattern].eager, PATTERNS[case.pattern].interfaces
    ours = next(iter(interfaces.values()))
    torch._dynamo.reset()
    offered = {"eager_again": eager}
    if options.compile and entry.peers:
        offered["compile"] = torch.compile(lambda *arguments: eager(*arguments), dynamic=False)
        offered["ours_compiled"] = torch.compile(lambda *arguments: ours(*arguments), dynamic=False)
    peers |= {name: offered[name] for name in entry.peers if name in offered}
    return {**measure(case, options.seconds, peers), "target": entry.target}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=0.6, help="for each case")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    known = sections(options.device)
    if options.only is None:
        for name in options.sections or known:
            environment = {**os.environ, **STEADY_ENVIRONMENT, **(known[name].environment or {})}
            subprocess.run(
                [*sys.orig_argv, "--only", name],
                executable=sys.executable,
                env=environment,
                check=True,
            )
        return

    print(f"\n{options.only}\n{HEADER}")
    rows = []
    for entry in known[options.only].entries:
        rows.append(row := isolated(options.device, measure_entry, entry, options))
        notes = [row[key] for key in ("mode", "layout", "interface", "backend")]
        missed = ["MISSED"] * (row["against_eager"] < (entry.target or 0))
        print(format_row(row), f"{row['against_best']:.2f}x best", *notes, *missed, flush=True)
        results.store(options.device, options.only, rows)


if __name__ == "__main__":
    main()

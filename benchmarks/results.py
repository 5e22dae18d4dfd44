"""The results: one file for each device, whose sections are measured one at a time."""

import functools
import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

import torch

from fused_act._cli.bench import write_results
from fused_act._cli.diagnostics import machine

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("RESULTS") or ROOT / "benchmarks" / "results")


def load(device: str) -> dict[str, Any]:
    path = FOLDER / f"{device}.json"
    return json.loads(path.read_text()) if path.exists() else {"runs": {}, "rows": []}


@functools.cache
def commit() -> str:
    """A copy with no git history sets $COMMIT, or is known by a digest of its sources."""
    if named := os.environ.get("COMMIT"):
        return named
    if (ROOT / ".git").exists():
        git = ["git", "log", "-1", "--format=%h", "--", "csrc", "fused_act"]
        return subprocess.check_output(git, cwd=ROOT, text=True).strip()
    sources = sorted([*ROOT.glob("csrc/**/*.*"), *ROOT.glob("fused_act/**/*.py")])
    return "sources-" + hashlib.sha1(b"".join(map(Path.read_bytes, sources))).hexdigest()[:7]


def store(device: str, rows: list[dict[str, Any]]) -> None:
    """Replaces the sections that `rows` belong to. An interrupt leaves the file whole."""
    results = load(device)
    # Sections may be measured on different processors and releases, so each keeps its own.
    here = machine(torch.device(device))
    run = {"commit": commit(), **{key: here[key] for key in ("instruction_set", "torch", "python")}}
    runs = {row["section"]: run for row in rows}
    others = [row for row in results["rows"] if row["section"] not in runs]
    unfinished = FOLDER / f"{device}.json.part"
    write_results(unfinished, device, [*others, *rows], runs=results["runs"] | runs)
    unfinished.replace(FOLDER / f"{device}.json")

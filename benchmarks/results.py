"""The results: one file for each device, whose sections are measured one at a time."""

import functools
import hashlib
import json
import os
import subprocess
from pathlib import Path
from typing import Any

from fused_act.bench.command import write_results

ROOT = Path(__file__).parents[1]
FOLDER = Path(os.environ.get("RESULTS") or ROOT / "benchmarks" / "results")


def load(device: str) -> dict[str, Any]:
    path = FOLDER / f"{device}.json"
    return json.loads(path.read_text()) if path.exists() else {"commits": {}, "rows": []}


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
    commits = {row["section"]: commit() for row in rows}
    others = [row for row in results["rows"] if row["section"] not in commits]
    unfinished = FOLDER / f"{device}.json.part"
    write_results(unfinished, device, [*others, *rows], commits={**results["commits"], **commits})
    unfinished.replace(FOLDER / f"{device}.json")

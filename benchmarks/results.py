"""The committed results: one file for each device, whose sections are measured one at a time."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from fused_act.bench.command import write_results

FOLDER = Path(__file__).parent / "results"


def load(device: str) -> dict[str, Any]:
    path = FOLDER / f"{device}.json"
    return json.loads(path.read_text()) if path.exists() else {"commits": {}, "rows": []}


def store(device: str, rows: list[dict[str, Any]]) -> None:
    """Replaces the sections that `rows` belong to. A copy with no git history sets $COMMIT."""
    results = load(device)
    git = "git log -1 --format=%h -- csrc fused_act"
    commit = os.environ.get("COMMIT") or subprocess.check_output(
        git.split(), cwd=FOLDER.parents[1], text=True
    )
    commits = {row["section"]: commit.strip() for row in rows}
    others = [row for row in results["rows"] if row["section"] not in commits]
    write_results(
        FOLDER / f"{device}.json",
        device,
        [*others, *rows],
        commits={**results["commits"], **commits},
    )

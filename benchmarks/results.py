"""The committed results: one file for each device, whose sections are measured one at a time."""

import json
import subprocess
from pathlib import Path
from typing import Any

from fused_act.bench.command import write_results

FOLDER = Path(__file__).parent / "results"


def load(device: str) -> dict[str, Any]:
    path = FOLDER / f"{device}.json"
    return json.loads(path.read_text()) if path.exists() else {"commits": {}, "rows": []}


def store(device: str, section: str, rows: list[dict[str, Any]]) -> None:
    """Replaces one section's rows."""
    results = load(device)
    git = ["git", "log", "-1", "--format=%h", "--", "csrc", "fused_act"]
    commit = subprocess.run(git, cwd=FOLDER.parents[1], capture_output=True, text=True).stdout
    others = [row for row in results["rows"] if row["section"] != section]
    write_results(
        FOLDER / f"{device}.json",
        device,
        [*others, *({"section": section, **row} for row in rows)],
        commits={**results["commits"], section: commit.strip() or "unknown"},
    )

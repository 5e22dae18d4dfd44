"""Writes the tables and charts of the manual from results/. A table goes between its markers."""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import charts
import results

ROOT = Path(__file__).parents[1]
Row = dict[str, Any]
# On some processors, torch is unusually slow at these.
ANOMALOUS = ("elu", "selu", "celu", "softplus")


def table(header: Sequence[str], lines: Iterable[Sequence[Any]]) -> str:
    rows = (header, ["---"] * len(header), *lines)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def shape(row: Row) -> str:
    return "x".join(map(str, row["shape"]))


def ratio(row: Row) -> str:
    text = f"{row['against_eager']:.2f}"
    return f"**{text}x**" if float(text) < (row["target"] or 0) else f"{text}x"


def microseconds(times: dict[str, float], name: str) -> str:
    return f"{times[name] * 1e6:,.1f}" if name in times else ""


def variant(row: Row) -> str:
    usual = ("train", "contiguous", "auto", "float32")
    notes = [row[key] for key in ("dtype", "mode", "layout", "backend") if row[key] not in usual]
    notes += ["cuDNN"] * row.get("eager_uses_cudnn", False)
    on_one_thread = row["threads"] == 1 and row["device"] == "cpu"
    return ", ".join([shape(row), *notes, *["1 thread"] * on_one_thread])


def listing(rows: list[Row]) -> str:
    """A GPU's rows have both clocks: first the one that the ratios use, then ours by the other."""
    peers = dict.fromkeys(name for row in rows for name in row["seconds"])
    clock, other = "seconds", "wall_seconds"
    if rows[0]["by_wall_time"]:
        clock, other = other, clock
    columns: dict[str, Callable[[Row], Any]] = {"pattern": itemgetter("pattern"), "case": variant}
    for name in peers:
        columns[f"{name}, µs"] = lambda row, name=name: microseconds(row[clock], name)
    columns["against eager"] = ratio
    if any(row["target"] for row in rows):
        columns["target"] = lambda row: f"{row['target']:g}x" if row["target"] else ""
    if len(peers) > 2:
        columns["against best"] = lambda row: f"{row['against_best']:.2f}x"
    columns["of copy"] = lambda row: f"{row['share_of_copy']:.0%}"
    columns["spread"] = lambda row: f"{row['spread']:.0%}"
    if rows[0][other]:
        title = "ours, device µs" if other == "seconds" else "ours, wall µs"
        columns[title] = lambda row: microseconds(row[other], "ours")
        columns["against eager by that"] = lambda row: (
            f"{row[other]['eager'] / row[other]['ours']:.2f}x"
        )
    return table(list(columns), ([cell(row) for cell in columns.values()] for row in rows))


def grid(rows: list[Row], line_of: Callable[[Row], str] = itemgetter("pattern")) -> str:
    """The ratios to eager by line and column, then a listing of the rows that have no column."""
    cells = {(line_of(row), row["column"]): ratio(row) for row in rows if row["column"]}
    lines, columns = (dict.fromkeys(key[side] for key in cells) for side in (0, 1))
    body = ([line, *(cells.get((line, column), "") for column in columns)] for line in lines)
    parts = [table(("pattern", *columns), body)] if cells else []
    if rest := [row for row in rows if not row["column"]]:
        parts.append(listing(rest))
    return "\n\n".join(parts)


def scaling(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[Any, ...]:
        size, names = math.prod(row["shape"]), ("ours", "eager")
        times = (f"{row['seconds'][name] / size * 1e12:,.2f}" for name in names)
        return (
            row["pattern"],
            shape(row),
            *times,
            *(f"{row['peak_bytes'][name] / size:.2f}" for name in names),
        )

    header = ("pattern", "shape", "ours, ps", "eager, ps", "ours, peak bytes", "eager, peak bytes")
    return table(header, map(line, rows))


def means(all_rows: list[Row]) -> str:
    rows = [row for row in all_rows if row["section"] == "wide"]
    usual = [row for row in all_rows if row["pattern"] not in ANOMALOUS]
    groups = {"all": rows} | {
        name: [row for row in rows if row["group"] == name]
        for name in dict.fromkeys(row["group"] for row in rows)
    }
    for name, section in (
        ("all but ELUs and Softplus", "wide"),
        ("those, with huge pages for torch too", "wide_huge_pages"),
    ):
        groups[name] = [row for row in usual if row["section"] == section]

    def line(name: str, members: list[Row]) -> tuple[Any, ...]:
        columns = ([row[key] for row in members] for key in ("against_eager", "against_best"))
        lowest = min(row["against_eager"] for row in members)
        return (
            name,
            len(members),
            *(f"{statistics.geometric_mean(c):.2f}x" for c in columns),
            f"{lowest:.2f}x",
        )

    header = ("group", "cases", "against eager", "against the best peer", "lowest against eager")
    return table(header, (line(*group) for group in groups.items() if group[1]))


def worst(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[Any, ...]:
        peer = min((name for name in row["seconds"] if name != "ours"), key=row["seconds"].get)
        return (
            row["pattern"],
            variant(row),
            peer,
            f"{row['against_best']:.2f}x",
            f"{row['spread']:.0%}",
            f"{row['share_of_copy']:.0%}",
        )

    ten = sorted(rows, key=lambda row: row["against_best"])[:10]
    return table(("pattern", "case", "best peer", "ratio", "spread", "of copy"), map(line, ten))


def compiled(rows: list[Row]) -> str:
    def line(row: Row) -> tuple[Any, ...]:
        times = row["seconds"]
        pairs = (("compile", "ours_compiled"), ("compile", "ours"), ("eager", "eager_again"))
        return row["pattern"], variant(row), *(f"{times[a] / times[b]:.2f}x" for a, b in pairs)

    return table(
        ("pattern", "case", "ours, compiled", "ours, eager", "eager against itself"),
        map(line, rows),
    )


MEASURES = {
    "kept_bytes": ("kept, MiB", 2**20),
    "peak_bytes": ("peak, MiB", 2**20),
    "seconds": ("step, ms", 1e-3),
    "device_seconds": ("of it on the device, ms", 1e-3),
}


COSTS = {"kept_bytes": "kept for backward", "peak_bytes": "peak memory", "seconds": "step time"}
PRECISIONS = {"models": "fp32", "autocast": "bf16 autocast"}


def mean_change(rows: list[Row], key: str, kind: str) -> str:
    return f"{statistics.geometric_mean(r[key][kind] / r[key]['eager'] for r in rows) - 1:+.0%}"


def models(rows: list[Row]) -> str:
    def cell(row: Row, key: str, unit: float) -> str:
        values = dict(row[key])
        eager = values.pop("eager")
        return " / ".join(
            [f"{eager / unit:,.1f}", *(f"{v / eager - 1:+.0%}" for v in values.values())]
        )

    columns = {key: column for key, column in MEASURES.items() if key in rows[0]}
    kinds = list(rows[0]["seconds"])
    shares = {"products_share": "of it in products", "spread": "spread"}
    shares = {key: title for key, title in shares.items() if key in rows[0]}
    lines = [
        [
            row["model"],
            row["batch"],
            *(cell(row, key, unit) for key, (_, unit) in columns.items()),
            *(f"{row[key]:.0%}" for key in shares),
        ]
        for row in rows
    ]
    if len(rows) > 3:
        changes = (" / ".join(mean_change(rows, key, k) for k in kinds[1:]) for key in columns)
        lines.append(["geometric mean", "", *changes, *[""] * len(shares)])
    return f"Each cell is {' / '.join(kinds)}.\n\n" + table(
        ("model", "batch", *(title for title, _ in columns.values()), *shares.values()), lines
    )


def peers(rows: list[Row]) -> str:
    """Geometric means against eager."""
    kinds = list(rows[0]["seconds"])[1:]
    lines = ([kind, *(mean_change(rows, key, kind) for key in COSTS)] for kind in kinds)
    return table(("", *COSTS.values()), lines)


def resident(rows: list[Row]) -> str:
    def line(malloc: str) -> list[str]:
        members = [row for row in rows if row["malloc"] == malloc]
        cells = (
            f"{row['bytes']['eager'] / 2**20:,.0f} / {mean_change([row], 'bytes', 'converted')}"
            for row in members
        )
        return [malloc, *cells, mean_change(members, "bytes", "converted")]

    names, mallocs = (dict.fromkeys(row[key] for row in rows) for key in ("model", "malloc"))
    return table(("malloc", *names, "geometric mean"), map(line, mallocs))


def headline(rows: list[Row]) -> str:
    def line(section: str, precision: str, kind: str, call: str) -> tuple[str, ...]:
        members = [row for row in rows if row["section"] == section]
        return f"`{call}`", precision, *(mean_change(members, key, kind) for key in COSTS)

    calls = {"converted": "convert(model)", "recompute=False": "convert(model, recompute=False)"}
    measured = [each for each in PRECISIONS.items() if any(r["section"] == each[0] for r in rows)]
    lines = (line(*each, *call) for call in calls.items() for each in measured)
    return table(("", "precision", *COSTS.values()), lines)


def machine(stored: dict[str, Any]) -> str:
    runs: dict[tuple[str, ...], list[str]] = {}
    for section, run in stored["runs"].items():
        runs.setdefault(tuple(run.values()), []).append(section)
    lines = ((", ".join(sections), *run) for run, sections in runs.items())
    header = ("sections", "commit", "instructions", "torch", "Python")
    return f"{stored['hardware']}.\n\n{table(header, lines)}"


def render(stored: dict[str, Any], name: str) -> str:
    sections = {
        "means": ["wide", "wide_huge_pages"],
        "worst": ["wide"],
        "headline": list(PRECISIONS),
    }
    sections["variations"] = ["variations", "avx2", "portable"]
    wanted = stored["runs"] if name == "machine" else sections.get(name, [name])
    rows = [row for section in wanted for row in stored["rows"] if row["section"] == section]
    if not rows:
        return "Not measured."
    if name == "machine":
        return machine(stored)
    formats = {"means": means, "worst": worst, "compiled": compiled, "scaling": scaling}
    formats |= {"peers": peers, "headline": headline, "resident": resident}
    formats["interfaces"] = partial(grid, line_of=lambda row: f"{row['pattern']}, {shape(row)}")
    return formats.get(name, models if "model" in rows[0] else grid)(rows)


def filled(text: str) -> str:
    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}\n{render(results.load(match[2]), match[3])}\n{match[4]}"

    return re.sub(r"(<!-- (\w+): (\w+) -->).*?(<!-- end -->)", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"):
        page.write_text(filled(page.read_text()))
    for name, draw in (("models", charts.whole_models), ("speed", charts.operations)):
        draw(results.load("cpu")).savefig(ROOT / "docs" / "images" / f"{name}.png", dpi=110)

"""What the monitor found, as data, text and HTML."""

import html
from dataclasses import dataclass
from typing import Literal, NamedTuple

REMEDIES = {
    "non-finite": "check the data, the loss and the layers just before, or lower the learning rate",
    "exploding": "lower the learning rate, clip the gradients, or start from smaller weights",
    "dying": "lower the learning rate, use He initialisation, or switch to Leaky ReLU",
    "saturated": "normalise the layer's input, or start from smaller weights (Xavier)",
    "vanishing": "use ReLU-like activations, normalisation or residual connections",
}
_HEADER = ("layer", "activation", "dead units", "flat", "grad rms", "problems")
_NOTHING = "No activation was seen. Call the model inside the `with` block, and not compiled."


class Onset(NamedTuple):
    """Where a problem first appeared. Steps count the model's calls, from 0."""

    layer: str
    step: int
    direction: Literal["forward", "backward"]


@dataclass(frozen=True)
class LayerHealth:
    activation: str
    units: int
    """0 where units cannot die, or their number varies."""
    dead_units: list[int]
    saturated: float
    grad_rms: float | None
    """Of the loss's gradient at the activation's output. None if no backward pass reached it."""
    since: dict[str, int]
    """The step at which each problem began."""
    too_few_samples: bool
    """To say whether the layer is dying or saturated."""

    @property
    def problems(self) -> set[str]:
        return set(self.since)

    @property
    def dead_share(self) -> float:
        return len(self.dead_units) / max(self.units, 1)


@dataclass(frozen=True)
class Report:
    layers: dict[str, LayerHealth]
    """By path, in the order of first use. A second call site is `path#2`."""
    first_non_finite: Onset | None = None

    @property
    def problems(self) -> set[str]:
        """Those of all layers."""
        return {problem for layer in self.layers.values() for problem in layer.since}

    def as_dict(self) -> dict[str, float]:
        """Flat scalars, for TensorBoard and the like."""
        flat: dict[str, float] = {}
        for path, layer in self.layers.items():
            values = {
                "dead": layer.dead_share,
                "saturated": layer.saturated,
                "grad_rms": layer.grad_rms,
            }
            values |= {f"is_{problem}": float(problem in layer.since) for problem in REMEDIES}
            flat |= {f"{path}/{key}": value for key, value in values.items() if value is not None}
        return flat

    def __str__(self) -> str:
        if not self.layers:
            return _NOTHING
        rows = [_HEADER, *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "<<>>><", widths, strict=True)
            )
            for row in rows
        )
        return "\n".join([*map(str.rstrip, lines), "", *self._notes()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        if not self.layers:
            return line("p", (_NOTHING,))
        body = "".join(f"<tr>{line('td', row)}</tr>" for row in self._rows())
        table = f"<table><thead><tr>{line('th', _HEADER)}</tr></thead><tbody>{body}</tbody></table>"
        return table + line("p", tuple(self._notes()))

    def _rows(self) -> list[tuple[str, ...]]:
        def dead(layer: LayerHealth) -> str:
            count = "?" if layer.too_few_samples else len(layer.dead_units)
            return f"{count}/{layer.units}" if layer.units else "-"

        return [
            (
                path,
                layer.activation,
                dead(layer),
                f"{layer.saturated:.0%}",
                "-" if layer.grad_rms is None else f"{layer.grad_rms:.1e}",
                ", ".join(f"{problem} since step {step}" for problem, step in layer.since.items()),
            )
            for path, layer in self.layers.items()
        ]

    def _notes(self) -> list[str]:
        notes = [
            f"{problem}: {remedy}."
            for problem, remedy in REMEDIES.items()
            if problem in self.problems
        ]
        if first := self.first_non_finite:
            notes.insert(
                0,
                f"NaN or infinity first appeared at {first.layer}, "
                f"in the {first.direction} pass of step {first.step}.",
            )
        notes = notes or ["No problems found."]
        if undecided := sum(layer.too_few_samples for layer in self.layers.values()):
            notes.append(
                f"Too few samples to judge the units of {undecided} of {len(self.layers)} layers: "
                "run more steps."
            )
        return notes

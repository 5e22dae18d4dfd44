"""From statistics to problems and remedies."""

import math
from dataclasses import dataclass

from .statistics import Statistics

DYING_SHARE = 0.3
FEWEST_OUTPUTS_PER_UNIT = 16
SATURATED_SHARE = 0.5
VANISHING_RATIO = 1e-3

REMEDIES = {
    "dying": "lower the learning rate, use He initialisation, or switch to Leaky ReLU",
    "saturated": "normalise the layer's input, or start from smaller weights (Xavier)",
    "vanishing": "use ReLU-like activations, normalisation or residual connections",
}


@dataclass(frozen=True)
class LayerHealth:
    activation: str
    units: int
    """0 where units do not apply: the curve has no resting state, or their number varies."""
    dead_units: list[int]
    saturated: float
    grad_rms: float | None
    """Of the loss's gradient at the activation's output. None if no backward pass reached it."""
    problems: set[str]

    @property
    def dead_share(self) -> float:
        return len(self.dead_units) / max(self.units, 1)


@dataclass(frozen=True)
class Report:
    layers: dict[str, LayerHealth]
    """By module path, in the order of first use. A module's second call site is `path#2`."""

    def as_dict(self) -> dict[str, float]:
        """Flat scalars, for TensorBoard and the like."""
        flat = {}
        for path, layer in self.layers.items():
            values = {
                "dead": layer.dead_share,
                "saturated": layer.saturated,
                "grad_rms": layer.grad_rms,
            }
            values.update(
                {f"is_{problem}": float(problem in layer.problems) for problem in REMEDIES}
            )
            flat.update(
                {f"{path}/{key}": value for key, value in values.items() if value is not None}
            )
        return flat

    def __str__(self) -> str:
        if not self.layers:
            return "No activation module was seen. Compiled and traced code is not watched."
        width = max(map(len, ("layer", *self.layers))) + 2
        kind = max(
            len(name) for name in ("activation", *(row.activation for row in self.layers.values()))
        )

        def line(path: str, name: str, dead: str, flat: str, grad: str, problems: str) -> str:
            return (
                f"{path:<{width}}{name:<{kind}}{dead:>12}{flat:>6}{grad:>10}  {problems}".rstrip()
            )

        lines = [line("layer", "activation", "dead units", "flat", "grad rms", "problems")]
        for path, layer in self.layers.items():
            dead = f"{len(layer.dead_units)}/{layer.units}" if layer.units else "-"
            grad = "-" if layer.grad_rms is None else f"{layer.grad_rms:.1e}"
            problems = ", ".join(problem for problem in REMEDIES if problem in layer.problems)
            lines.append(
                line(path, layer.activation, dead, f"{layer.saturated:.0%}", grad, problems)
            )
        found = set().union(*(layer.problems for layer in self.layers.values()))
        advice = [
            f"{problem}: {remedy}." for problem, remedy in REMEDIES.items() if problem in found
        ]
        return "\n".join([*lines, "", *(advice or ["No problems found."])])


def diagnose(rows: dict[str, Statistics]) -> Report:
    layers = {}
    largest_later = 0.0
    for path, row in reversed(rows.items()):
        peaks, count = row.peaks, int(row.grad_count)
        units = 0 if peaks is None else len(peaks)
        resting = row.curve.fires_above
        dead = (
            []
            if peaks is None or resting is None
            else (peaks <= resting).nonzero().flatten().tolist()
        )
        grad_rms = math.sqrt(float(row.grad_squares) / count) if count else None
        can_tell = row.curve.can_die and row.outputs_per_unit >= FEWEST_OUTPUTS_PER_UNIT
        findings = {
            "dying": can_tell and units > 0 and len(dead) >= DYING_SHARE * units,
            "saturated": int(row.stuck) > SATURATED_SHARE * row.sampled,
            "vanishing": grad_rms is not None and grad_rms < VANISHING_RATIO * largest_later,
        }
        problems = {problem for problem, found in findings.items() if found}
        flat = int(row.flat) / max(row.sampled, 1)
        layers[path] = LayerHealth(row.activation.name, units, dead, flat, grad_rms, problems)
        # What lies before a wholly dead layer is cut off by that, and has no fault of its own.
        is_barrier = findings["dying"] and len(dead) == units
        largest_later = 0.0 if is_barrier else max(largest_later, grad_rms or 0.0)
    return Report(dict(reversed(layers.items())))

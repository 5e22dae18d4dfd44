"""From statistics to problems. docs/monitor.md gives the reason for each threshold."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from .report import LayerHealth, Onset, Report
from .statistics import PERIOD_STEPS, RECENT_PERIODS, Episode, Period, Statistics

FEWEST_OUTPUTS = 64
DYING_SHARE = 0.3
# A unit is rare if it fires this often in a call, or on this share of its outputs, at most.
RARE_FIRINGS, RARE_SHARE = 4, 0.01
# After so many outputs, this many silent units for each rare one are put down to chance.
USUAL_OUTPUTS, UNSEEN_FOR_EACH_RARE = 512, 4
SATURATED_SHARE = 2 / 3
# The gradient at the result falls to this share of its first, once a model fits its data.
FITTED_SHARE = 1 / 3
VANISHING_RATIO = 1e-3
EXPLODING_RATIO, EXPLODING_RESULT_RATIO = 1e4, 1e7
# Growth from a tiny start, as under a warm-up, has to end above this RMS.
EXPLODING_RMS = 1.0
# A loss scaler halves its scale on each overflow, so it finds its level sooner than this.
OVERFLOWS_IN_A_ROW = 20

RESULT = "(result)"
"""The row of the model's own result, which is shown only if a problem begins there."""


class Figures(NamedTuple):
    """Of some periods, on the host."""

    flat: float
    saturated: float
    grad_rms: float | None
    grad_norm: float | None
    grad_calls: int

    @classmethod
    def of(cls, periods: Iterable[Period]) -> "Figures":
        names = ("resting", "saturated", "elements", "grad_squares", "grad_elements", "grad_calls")
        columns = zip(
            *([float(getattr(each, name)) for name in names] for each in periods), strict=True
        )
        resting, saturated, elements, squares, grad_elements, calls = map(sum, columns)
        shares = (resting + saturated) / max(elements, 1), saturated / max(elements, 1)
        if not calls:
            return cls(*shares, None, None, 0)
        return cls(
            *shares, math.sqrt(squares / grad_elements), math.sqrt(squares / calls), int(calls)
        )


def history(row: Statistics) -> dict[int, Figures]:
    """By each period's first step."""
    return {period.first_step: Figures.of([period]) for period in (*row.history, *row.recent)}


def _recent_figures(row: Statistics, last_gradient_step: int) -> Figures:
    """The gradients are those of the last training steps, if the layer took part in them."""
    outputs = Figures.of(row.recent)
    is_stale = last_gradient_step - row.last_gradient_step > RECENT_PERIODS * PERIOD_STEPS
    if is_stale or not row.with_gradient:
        return outputs
    return Figures.of(row.with_gradient)._replace(flat=outputs.flat, saturated=outputs.saturated)


def _first_grad_rms(row: Statistics) -> float:
    return next(filter(None, (each.grad_rms for each in history(row).values())), 0.0)


def _since(row: Statistics, holds: Callable[[Figures], bool]) -> int:
    """The start of the last run of periods in which it holds."""
    past = history(row)
    steps = list(past)
    while len(steps) > 1 and not holds(past[steps[-1]]):
        steps.pop()
    while len(steps) > 1 and holds(past[steps[-2]]):
        steps.pop()
    return steps[-1]


class _Units(NamedTuple):
    total: int = 0
    dead: tuple[int, ...] = ()
    dying_since: int | None = None
    is_undecided: bool = False


def _judge_units(row: Statistics) -> _Units:
    if row.last_fired is None:
        return _Units()
    last_fired, units, recent = row.last_fired.cpu(), len(row.last_fired), row.recent
    outputs = sum(period.outputs for period in recent)
    if outputs < FEWEST_OUTPUTS:
        return _Units(units, is_undecided=True)
    firings = sum(period.firings.cpu() for period in recent if period.firings is not None)
    is_silent = (last_fired < recent[0].first_step) & (firings == 0)
    fewest, first_step = math.ceil(DYING_SHARE * units), (row.history or recent)[0].first_step

    def since(is_dead: Tensor) -> int:
        """When enough of them had stopped, or else the last did."""
        steps = last_fired[is_dead].sort().values[:fewest]
        return max(int(steps[-1]) + 1, first_step) if len(steps) else row.last_step

    # As in counting species: where many were seen only a few times, more have not been seen at all.
    rarely = sum(
        max(RARE_FIRINGS * each.sampled_calls, RARE_SHARE * each.sampled_outputs) for each in recent
    )
    rare = int((~is_silent & (firings <= rarely)).sum())
    evidence = (
        outputs
        * (row.last_step + 1 - since(is_silent))
        / (row.last_step + 1 - recent[0].first_step)
    )
    unseen = rare * UNSEEN_FOR_EACH_RARE * (USUAL_OUTPUTS / evidence) ** 0.25
    silent, is_far = int(is_silent.sum()), recent[-1].is_far
    is_dead = is_silent
    if silent - unseen < (fewest if silent >= fewest else silent / 2):
        is_dead = is_silent & (False if is_far is None else is_far.cpu())
    dead = tuple(is_dead.nonzero().flatten().tolist())
    if len(dead) >= fewest:
        return _Units(units, dead, since(is_dead))
    return _Units(units, dead, is_undecided=silent >= fewest)


def _is_below(floor: float, figures: Figures) -> bool:
    return (figures.grad_norm or 0) < floor


def _start(episode: Episode, row: Statistics) -> int | None:
    return int(episode.first) if int(episode.last) >= row.recent[0].first_step else None


def _earliest(onsets: Iterable[Onset]) -> Onset | None:
    """They come in the order of a step, and `min` keeps the first of equals."""
    return min(onsets, key=lambda onset: onset.step, default=None)


def _first_non_finite(rows: dict[str, Statistics]) -> Onset | None:
    def may_be_a_scalers(row: Statistics) -> bool:
        episode = row.non_finite_gradient
        run = int(episode.last) - max(int(episode.last_clear), int(episode.first) - 1)
        return run < OVERFLOWS_IN_A_ROW and any(each.has_half_precision for each in rows.values())

    forward = (
        Onset(path, step, "forward")
        for path, row in rows.items()
        if (step := _start(row.non_finite, row)) is not None
    )
    backward = (
        Onset(path, step, "backward")
        for path, row in reversed(rows.items())
        if (step := _start(row.non_finite_gradient, row)) is not None and not may_be_a_scalers(row)
    )
    return _earliest((*forward, *backward))


def _first_exploding(rows: dict[str, Statistics], figures: dict[str, Figures]) -> Onset | None:
    forward = _earliest(
        Onset(path, step, "forward")
        for path, row in rows.items()
        if (step := _start(row.exploding, row)) is not None
    )
    sizes = {
        path: each.grad_rms
        for path, each in figures.items()
        if rows[path].activation and each.grad_rms
    }
    if forward or not sizes:
        return forward
    limits = []
    if RESULT in figures and (at_the_result := figures[RESULT].grad_rms):
        limits.append(EXPLODING_RATIO * at_the_result)
    at_first = max(_first_grad_rms(rows[path]) for path in (*sizes, RESULT) if path in rows)
    # Only growth that reaches the first layer: a confident mistake makes a final sigmoid's spike.
    if next(iter(sizes.values())) > (grown := max(EXPLODING_RATIO * at_first, EXPLODING_RMS)):
        limits.append(grown)
    limit = min(limits, default=math.inf)
    path = next((path for path in reversed(sizes) if sizes[path] > limit), None)
    if path is None:
        return None
    return Onset(path, _since(rows[path], lambda each: (each.grad_rms or 0) > limit), "backward")


def _saturated_since(row: Statistics, fits: bool) -> int | None:
    """Training pushes a prediction to its bounds, and so it does a model that has learned."""
    step = _since(row, lambda each: each.saturated > SATURATED_SHARE)
    is_learned = step > (row.history or row.recent)[0].first_step and (fits or row.is_prediction)
    return None if is_learned else step


def diagnose(given: dict[str, Statistics]) -> Report:
    rows = {path: given[path] for path in sorted(given, key=RESULT.__eq__) if given[path].recent}
    for row in rows.values():
        row.catch_up()
    trained = max((row.last_gradient_step for row in rows.values()), default=0)
    figures = {path: _recent_figures(row, trained) for path, row in rows.items()}
    error = figures[RESULT].grad_rms if RESULT in rows else None
    fits = error is not None and error < FITTED_SHARE * _first_grad_rms(rows[RESULT])
    onsets = {"non-finite": _first_non_finite(rows), "exploding": _first_exploding(rows, figures)}
    layers, largest_later, next_vanishes = {}, 0.0, False
    for path, row in reversed(rows.items()):
        own, units = figures[path], _judge_units(row)
        is_saturated = own.saturated > SATURATED_SHARE
        is_scant = sum(period.elements for period in row.recent) < FEWEST_OUTPUTS
        since = {problem: at.step for problem, at in onsets.items() if at and at.layer == path}
        # Either of those makes every other figure meaningless.
        if row.activation and not any(onsets.values()):
            if units.dying_since is not None:
                since["dying"] = units.dying_since
            if is_saturated and not is_scant and (step := _saturated_since(row, fits)) is not None:
                since["saturated"] = step
            floor = VANISHING_RATIO * largest_later
            # Exactly 0 is by design, as at a gate on an empty state, or else an underflow.
            may_underflow = own.grad_calls > 1 and (next_vanishes or row.has_half_precision)
            size = own.grad_norm
            next_vanishes = size is not None and size < floor and (size > 0 or may_underflow)
            if next_vanishes:
                since["vanishing"] = _since(row, partial(_is_below, floor))
            # What lies before a wholly dead layer is cut off by that, and has no fault of its own.
            is_barrier = "dying" in since and len(units.dead) == units.total
            largest_later = 0.0 if is_barrier else max(largest_later, own.grad_norm or 0.0)
        if path != RESULT or since:
            too_few = units.is_undecided or (is_saturated and is_scant)
            layers[path] = LayerHealth(
                row.label, units.total, list(units.dead), own.flat, own.grad_rms, since, too_few
            )
    return Report(dict(reversed(layers.items())), onsets["non-finite"])

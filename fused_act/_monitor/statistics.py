"""One call site's statistics. They stay on the device, and do not grow with the steps.

Every call costs one reduction each way. A sampled one also counts outputs, and sizes gradients.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.activation import Activation
from .._core.records import RECORDS

# The recent past is the period under way, and the ones just before it.
RECENT_PERIODS = 4
PERIOD_STEPS = 10
# With very small batches, a period goes on until it has sampled this many outputs of each unit.
_PERIOD_OUTPUTS = 16
_MOST_IN_HISTORY = 128
_FOLDED_AT_ONCE = 32
NEVER = -(1 << 30)


@dataclass
class Period:
    first_step: int
    calls: int = 0
    outputs: int = 0
    """Of each unit, in all calls. The rest is of the sampled calls."""
    sampled_outputs: int = 0
    elements: int = 0
    resting: Any = 0
    saturated: Any = 0
    grad_squares: Any = 0.0
    grad_calls: Any = 0
    grad_elements: Any = 0
    sampled_calls: int = 0
    firings: Tensor | None = None
    """By unit, like the next. Only a recent period has them."""
    is_far: Tensor | None = None
    """In the last sample: with three times their range, its inputs would still get no gradient."""


class Episode:
    """The latest run of flagged steps, with no gap as long as the recent past."""

    def __init__(self) -> None:
        self.first: Any = NEVER
        self.last: Any = NEVER
        self.last_clear: Any = NEVER

    def add(self, flags: Tensor, steps: Tensor) -> None:
        earliest = torch.where(flags, steps, -NEVER).min()
        first, last, clear = (_beside(each, steps) for each in vars(self).values())
        begins = flags.any() & (earliest - last > RECENT_PERIODS * PERIOD_STEPS)
        self.first = torch.where(begins, earliest, first)
        self.last = torch.where(flags, steps, last).max()
        self.last_clear = torch.where(flags, clear, steps).max()


class _Backlog:
    """Small tensors of consecutive steps, which wait to be folded in together."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []
        self._first_step = 0

    def takes(self, tensor: Tensor, step: int) -> bool:
        if not self._tensors:
            return True
        is_alike = (tensor.shape, tensor.device) == (
            self._tensors[0].shape,
            self._tensors[0].device,
        )
        return is_alike and step - self._first_step == len(self._tensors) < _FOLDED_AT_ONCE

    def append(self, tensor: Tensor, step: int) -> None:
        self._first_step = self._first_step if self._tensors else step
        self._tensors.append(tensor)

    def take(self) -> tuple[Tensor, Tensor] | None:
        """Them stacked, and their steps."""
        if not self._tensors:
            return None
        stacked, self._tensors = torch.stack(self._tensors), []
        first = self._first_step
        return stacked, torch.arange(first, first + len(stacked), device=stacked.device)


class Statistics:
    def __init__(self, label: str, activation: Activation | None, largest: Any) -> None:
        """Without an activation it only looks for NaN, +inf and a maximum over `largest`.

        That suits logits and log-probabilities, where -inf is a mask.
        """
        self.label, self.activation, self._largest = label, activation, largest
        record = activation and RECORDS[activation.name]
        self._rests, self._saturates = (record.rests, record.saturates) if record else (None, None)
        self.calls = self.calls_until_gradient = self.last_step = self.last_gradient_step = 0
        self.has_half_precision = False
        self.is_prediction = False
        """Its output is the model's result."""
        self.last_fired: Tensor | None = None
        """Each unit's step. None where units cannot die, or their number varies."""
        self.recent: deque[Period] = deque()
        self.with_gradient: deque[Period] = deque(maxlen=RECENT_PERIODS)
        """The last that had one. They outlast a validation pass."""
        self.history: list[Period] = []
        """The older periods, thinned out evenly."""
        self.non_finite, self.non_finite_gradient, self.exploding = Episode(), Episode(), Episode()
        self._outputs, self._gradients = _Backlog(), _Backlog()
        self._has_units = self._rests is not None
        self._retired, self._spacing = 0, 1

    def add_output(self, output: Tensor, unit_dim: int, step: int, is_sampled: bool) -> None:
        period, self.last_step = self._period_for(step, is_sampled), step
        output, others, units = _by_unit(output, unit_dim)
        # A unit whose mean is at rest did not fire, or as good as not.
        summary = (
            output.mean(others, dtype=torch.float32)
            if self.activation
            else output.max().float()[None]
        )
        if not self._outputs.takes(summary, step):
            self._fold_outputs()
        self._outputs.append(summary, step)
        self.has_half_precision |= output.dtype == torch.float16
        outputs = output.numel() // (units if self._rests else 1)
        period.calls += 1
        period.outputs += outputs
        if not is_sampled:
            return
        period.sampled_calls += 1
        period.sampled_outputs += outputs
        period.elements += output.numel()
        if self._saturates and self.activation:
            saturated = torch.count_nonzero(self._saturates(output, self.activation))
            period.saturated = saturated + _beside(period.saturated, output)
        if self._rests and self.activation:
            resting = self._rests(output, self.activation).sum(others, dtype=torch.int32)
            period.resting = resting.sum() + _beside(period.resting, output)
            earlier = period.firings
            is_alike = earlier is not None and earlier.shape == resting.shape
            period.firings = outputs - resting + (_beside(earlier, output) if is_alike else 0)

    def add_input(self, z: Tensor, unit_dim: int, step: int) -> None:
        """Of a sampled call, before its output."""
        z, others, units = _by_unit(z, unit_dim)
        backward = self.activation and self._rests and RECORDS[self.activation.name].backward
        if not (backward and self.activation and z.numel() // units >= _PERIOD_OUTPUTS):
            return
        low, high = z.amin(others).float(), z.amax(others).float()
        ends = torch.stack((2 * low - high, low, high, 2 * high - low))
        derivatives = backward(torch.ones_like(ends), ends, self.activation)
        self._period_for(step, True).is_far = derivatives.abs().amax(0) < 1e-3

    def add_gradient(
        self, grad: Tensor, step: int, factor: Tensor | None, is_sampled: bool
    ) -> None:
        total = grad.sum(dtype=torch.float32 if grad.dtype == torch.float16 else None)
        if not self._gradients.takes(total, step):
            self._fold_gradients()
        self._gradients.append(total, step)
        self.last_gradient_step = step
        if not is_sampled:
            return
        grad = grad if factor is None else grad * factor
        # In fp32 the squares of a vanishing gradient would underflow.
        squares = torch.linalg.vector_norm(grad, dtype=torch.float64) ** 2
        counts, period = squares.isfinite(), self.recent[-1]
        if not self.with_gradient or self.with_gradient[-1] is not period:
            self.with_gradient.append(period)
        period.grad_squares = torch.where(counts, squares, 0) + _beside(period.grad_squares, grad)
        period.grad_calls = counts.long() + _beside(period.grad_calls, grad)
        period.grad_elements = counts * grad.numel() + _beside(period.grad_elements, grad)

    def catch_up(self) -> None:
        self._fold_outputs()
        self._fold_gradients()

    def _period_for(self, step: int, is_sampled: bool) -> Period:
        last = self.recent[-1] if self.recent else None
        if last is None or (
            is_sampled and last.calls >= PERIOD_STEPS and last.sampled_outputs >= _PERIOD_OUTPUTS
        ):
            self.recent.append(Period(step))
        if len(self.recent) > RECENT_PERIODS:
            self._retire(self.recent.popleft())
        return self.recent[-1]

    def _retire(self, period: Period) -> None:
        period.firings = period.is_far = None
        if self._retired % self._spacing == 0:
            self.history.append(period)
        self._retired += 1
        if len(self.history) > _MOST_IN_HISTORY:
            self.history, self._spacing = self.history[::2], 2 * self._spacing

    def _fold_outputs(self) -> None:
        if (taken := self._outputs.take()) is None:
            return
        summaries, steps = taken
        sizes = (summaries.abs() if self.activation else summaries).amax(1)
        self.non_finite.add(~(sizes < torch.inf), steps)
        self.exploding.add((sizes > _beside(self._largest, sizes)) & (sizes < torch.inf), steps)
        earlier = self.last_fired
        self._has_units &= earlier is None or earlier.shape == summaries.shape[1:]
        self.last_fired = None
        if self._has_units and self._rests and self.activation:
            rests = self._rests(summaries, self.activation)
            earlier = NEVER if earlier is None else _beside(earlier, steps)  # type: ignore[assignment]
            self.last_fired = torch.where(rests, earlier, steps[:, None]).amax(0)  # type: ignore[arg-type]

    def _fold_gradients(self) -> None:
        if taken := self._gradients.take():
            self.non_finite_gradient.add(~taken[0].isfinite(), taken[1])


def _by_unit(tensor: Tensor, unit_dim: int) -> tuple[Tensor, list[int], int]:
    """It with at least two dimensions, those to reduce, and the number of units."""
    if tensor.dim() < 2:
        return tensor.reshape(-1, 1), [1], tensor.numel()
    others = list(range(tensor.dim()))
    del others[unit_dim]
    return tensor, others, tensor.size(unit_dim)


def _beside(total: Any, other: Tensor) -> Any:
    return total.to(other.device) if isinstance(total, Tensor) else total

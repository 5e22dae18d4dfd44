"""One call site's running statistics. They stay on the device, and never grow."""

import torch
from torch import Tensor

from .._core.activations import Activation
from .curves import curve_of


class Statistics:
    def __init__(self, activation: Activation) -> None:
        self.activation = activation
        self.curve = curve_of(activation)
        self.peaks: Tensor | None = None
        """Each unit's largest output."""
        self.units_vary = False
        self.outputs_per_unit = 0
        self.calls = 0
        self.calls_until_gradient = 0
        self.flat: Tensor | int = 0
        self.stuck: Tensor | int = 0
        self.sampled = 0
        self.grad_squares: Tensor | float = 0.0
        self.grad_count: Tensor | int = 0

    def add_firing(self, output: Tensor, unit_dim: int) -> None:
        if self.curve.fires_above is None or self.units_vary:
            return
        by_unit = torch.atleast_1d(output).movedim(unit_dim, 0)
        peaks = (
            by_unit.amax(tuple(range(1, by_unit.dim()))) if by_unit.dim() > 1 else by_unit.clone()
        )
        if self.peaks is not None and self.peaks.shape != peaks.shape:
            self.units_vary, self.peaks = True, None
            return
        self.peaks = (
            peaks if self.peaks is None else torch.maximum(self.peaks.to(peaks.device), peaks)
        )
        self.outputs_per_unit += output.numel() // len(peaks)

    def add_saturation(self, output: Tensor) -> None:
        is_flat, _, _, is_stuck = self.curve
        flat = torch.count_nonzero(is_flat(output))
        self.flat = flat + _beside(self.flat, flat)
        if is_stuck is not None:
            stuck = flat if is_stuck is is_flat else torch.count_nonzero(is_stuck(output))
            self.stuck = stuck + _beside(self.stuck, stuck)
        self.sampled += output.numel()

    def add_gradient(self, grad: Tensor) -> None:
        """A step that overflowed, as a loss scaler's do now and then, is left out."""
        # Squares of a vanishing gradient would underflow in fp32.
        peak = grad.abs().max().float().clamp(min=1e-30)
        squares = (torch.linalg.vector_norm(grad.float() / peak).double() * peak) ** 2
        counts = squares.isfinite()
        self.grad_squares = torch.where(counts, squares, 0) + _beside(self.grad_squares, squares)
        self.grad_count = counts * grad.numel() + _beside(self.grad_count, squares)


def _beside(total: Tensor | float, other: Tensor) -> Tensor | float:
    return total.to(other.device) if isinstance(total, Tensor) else total

"""What the library knows of an activation. The table itself is in `records`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    """A record's name, and its kernel's parameters: numbers, or 1-D tensors if they are learned."""

    name: str
    a: Any = 0.0
    b: Any = 0.0
    c: float = 0.0


Function = Callable[[Tensor, Activation], Tensor]
Backward = Callable[[Tensor, Tensor, Activation], Tensor]
"""It takes the gradient first, and uses only differentiable ops."""


class Foreign(NamedTuple):
    """Another library's module for an activation. That library need not be installed."""

    path: str
    is_widened_by_autocast: bool = False
    saves_input: bool = True


@dataclass(frozen=True, kw_only=True)
class Record:
    """No field has a default, so that nothing can be left out."""

    kernel: str
    """The functor in csrc/math/activations.h."""
    parameters: Callable[..., tuple[Any, ...]]
    """From the public function's parameters to the kernel's. It raises for bad ones."""
    examples: tuple[dict[str, Any], ...]
    """Of those parameters, for the tests. The benchmark takes the first."""

    function: str
    """Its name in `fused_act.functional`, and in torch if that has it."""
    module: str | None
    """Likewise in `fused_act.nn`. The module's attributes are the function's parameters."""
    form: dict[str, Any]
    """The argument that tells it from other records of the same function."""
    calls: tuple[str, ...]
    """The functions of torch that its modules call, which someone may have patched."""
    foreign: tuple[Foreign, ...]

    forward: Function
    """As torch spells it."""
    in_place: Function | None
    backward: Backward | None
    """From the input. None if it is to be found from the output."""
    backward_from_output: Backward | None
    """Needed where the functor has `derivative_at_output`."""
    active: Function | None
    """Needed where the functor is piecewise linear and has `active`."""
    parameter_gradients: Callable[[Tensor, Tensor, Activation], tuple[Tensor, ...]] | None
    """The terms of each learned parameter's gradient."""

    autocast: Literal["fp32", "lower"] | None
    """How autocast casts torch's op: to fp32 on CUDA, or to its lower precision on any device."""
    torch_rounds: bool
    """In 16 bits, `forward` rounds a parameter or a step, which the kernels do not."""
    torch_saves_input: bool
    is_costly: bool
    """torch's op takes several times as long as a copy, so fusing pays on smaller tensors."""

    rests: Function | None
    """Which outputs show a unit that is off, with next to no derivative. None if there are none."""
    saturates: Function | None
    """Which outputs lie at a bound, where the derivative is under about 8% of its peak."""

    @functools.cached_property
    def signature(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.parameters).parameters)

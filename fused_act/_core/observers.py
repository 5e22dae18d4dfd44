"""Lets the monitor see the activations that call no module and none of torch's functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules

from .activation import Activation
from .chain import Chain

hooks: dict[int, Any] = modules._global_forward_hooks
"""Where any observer is. Test this first, as it is usually empty."""


class Observer:
    """A global forward hook that fused calls report to, so that they can stay fused."""

    def passed_over(self, layer: nn.Module) -> None:
        """A layer or a norm has run, or is about to, without a call to its module."""

    def before_fused(
        self, callee: Any, activation: Activation, input: Tensor, chain: Chain | None
    ) -> Any:
        """A module's or a function's activation is about to run. There is no chain after a norm.

        The result goes to `after_fused`.
        """

    def after_fused(self, token: Any, output: Tensor) -> None:
        pass


def observers() -> list[Observer]:
    return [hook for hook in hooks.values() if isinstance(hook, Observer)]


def observed(
    compute: Callable[[], Tensor], activation: Activation, input: Tensor, chain: Chain | None
) -> Tensor:
    """For a call of one of our functions."""
    if not hooks or is_dynamo_compiling():
        return compute()
    tokens = [(each, each.before_fused(None, activation, input, chain)) for each in observers()]
    output = compute()
    for observer, token in tokens:
        observer.after_fused(token, output)
    return output

"""Who may be looking at a step's input or output: hooks, modes and tracers."""

import contextlib
import inspect
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import _disable_current_modes

from ..._core.activations import Activation
from ..._core.chain import Chain
from ..._core.hooks import has_hooks


class Observer:
    """A global forward hook that sites report to, so that they can stay fused."""

    def passed_over(self, layer: nn.Module) -> None:
        """A layer or a norm has run, or is about to, without a call to its module."""

    def before_fused(
        self, module: nn.Module, activation: Activation, input: Tensor, chain: Chain
    ) -> Any:
        """`module`'s activation is about to run in `chain`. The result goes to `after_fused`."""

    def after_fused(self, token: Any, output: Tensor) -> None:
        pass


def observers() -> list[Observer]:
    hooks: dict[int, Any] = modules._global_forward_hooks
    return [hook for hook in hooks.values() if isinstance(hook, Observer)]


def announce_passing_over(layer: nn.Module) -> None:
    for observer in observers():
        observer.passed_over(layer)


def is_private(module: nn.Module) -> bool:
    """Whether calling the module would run its class's `forward`, and nothing else."""
    if has_hooks(module) or "forward" in module.__dict__ or module._compiled_call_impl is not None:
        return False
    if modules._global_backward_hooks or modules._global_backward_pre_hooks:
        return False
    forward, pre = modules._global_forward_hooks, modules._global_forward_pre_hooks
    return not (forward or pre) or all(
        isinstance(getattr(hook, "__self__", hook), Observer)
        for hook in (*forward.values(), *pre.values())
    )


def is_traced() -> bool:
    """Tracers must record standard operators, and transforms have their own random numbers."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


@contextlib.contextmanager
def hidden_from_modes() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def checkpoint_verdicts() -> dict[Hashable, bool] | None:
    """Where links note what they decide, inside a checkpoint that is not reentrant.

    Its recomputation must save what its first run did, though a hook or a mode has come or gone.
    """
    hooks = _saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    known = vars(hooks[0])
    if "fused_act_verdicts" not in known:
        enclosed = inspect.getclosurevars(inspect.unwrap(hooks[0])).nonlocals
        frame = enclosed["frame"] if "frame" in enclosed else enclosed["target_frame_ref"]()
        known["fused_act_verdicts"] = vars(frame).setdefault("fused_act_verdicts", {})
    return known["fused_act_verdicts"]

"""Who may be looking at a step's input or output: hooks, modes and tracers."""

import contextlib
import inspect
from collections.abc import Hashable, Iterator

import torch
from torch import nn
from torch.nn.modules import module as modules

from ..._core import internals
from ..._core.hooks import has_hooks
from ..._core.observers import Observer, observers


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
        or internals.is_transforming()
        or internals.is_making_fx()
    )


@contextlib.contextmanager
def hidden_from_modes() -> Iterator[None]:
    with internals.dispatch_modes_off(), internals.torch_function_off():
        yield


def checkpoint_verdicts() -> dict[Hashable, bool] | None:
    """Where links note what they decide, inside a checkpoint that is not reentrant.

    Its recomputation must save what its first run did, though a hook or a mode has come or gone.
    """
    hooks = internals.saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    known = vars(hooks[0])
    if "fused_act_verdicts" not in known:
        enclosed = inspect.getclosurevars(inspect.unwrap(hooks[0])).nonlocals
        frame = enclosed["frame"] if "frame" in enclosed else enclosed["target_frame_ref"]()
        known["fused_act_verdicts"] = vars(frame).setdefault("fused_act_verdicts", {})
    return known["fused_act_verdicts"]

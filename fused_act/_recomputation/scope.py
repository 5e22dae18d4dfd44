"""Puts the hook around a model's forward, in the calls where it is safe and pays."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from .._core import internals
from .._core.hooks import is_disturbed_by_a_mode
from .exposure import ExposureWatcher
from .packing import Checks, Packer, unpack

# The hook costs the host some microseconds for every saved tensor. A call has to spare this many
# bytes for each, on average, or calls as small go without it. An accelerator waits for its host
# unless the tensors are large.
FEWEST_SPARED_BYTES = 1 << 14
ACCELERATOR_FACTOR = 32
# A call's size is a guess, so the verdict does not stand for ever.
_IDLE_CALLS = 256


@dataclass
class _Experience:
    """What earlier calls of one module showed."""

    checks: Checks = field(default_factory=Checks)
    idle_up_to: int = 0
    """Elements in the arguments."""
    idle_calls: int = 0
    last_handle: int = -1
    hooks: frozenset[int] = frozenset()

    def notice_new_hooks(self, module: nn.Module) -> None:
        """One may write to an output through `.data`."""
        if self.last_handle == RemovableHandle.next_id:
            return
        self.last_handle = RemovableHandle.next_id
        hooks = frozenset(
            key
            for each in (nn.modules.module, *module.modules())
            for name in ("forward_hooks", "forward_pre_hooks")
            for key in vars(each).get(f"_{name}") or vars(each).get(f"_global_{name}") or ()
        )
        if not hooks <= self.hooks:
            self.checks.passed.clear()
            self.checks.is_watched = False
        self.hooks = hooks


# By a module's table of hooks, which DataParallel's replicas share with it.
_experiences = WeakIdKeyDictionary()


def recomputing(forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward` takes the module first."""

    def scoped(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        scope = None if is_dynamo_compiling() else _scope_for(module, args, kwargs)
        if scope is None:
            return forward(module, *args, **kwargs)
        try:
            scope.open()
            output = forward(module, *args, **kwargs)
            scope.finish()
            return output
        finally:
            scope.close()

    return scoped


def _scope_for(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> "_Scope | None":
    """Only the innermost hook applies, so ours gives way to any other, as to its own."""
    if not torch.is_grad_enabled() or internals.saved_tensor_hooks(True):
        return None
    if not internals.saved_tensor_hooks_are_allowed() or _is_traced():
        return None
    experience = _experiences.get(module._forward_hooks)
    if experience is None:
        experience = _experiences[module._forward_hooks] = _Experience()
    with internals.torch_function_off():
        size = sum(each.numel() for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    if experience.idle_calls and 0 < size <= experience.idle_up_to:
        experience.idle_calls -= 1
        return None
    experience.notice_new_hooks(module)
    if experience.checks.is_exposed:
        experience.checks.passed.clear()
    watches = not (
        experience.checks.is_watched or any(map(is_disturbed_by_a_mode, module.modules()))
    )
    return _Scope(experience, size, watches)


def _is_traced() -> bool:
    return (
        internals.dispatch_mode_count() > 0
        or torch.compiler.is_compiling()
        or internals.is_jit_tracing()
        or internals.is_transforming()
    )


class _Scope:
    def __init__(self, experience: _Experience, size: int, watches: bool) -> None:
        self._experience, self._size = experience, size
        self._watcher = ExposureWatcher(experience.checks) if watches else None
        self._packer = Packer(experience.checks)

    def open(self) -> None:
        _way_for_transforms.join(self)
        internals.push_saved_tensor_hooks(self._packer.pack, unpack)
        if self._watcher:
            self._watcher.__enter__()

    def finish(self) -> None:
        packer, experience = self._packer, self._experience
        packer.finish()
        experience.checks.is_watched = True
        fewest = FEWEST_SPARED_BYTES * (ACCELERATOR_FACTOR if packer.on_accelerator else 1)
        if packer.spared_bytes < fewest * packer.saved_tensors:
            experience.idle_up_to, experience.idle_calls = self._size, _IDLE_CALLS

    def close(self) -> None:
        """Also after an `open` that was interrupted."""
        if self._watcher:
            internals.remove_function_mode(self._watcher)
        if _our_hooks() is not None:
            internals.pop_saved_tensor_hooks()
        self._packer.forget()
        _way_for_transforms.leave(self)


def _our_hooks() -> Any:
    hooks = internals.saved_tensor_hooks(True)
    return hooks if hooks and hooks[1] is unpack else None


class _WayForTransforms:
    """`torch.func.grad` and its kin refuse to start under a hook, and a forward may call them.

    They all go through one function. While any scope is open, a stand-in takes our hook off first.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scopes: set[_Scope] = set()
        self._torchs = torchs = torch.autograd.graph.disable_saved_tensors_hooks

        @functools.wraps(torchs)
        @contextlib.contextmanager
        def stand_in(error_message: str) -> Iterator[None]:
            ours = _our_hooks()
            if ours is not None:
                internals.pop_saved_tensor_hooks()
            try:
                with torchs(error_message):
                    yield
            finally:
                if ours is not None:
                    internals.push_saved_tensor_hooks(*ours)

        self._stand_in = stand_in

    def join(self, scope: _Scope) -> None:
        with self._lock:
            self._scopes.add(scope)
            torch.autograd.graph.disable_saved_tensors_hooks = self._stand_in

    def leave(self, scope: _Scope) -> None:
        with self._lock:
            self._scopes.discard(scope)
            if not self._scopes:
                torch.autograd.graph.disable_saved_tensors_hooks = self._torchs


_way_for_transforms = _WayForTransforms()

# Between a compiled module's graphs, torch.compile would take these for the model's own code.
internals.hide_from_dynamo(
    _scope_for, _Scope.open, _Scope.finish, _Scope.close, Packer.pack, unpack
)

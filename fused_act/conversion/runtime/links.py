"""The run-time half of a site: each step of a chain is called through a `Link`.

A link looks at what it was really given. If the step can be deferred it returns a `Pending`;
otherwise it computes what was pending and makes the original call, in its original place. So a
new hook, a replaced module or an unexpected argument changes what is fused, never the result.

On a small layer each Python call here costs about 1% of the step, so there are few.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from ..._core.activation import Activation
from ..._core.extension import native
from ..._core.internals import contiguous_strides
from ..._core.records import LEARNED, NAMED
from ..operations import Role, read_step
from .dropout import OurMasks, dropout
from .norms import BatchNorm, is_too_small
from .pending import Pending, force
from .watchers import announce_passing_over, checkpoint_verdicts, hidden_from_modes, is_private

_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))
_NUMBERS = (float, int)
_contiguous_strides = functools.lru_cache(1024)(contiguous_strides)


@dataclass(frozen=True, kw_only=True)
class Link:
    role: ClassVar[Role]
    position: int = 0
    """Which argument is the chain's value."""
    is_first: bool = False
    is_last: bool = False
    exposed: bool = False
    """Code that may change tensors runs before the next step."""
    keeps_bias: bool = False
    """For a layer whose bias the next step could not take."""
    takes_only_a_bias: bool = False
    """For an addition whose residual backward would have to keep."""
    fewest_elements: int = 0
    """For a lone activation, which gains less on a small tensor than its link costs."""
    is_anchor: bool = False
    """For a dropout or a norm with no activation beside it."""
    callee: Any = None
    """For operators and methods, whose source has no expression for it."""
    start: Callable[[Tensor, bool], Pending] = Pending

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.callee, *args, **kwargs)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_eager = native.is_eager()
        is_unseen = is_eager and (not isinstance(callee, nn.Module) or is_private(callee))
        if (verdicts := checkpoint_verdicts()) is not None:
            is_unseen = verdicts.setdefault((id(self), id(callee)), is_unseen)
            if is_unseen and not is_eager:
                with hidden_from_modes():
                    return self._finish(self.absorb(callee, args, kwargs), callee, args, kwargs)
        pending = self.absorb(callee, args, kwargs) if is_unseen else None
        return self._finish(pending, callee, args, kwargs)

    def _finish(self, pending: Pending | None, callee: Any, args: Any, kwargs: Any) -> Any:
        if pending is None:
            return self.call_alone(callee, [*map(force, args)], kwargs)
        if self.is_last or pending.overwrites:
            return pending.force()
        if self.exposed and pending.borrows:
            return self.start(pending.force(), True)
        return pending

    def call_alone(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return callee(*args, **kwargs)

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        """None, with nothing changed, if the step cannot be part of the chain."""
        value = args[self.position]
        pending = value if isinstance(value, Pending) else self._start_at(value)
        if pending is None:
            return None
        step = read_step(self.role, callee, args[:1] if self.position else args[1:], kwargs)
        if step is None or (step[1] and self.position != 0):
            return None
        setting, in_place = step
        # Others can see a write to a tensor that the chain did not make.
        visible = in_place and not pending.owned and pending.is_untouched
        if not self._take(pending, callee, setting, visible):
            return None
        pending.activates_in_place |= in_place and self.role is Role.ACTIVATION
        return pending

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        raise NotImplementedError

    def _start_at(self, value: Any) -> Pending | None:
        pays = _suits_kernels(value) and value.numel() >= self.fewest_elements
        return self.start(value, False) if pays else None

    def _fits(self, x: Tensor, other: Any) -> bool:
        """Whether torch's result would have `x`'s shape, dtype and strides."""
        if not (_suits_kernels(other) and _is_like(x, other) and other.shape == x.shape):
            return False
        return other.stride() == x.stride() or (self.position == 0 and 0 not in x.stride())


class _LayerLink(Link):
    role = Role.LAYER

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        step = read_step(self.role, callee, args[1:], kwargs)
        if step is None or not (
            _suits_kernels(args[0]) and native.is_eager(*callee._parameters.values())
        ):
            return None
        if modules._global_forward_hooks:
            announce_passing_over(callee)
        unbiased = None if self.keeps_bias else step[0](callee, args[0])
        if unbiased is not None:
            pending = self.start(unbiased[0], True)
            pending.bias, pending.bias_dim = unbiased[1:]
            return pending
        return self.start(callee.forward(args[0]), True)

    def call_alone(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Any module's result can start a chain as its own, if nothing else refers to it."""
        output, unshared = callee(*args, **kwargs), object()
        is_ours = sys.getrefcount(output) == sys.getrefcount(unshared) and native.is_unshared(
            output
        )
        if (verdicts := checkpoint_verdicts()) is not None:
            is_ours = verdicts.setdefault((id(self), id(callee), "owns"), is_ours) and is_ours
        return self.start(output, True) if is_ours else output


class _NormLink(Link):
    role = Role.NORM

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        x = pending.input
        if not pending.is_untouched or x.dim() < 2 or not setting.takes(x):
            return False
        if is_too_small(setting, x):
            return False
        # For other layouts, torch's output would not have the input's strides.
        if x.is_contiguous():
            if x.stride() != _contiguous_strides(x.shape):
                return False
        elif x.dim() < 4 or not x.movedim(1, -1).is_contiguous():
            return False
        if modules._global_forward_hooks:
            announce_passing_over(callee)
        pending.norm = setting
        if self.is_anchor and x.is_cpu:  # On a GPU it would move as many bytes as torch's does.
            pending.activation = NAMED["identity"]
        return True


class _AddLink(Link):
    role = Role.ADD

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        x, other = pending.input, setting
        if visible or not (_suits_kernels(other) and _is_like(x, other)):
            return False
        if pending.norm is not None and not isinstance(pending.norm, BatchNorm):
            return False
        if pending.is_untouched and (dim := _bias_dim(x, other)) is not None:
            pending.bias, pending.bias_dim = other if other.dim() == 1 else other.flatten(), dim
        elif not self.takes_only_a_bias and self._fits(x, other):
            pending.residual = other
        else:
            return False
        pending.add = callee if self.position == 0 else lambda x, other: callee(other, x)
        return True


class _ActivationLink(Link):
    role = Role.ACTIVATION

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        if setting.name in LEARNED:
            is_usual = _parameters_fit(setting, pending.input)
        else:
            is_usual = isinstance(setting.a, _NUMBERS) and isinstance(setting.b, _NUMBERS)
        if not is_usual or pending.activation is not None:
            return False
        pending.activation, pending.callee, pending.overwrites = setting, callee, visible
        return True


class _SquareLink(Link):
    role = Role.SQUARE

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        is_square = isinstance(setting, _NUMBERS) and setting == 2
        if not is_square or pending.activation != NAMED["relu"] or pending.has_tail:
            return False
        pending.activation = NAMED["squared_relu"]
        return True


class _MultiplyLink(Link):
    role = Role.MULTIPLY

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        if not pending.takes_a_tail:
            return False
        if isinstance(setting, _NUMBERS):
            pending.gain *= setting
            return True
        sigmoid = setting if isinstance(setting, Pending) else None
        if sigmoid is not None and not sigmoid.is_lone_sigmoid:
            return False
        gate = setting if sigmoid is None else sigmoid.input
        if pending.gate is not None or not self._fits(pending.input, gate):
            return False
        pending.gate, pending.sigmoid_gate = gate, sigmoid is not None
        if sigmoid is not None:
            pending.gate_callee, pending.owns_gate = sigmoid.callee, sigmoid.owned
        return True


class _DropoutLink(Link):
    role = Role.DROPOUT

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        if self.is_anchor and (setting > 0 or pending.bias is not None):
            pending.activation, pending.overwrites = NAMED["identity"], visible
        if pending.takes_a_tail:
            pending.dropout = setting
        return pending.takes_a_tail

    def call_alone(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        step = read_step(self.role, callee, args[1:], kwargs)
        if step is None or step[0] == 0:
            return callee(*args, **kwargs)
        if not isinstance(callee, nn.Module):
            return dropout(*args, **kwargs)
        with OurMasks():
            return callee(*args)


class _SkipLink(Link):
    role = Role.SKIP

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        pending = args[self.position]
        if not (isinstance(pending, Pending) and pending.takes_a_tail):
            return None
        step = read_step(Role.ADD, callee, args[:1] if self.position else args[1:], kwargs)
        if step is None or (step[1] and self.position) or not self._fits(pending.input, step[0]):
            return None
        pending.skip = step[0]
        return pending


class _IdleLink(Link):
    role = Role.IDLE

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        if not isinstance(args[0], Pending):
            return None
        step = read_step(self.role, callee, args[1:], kwargs)
        step = step or read_step(Role.DROPOUT, callee, args[1:], kwargs)
        return args[0] if step is not None and step[0] == 0 else None


class _WholeLink(Link):
    role = Role.WHOLE

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        pending.whole, pending.callee = setting, callee
        return True


LINKS: dict[Role, type[Link]] = {kind.role: kind for kind in Link.__subclasses__()}


def _suits_kernels(value: Any) -> bool:
    return value is not None and native.is_eager(value) and value.dtype in _DTYPES


def _is_like(x: Tensor, other: Tensor) -> bool:
    return other.dtype == x.dtype and other.device == x.device


def _parameters_fit(learned: Activation, x: Tensor) -> bool:
    """In another dtype they would promote the original result, unless autocast casts them."""
    if not (isinstance(learned.a, Tensor) and _suits_kernels(learned.a)):
        return False
    is_cast = LEARNED[learned.name].autocast and torch.is_autocast_enabled(x.device.type)
    return bool(is_cast) or _is_like(x, learned.a)


def _bias_dim(x: Tensor, other: Tensor) -> int | None:
    """The one dimension that `other` runs along, if their sum would have `x`'s strides."""
    dims = [dim for dim in range(-other.dim(), 0) if other.size(dim) != 1]
    if len(dims) != 1 or other.dim() > x.dim() or other.shape == x.shape:
        return None
    is_channels_last = x.dim() > 3 and 1 not in x.shape and x.movedim(1, -1).is_contiguous()
    is_dense = is_channels_last or x.is_contiguous()
    return dims[0] if is_dense and other.size(dims[0]) == x.size(dims[0]) else None

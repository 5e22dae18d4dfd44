"""The run-time half of a site: each step of a chain is called through a `Link`.

A link looks at what it was really given. If the step can be deferred it returns a `Pending`;
otherwise it computes what was pending and makes the original call, in its original place. So a
new hook, a replaced module or an unexpected argument changes what is fused, never the result.

On a small layer each Python call here costs about 1% of the step, so there are few.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._prims_common import make_contiguous_strides_for
from torch.nn.modules import module as modules

from ..extension import native
from .operations import LAYERS, NORMS, Role, read_step
from .pending import Pending, force
from .watchers import announce_passing_over, is_private

_DTYPES = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))
_NUMBERS = (float, int)
_contiguous_strides = functools.lru_cache(1024)(make_contiguous_strides_for)
_NORM_DIMENSIONS = dict(zip(NORMS, ((2, 3), (4,), (5,)), strict=True))


@dataclass(frozen=True, kw_only=True)
class Link:
    role: ClassVar[Role]
    position: int = 0
    """Which argument is the chain's value."""
    is_last: bool = False
    exposed: bool = False
    """Code that may change tensors runs before the next step."""
    keeps_bias: bool = False
    """For a layer whose bias the next step could not take."""
    callee: Any = None
    """For operators and methods, whose source has no expression for it."""
    start: Callable[[Tensor, bool], Pending] = Pending

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.callee, *args, **kwargs)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        pending = self.absorb(callee, args, kwargs)
        if pending is None:
            return callee(*map(force, args), **kwargs)
        if self.is_last or pending.overwrites:
            return pending.force()
        if self.exposed and pending.borrows:
            return self.start(pending.force(), True)
        return pending

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        """None, with nothing changed, if the step cannot be part of the chain."""
        step = read_step(self.role, callee, args[:1] if self.position else args[1:], kwargs)
        if step is None or (isinstance(callee, nn.Module) and not is_private(callee)):
            return None
        setting, in_place = step
        if in_place and self.position != 0:
            return None
        value = args[self.position]
        pending = value if isinstance(value, Pending) else self._start_at(value)
        if pending is None:
            return None
        # Others can see a write to a tensor that the chain did not make.
        visible = in_place and not pending.owned and pending.is_untouched
        return pending if self._take(pending, callee, setting, visible) else None

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        raise NotImplementedError

    def _start_at(self, value: Any) -> Pending | None:
        return self.start(value, False) if _suits_kernels(value) else None

    def _fits(self, x: Tensor, other: Any) -> bool:
        """Whether torch's result would have `x`'s shape, dtype and strides."""
        if not (_suits_kernels(other) and _is_like(x, other) and other.shape == x.shape):
            return False
        return other.stride() == x.stride() or (self.position == 0 and 0 not in x.stride())


class _LayerLink(Link):
    role = Role.LAYER

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        kind = LAYERS.get(type(callee))
        if kind is None or not is_private(callee):
            return None
        x, attributes, own = args[0], callee.__dict__, callee._parameters
        is_shadowed = "weight" in attributes or "bias" in attributes
        if "weight" in own and "bias" in own and not is_shadowed:
            weight, bias = own["weight"], own["bias"]  # Module.__getattr__ is slow.
        else:
            weight, bias = callee.weight, callee.bias
        if x is None or not native.is_ordinary(x, weight, bias) or x.dtype not in _DTYPES:
            return None
        if modules._global_forward_hooks:
            announce_passing_over(callee)
        if bias is None or self.keeps_bias or bias.shape != (getattr(callee, kind.width),):
            return self.start(callee.forward(x), True)
        # A GEMM adds its bias for nothing. Moving it only spares the pass that sums its gradient.
        if type(callee) is nn.Linear and not (bias.requires_grad and torch.is_grad_enabled()):
            return self.start(callee.forward(x), True)
        pending = self.start(kind.without_bias(callee, x, weight), True)
        pending.bias, pending.bias_dim = bias, kind.bias_dim
        return pending


class _NormLink(Link):
    role = Role.NORM

    def absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        dimensions = _NORM_DIMENSIONS.get(type(callee))
        if dimensions is None or not is_private(callee):
            return None
        pending = args[0] if isinstance(args[0], Pending) else self._start_at(args[0])
        if pending is None or pending.bias is not None:
            return None
        x = pending.input
        if x.dim() not in dimensions:
            return None
        # For other layouts, torch's output would not have the input's strides.
        if x.is_contiguous():
            if x.stride() != _contiguous_strides(x.shape):
                return None
        elif x.dim() < 4 or not x.movedim(1, -1).is_contiguous():
            return None
        if modules._global_forward_hooks:
            announce_passing_over(callee)
        pending.norm = callee
        return pending


class _AddLink(Link):
    role = Role.ADD

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        if visible:
            return False
        x, other = pending.input, setting
        is_bias = _suits_kernels(other) and other.shape == x.shape[-1:] != x.shape
        if is_bias and pending.is_untouched and _is_like(x, other) and x.is_contiguous():
            pending.bias = other
        elif self._fits(x, other):
            pending.residual = other
        else:
            return False
        pending.add = callee if self.position == 0 else lambda x, other: callee(other, x)
        return True


class _ActivationLink(Link):
    role = Role.ACTIVATION

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        has_numbers = isinstance(setting.a, _NUMBERS) and isinstance(setting.b, _NUMBERS)
        if not has_numbers or pending.activation is not None:
            return False
        pending.activation, pending.callee, pending.overwrites = setting, callee, visible
        return True


class _MultiplyLink(Link):
    role = Role.MULTIPLY

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        if not pending.takes_a_tail or pending.clamp is not None:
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


class _ClampLink(Link):
    role = Role.CLAMP

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        low, high = setting
        has_numbers = isinstance(low, _NUMBERS) and isinstance(high, _NUMBERS)
        if not (pending.takes_a_tail and has_numbers and -low == high >= 0):
            return False
        pending.clamp = high
        return True


class _DropoutLink(Link):
    role = Role.DROPOUT

    def _take(self, pending: Pending, callee: Any, setting: Any, visible: bool) -> bool:
        if not (pending.takes_a_tail and isinstance(setting, _NUMBERS) and 0 <= setting <= 1):
            return False
        pending.dropout = setting
        return True


LINKS: dict[Role, type[Link]] = {kind.role: kind for kind in Link.__subclasses__()}


def _suits_kernels(value: Any) -> bool:
    return value is not None and native.is_ordinary(value) and value.dtype in _DTYPES


def _is_like(x: Tensor, other: Tensor) -> bool:
    return other.dtype == x.dtype and other.device == x.device

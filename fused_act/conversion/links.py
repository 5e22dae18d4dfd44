"""The run-time half of a site: each step of a chain is called through a `Link`.

A link looks at what it was really given. If the step can be deferred it returns a `Pending`;
otherwise it computes what was pending and makes the original call, in its original place. So a
new hook, a replaced module or an unexpected argument changes what is fused, never the result.
"""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import make_contiguous_strides_for

from ..extension import native
from .operations import LAYERS, NORMS, Role, read_step, role_of
from .pending import Pending, force
from .watchers import is_private, observers

# Below this many input elements, a site's own Python costs more than moving a bias saves.
FEWEST_FOR_A_BIAS = 1 << 16

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_contiguous_strides = functools.lru_cache(1024)(make_contiguous_strides_for)
_NORM_DIMENSIONS = dict(zip(NORMS, ((2, 3), (4,), (5,)), strict=True))


@dataclass(frozen=True)
class Link:
    role: Role
    _: KW_ONLY
    position: int = 0
    """Which argument is the chain's value."""
    is_last: bool = False
    exposed: bool = False
    """Code that may change tensors runs before the next step."""
    keeps_bias: bool = False
    """For a layer whose bias the next step could not take."""
    is_minor: bool = False
    """The site only takes a layer's bias into a module that is ours anyway."""
    callee: Any = None
    """For operators and methods, whose source has no expression for it."""

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        return self(self.callee, *args, **kwargs)

    def __call__(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_minor and type(args[0]) is Tensor and args[0].numel() < FEWEST_FOR_A_BIAS:
            return callee(*args, **kwargs)
        pending = None
        if role_of(callee) is self.role and (
            not isinstance(callee, nn.Module) or is_private(callee)
        ):
            pending = self._absorb(callee, args, kwargs)
        if pending is None:
            return callee(*map(force, args), **kwargs)
        if self.is_last or pending.overwrites:
            return pending.force()
        if self.exposed and pending.borrows:
            return self.start(pending.force(), owned=True)
        return pending

    def start(self, tensor: Tensor, owned: bool) -> Pending:
        return Pending(tensor, owned)

    def _absorb(self, callee: Any, args: Any, kwargs: dict[str, Any]) -> Pending | None:
        """None, with nothing changed, if the step cannot be part of the chain."""
        if self.role is Role.LAYER:
            return self._run_layer(callee, args[0])
        value, others = args[self.position], args[1:] if self.position == 0 else args[:1]
        if isinstance(value, Pending):
            pending = value
        elif _suits_kernels(value):
            pending = self.start(value, owned=False)
        else:
            return None

        if self.role is Role.NORM:
            return _absorb_norm(pending, callee)
        step = read_step(callee, others, kwargs)
        if step is None:
            return None
        setting, in_place = step
        if in_place and self.position != 0:
            return None
        # Others can see a write to a tensor that the chain did not make.
        visible = in_place and pending.is_untouched and not pending.owned
        if self.role is Role.ACTIVATION:
            if (
                not (_is_number(setting.a) and _is_number(setting.b))
                or pending.activation is not None
            ):
                return None
            pending.activation = setting
            pending.module = callee if isinstance(callee, nn.Module) else None
            pending.overwrites = visible
            return pending
        if self.role is Role.ADD:
            if visible or not self._absorb_residual(pending, setting):
                return None
            pending.add = callee if self.position == 0 else lambda x, other: callee(other, x)
            return pending
        if pending.activation is None or pending.norm is not None:
            return None
        return pending if _TAIL[self.role](self, pending, setting) else None

    def _run_layer(self, layer: Any, x: Any) -> Pending | None:
        weight, bias = layer.weight, layer.bias
        if x is None or not native.is_ordinary(x, weight, bias) or x.dtype not in _DTYPES:
            return None
        for observer in observers():
            observer.passed_over(layer)
        width = layer.out_features if type(layer) is nn.Linear else layer.out_channels
        if bias is None or self.keeps_bias or bias.shape != (width,):
            return self.start(layer.forward(x), owned=True)
        without_bias, dim = LAYERS[type(layer)]
        pending = self.start(without_bias(layer, x, weight), owned=True)
        pending.bias, pending.bias_dim = bias, dim
        return pending

    def _absorb_residual(self, pending: Pending, other: Any) -> bool:
        x = pending.input
        is_bias = _suits_kernels(other) and other.shape == x.shape[-1:] != x.shape
        if is_bias and pending.is_untouched and _is_like(x, other) and x.is_contiguous():
            pending.bias = other
            return True
        if not self._fits(x, other):
            return False
        pending.residual = other
        return True

    def _absorb_factor(self, pending: Pending, other: Any) -> bool:
        if pending.clamp is not None:
            return False
        if _is_number(other):
            pending.gain *= other
            return True
        sigmoid = other if isinstance(other, Pending) else None
        if sigmoid is not None:
            if (
                sigmoid.activation is None
                or sigmoid.activation.name != "sigmoid"
                or sigmoid.has_tail
            ):
                return False
            if sigmoid.bias is not None or sigmoid.residual is not None or sigmoid.norm is not None:
                return False
            other = sigmoid.input
        if pending.gate is not None or not self._fits(pending.input, other):
            return False
        pending.gate, pending.sigmoid_gate = other, sigmoid is not None
        if sigmoid is not None:
            pending.gate_module, pending.owns_gate = sigmoid.module, sigmoid.owned
        return True

    def _absorb_clamp(self, pending: Pending, limits: Any) -> bool:
        low, high = limits
        if not (_is_number(low) and _is_number(high) and -low == high >= 0):
            return False
        pending.clamp = high
        return True

    def _absorb_dropout(self, pending: Pending, p: Any) -> bool:
        if not (_is_number(p) and 0 <= p <= 1):
            return False
        pending.dropout = p
        return True

    def _fits(self, x: Tensor, other: Any) -> bool:
        """Whether torch's result would have `x`'s shape, dtype and strides."""
        if not (_suits_kernels(other) and _is_like(x, other) and other.shape == x.shape):
            return False
        return other.stride() == x.stride() or (self.position == 0 and 0 not in x.stride())


_TAIL: dict[Role, Callable[[Link, Pending, Any], bool]] = {
    Role.MULTIPLY: Link._absorb_factor,
    Role.CLAMP: Link._absorb_clamp,
    Role.DROPOUT: Link._absorb_dropout,
}


def _absorb_norm(pending: Pending, norm: Any) -> Pending | None:
    x = pending.input
    if x.dim() not in _NORM_DIMENSIONS[type(norm)] or pending.bias is not None:
        return None
    # For other layouts, torch's output would not have the input's strides.
    if x.is_contiguous():
        if x.stride() != _contiguous_strides(x.shape):
            return None
    elif x.dim() < 4 or not x.movedim(1, -1).is_contiguous():
        return None
    for observer in observers():
        observer.passed_over(norm)
    pending.norm = norm
    return pending


def _suits_kernels(value: Any) -> bool:
    return value is not None and native.is_ordinary(value) and value.dtype in _DTYPES


def _is_like(x: Tensor, other: Tensor) -> bool:
    return other.dtype == x.dtype and other.device == x.device


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))

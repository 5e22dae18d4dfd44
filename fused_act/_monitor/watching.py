"""Watches a model's activations through global hooks, so that the model itself is not changed."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from .. import nn as fused_nn
from .. import stylegan
from .._core.activations import Activation, of_module, resolve
from .._core.chain import Chain
from ..conversion.runtime.watchers import Observer
from . import fused
from .plot import plot
from .progress import Progress
from .report import Report, diagnose
from .statistics import Statistics

_CHANNELS_FIRST = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.GroupNorm,
    fused_nn.BatchNormAct,
)
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)


class _Call(NamedTuple):
    """An activation that has been announced, and whose output is still to come."""

    row: Statistics
    unit_dim: int
    samples_output: bool
    samples_gradient: bool
    has_tail: bool
    tail_slope: Tensor | None = None


class Monitor(Observer):
    def __init__(
        self, model: nn.Module, every: int, unit_dim: int | Mapping[str, int] | None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if not isinstance(every, int) or every < 1:
            raise ValueError(f"every must be a positive integer, got {every!r}")
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._modules = list(model.modules())
        if isinstance(unit_dim, Mapping) and (unknown := set(unit_dim) - set(self._paths.values())):
            raise ValueError(f"unit_dim names modules that the model lacks: {sorted(unknown)}")
        self._every = every
        self._unit_dim = unit_dim
        self._rows: dict[str, Statistics] = {}
        self._progress = Progress()
        self._handles: list[Any] = []

    def __enter__(self) -> "Monitor":
        if self._handles:
            raise RuntimeError("this monitor is already on")
        self._progress = Progress()
        self._handles = [
            modules.register_module_forward_pre_hook(self._enter_module),
            modules.register_module_forward_hook(self, with_kwargs=True, always_call=True),
        ]
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            handle.remove()
            modules._global_forward_hooks_with_kwargs.pop(handle.id, None)  # torch leaves it.
        self._handles = []

    def report(self) -> Report:
        """Covers every call since the monitor was made or reset. It waits for the device."""
        return diagnose(self._rows)

    def reset(self) -> None:
        """Starts a new window."""
        self._rows = {}

    def plot(self, path: str | PathLike[str] | None = None) -> Any:
        """Draws gradient size and dead and saturated shares by depth; returns the figure."""
        return plot(self.report(), path)

    def _watches(self, module: nn.Module) -> bool:
        """Not under a compiler or a tracer, and not while a checkpoint is recomputed."""
        if torch.compiler.is_compiling() or id(module) not in self._paths:
            return False
        is_traced = torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0
        return not is_traced and torch._C._current_graph_task_id() == -1

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if self._watches(module):
            if module is self._modules[0] and self._progress.depth == 0:
                self._progress.start_pass()
            elif self._progress.depth == 0:
                self._progress.note_outer_call(module, self._paths)
            self._progress.depth += 1
            if isinstance(module, fused_nn.BiasAct) and module.dropout and not module.bias.is_meta:
                self._progress.random_state = fused.generator_of(module.bias.device).get_state()

    def __call__(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """The forward hook. After an exception, torch leaves out the keywords."""
        if not self._watches(module):
            return
        self._progress.depth = max(self._progress.depth - 1, 0)
        self.passed_over(module)
        if len(rest) == 2 and type(rest[1]) is Tensor:
            kwargs, output = rest
            if found := _activation_in(module, args, kwargs, output):
                self.after_fused(self._announce(module, *found), output)
        self._progress.random_state = None

    def passed_over(self, layer: nn.Module) -> None:
        if isinstance(layer, _CHANNELS_FIRST + _FEATURES_LAST):
            self._progress.last_layer = layer

    def before_fused(
        self, module: nn.Module, activation: Activation, input: Tensor, chain: Chain
    ) -> _Call | None:
        if not self._watches(module):
            return None
        if self._progress.depth == 0:
            self._progress.note_outer_call(module, self._paths)
        return self._announce(module, activation, input, chain)

    def _announce(
        self, module: nn.Module, activation: Activation, input: Tensor, chain: Chain
    ) -> _Call | None:
        if input.numel() == 0 or not _is_plain(input):
            return None
        path = self._paths[id(module)]
        self._progress.calls[path] += 1
        site = self._progress.calls[path]
        name = (path or type(module).__name__) + (f"#{site}" if site > 1 else "")
        if name not in self._rows:
            self._rows[name] = Statistics(activation)
        row = self._rows[name]
        call = _Call(
            row,
            self._choose_unit_dim(path, input, chain),
            samples_output=row.calls % self._every == 0,
            samples_gradient=torch.is_grad_enabled() and row.calls_until_gradient <= 0,
            has_tail=not fused.tail_of(chain).is_empty,
        )
        row.calls += 1
        row.calls_until_gradient -= torch.is_grad_enabled()
        is_needed = (
            call.samples_output or call.samples_gradient or row.curve.fires_above is not None
        )
        if not (call.has_tail and is_needed):
            return call
        activated = fused.activation_output(activation, input, chain)
        _measure(call, activated)
        if not call.samples_gradient:
            return call
        return call._replace(
            tail_slope=fused.tail_slope(activated, chain, self._progress.random_state)
        )

    def after_fused(self, token: _Call | None, output: Tensor) -> None:
        if token is None:
            return
        if not token.has_tail:
            _measure(token, output.detach())

        def note_gradient(grad: Tensor | None) -> None:
            if self._handles and grad is not None and _is_plain(grad):
                token.row.calls_until_gradient = self._every - 1
                slope = token.tail_slope
                token.row.add_gradient(grad.detach() if slope is None else grad.detach() * slope)

        if token.samples_gradient and output.requires_grad:
            output.register_hook(note_gradient)

    def _choose_unit_dim(self, path: str, input: Tensor, chain: Chain) -> int:
        chosen = self._unit_dim.get(path) if isinstance(self._unit_dim, Mapping) else self._unit_dim
        dims, layer = max(input.dim(), 1), self._progress.last_layer
        if chosen is not None:
            if not -dims <= chosen < dims:
                raise IndexError(
                    f"unit_dim {chosen} is out of range for {path}, of {dims} dimensions"
                )
            return chosen
        if chain.bias is not None:
            return chain.bias_dim
        if (
            isinstance(layer, nn.modules.conv._ConvNd)
            and dims > 2
            and dims == len(layer.kernel_size) + 1
        ):
            return 0
        if dims <= 2 or isinstance(layer, _FEATURES_LAST):
            return -1
        return 1 if dims > 3 or layer is not None else -1


def _measure(call: _Call, output: Tensor) -> None:
    with torch.autocast(output.device.type, enabled=False):
        call.row.add_firing(output, call.unit_dim)
        if call.samples_output:
            call.row.add_saturation(output)


def _is_plain(tensor: Tensor) -> bool:
    """Statistics of a tensor from inside a function transform could not outlive it."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_strided and tensor.is_floating_point() and not is_wrapped


def _activation_in(
    module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor
) -> tuple[Activation, Tensor, Chain] | None:
    """With its input and chain. Where the chain ends at the activation, only the output is read."""
    if isinstance(module, (fused_nn.BiasAct, stylegan.FusedLeakyReLU)):
        return module.formula(*args, **kwargs)
    if isinstance(module, fused_nn.BatchNormAct):
        return resolve(module.activation), output, Chain()
    activation = of_module(module)
    return (activation, output, Chain()) if activation and activation.name != "identity" else None


def monitor(
    model: nn.Module, *, every: int = 10, unit_dim: int | Mapping[str, int] | None = None
) -> Monitor:
    """A context manager that watches the model's activation modules, and changes no result.

    Firing is tracked on every call; saturation and gradients on the first and then one in `every`.
    `unit_dim` is the dimension of the features or channels, for all modules or by path.
    """
    return Monitor(model, every, unit_dim)

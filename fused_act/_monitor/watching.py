"""Watches a model's activations through global hooks, so that the model itself is not changed."""

import itertools
from collections.abc import Mapping
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from .. import nn as fused_nn
from .. import stylegan
from .._core import internals
from .._core.activation import Activation
from .._core.chain import Chain
from .._core.observers import Observer
from .._core.records import RECORDS
from .._core.spellings import of_module, resolve
from ..conversion.operations import ANCHORS, operation_of
from . import fused
from .functions import FunctionWatcher, is_disturbed_by_a_mode
from .plot import plot
from .progress import Progress
from .report import Report
from .statistics import Statistics
from .verdicts import EXPLODING_RATIO, EXPLODING_RESULT_RATIO, RESULT, diagnose

_WITH_A_NORM = (fused_nn.BatchNormAct, fused_nn.GroupNormAct)
_WITH_A_CHAIN = (fused_nn.BiasAct, stylegan.FusedLeakyReLU)
_CHANNELS_FIRST = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.GroupNorm,
    *_WITH_A_NORM,
)
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)
_ALONE = Chain()


class _Call(NamedTuple):
    """An activation that has been announced, and whose output is still to come."""

    row: Statistics
    step: int
    unit_dim: int
    samples_output: bool
    samples_gradient: bool
    has_tail: bool
    tail_derivative: Tensor | None = None


class Monitor(Observer):
    """What `fused_act.monitor` returns. It watches while its `with` block runs."""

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
        self._steps = itertools.count()
        self._input_scale: Any = None
        self._rows: dict[str, Statistics] = {}
        self._progress = Progress()
        self._functions = FunctionWatcher(self._after_function)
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
        internals.remove_function_mode(self._functions)  # An interrupt skips the forward hooks.
        for handle in self._handles:
            handle.remove()
            modules._global_forward_hooks_with_kwargs.pop(handle.id, None)  # torch leaves it.
        self._handles = []

    def report(self) -> Report:
        """Describes the last 30 to 40 steps. It waits for the device."""
        return diagnose(self._rows)

    def reset(self) -> None:
        """Forgets all that it has seen. The steps go on counting."""
        self._rows = {}

    def plot(self, path: str | PathLike[str] | None = None) -> Any:
        """Draws the report by depth, and its history by step. Returns matplotlib's figure.

        Args:
            path: where to save it, if anywhere.
        """
        return plot(self.report(), self._rows, path)

    def _is_live(self) -> bool:
        """Not under a compiler or a tracer, and not while a checkpoint is recomputed."""
        if torch.compiler.is_compiling() or internals.is_jit_tracing():
            return False
        return not (internals.dispatch_mode_count() or internals.is_in_backward())

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if not self._is_live() or id(module) not in self._paths:
            return
        progress = self._progress
        running = progress.modules
        if not running:
            self._note_outer_call(module, args)
        was_watching = bool(running) and running[-1][1]
        watches = (was_watching or not running) and not is_disturbed_by_a_mode(module)
        running.append((module, watches))
        self._switch_functions(was_watching, watches)
        if isinstance(module, fused_nn.BiasAct) and module.dropout and not module.bias.is_meta:
            progress.random_state = fused.generator_of(module.bias.device).get_state()

    def _switch_functions(self, was_on: bool, is_on: bool) -> None:
        if is_on and not was_on:
            self._functions.__enter__()
        elif was_on and not is_on:
            internals.remove_function_mode(self._functions)

    def _note_outer_call(self, module: nn.Module, args: Any) -> None:
        if module is self._modules[0]:
            self._progress.forget_places()
        elif not self._progress.starts_a_pass(module, self._paths):
            return
        self._progress.start_pass(next(self._steps))
        if self._input_scale is None:
            first = _first_tensor(args)
            self._input_scale = (
                1.0
                if first is None
                else first.detach().abs().max().float().nan_to_num(1, 1).clamp(min=1)
            )

    def __call__(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """The forward hook. After an exception, torch leaves out the keywords."""
        if not self._is_live():
            return
        progress = self._progress
        running = progress.modules
        if not running or running[-1][0] is not module:
            return
        _, was_watching = running.pop()
        self._switch_functions(was_watching, bool(running) and running[-1][1])
        progress.is_announced = False
        self.passed_over(module)
        if len(rest) == 2:
            with internals.torch_function_off():
                self._after_module(module, args, *rest)
        progress.random_state = None

    def _after_module(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        if (
            type(output) is Tensor
            and _is_activation(module)
            and not self._is_inside_an_activation()
        ):
            if isinstance(module, _WITH_A_CHAIN):
                formula = module.formula(*args, **kwargs)
            else:
                found = (
                    resolve(module.activation)
                    if isinstance(module, _WITH_A_NORM)
                    else of_module(module)
                )
                formula = (found, output, _ALONE)
            self._finish(self._announce(module, *formula), output)
        if module is self._modules[0] and (result := _first_tensor(output)) is not None:
            self._finish(self._start_call(RESULT, "", None, 0, _ALONE), result)

    def _after_function(self, activation: Activation, output: Tensor) -> None:
        if not self._progress.is_announced:
            self.after_fused(self.before_fused(None, activation, output, _ALONE), output)

    def _is_inside_an_activation(self) -> bool:
        running = self._progress.modules
        return bool(running) and _is_activation(running[-1][0])

    def passed_over(self, layer: nn.Module) -> None:
        if isinstance(layer, _CHANNELS_FIRST + _FEATURES_LAST):
            self._progress.last_layer = layer

    def before_fused(
        self, callee: Any, activation: Activation, input: Tensor, chain: Chain
    ) -> _Call | None:
        progress, is_module = self._progress, isinstance(callee, nn.Module)
        if not self._is_live() or self._is_inside_an_activation() or not isinstance(input, Tensor):
            return None
        if not (id(callee) in self._paths if is_module else progress.modules):
            return None
        if activation.name == "identity" and not is_module:
            return None
        if not progress.modules:
            self._note_outer_call(callee, input)
        with internals.torch_function_off():
            known = None if activation.name == "identity" else activation
            call = self._announce(callee if is_module else None, known, input, chain)
        progress.is_announced = call is not None
        return call

    def after_fused(self, token: _Call | None, output: Tensor) -> None:
        if token is not None:
            self._progress.is_announced = False
            with internals.torch_function_off():
                self._finish(token, output)

    def _announce(
        self, module: nn.Module | None, activation: Activation | None, input: Tensor, chain: Chain
    ) -> _Call | None:
        """Without a module, it is a function. Without an activation, it is a softmax or a GLU."""
        if not _is_plain(input):
            return None
        progress = self._progress
        path = self._paths[id(progress.modules[-1][0] if module is None else module)]
        label = activation.name if activation else type(module).__name__.lower()
        if module is None:
            name = f"{path}.{RECORDS[label].function}()".lstrip(".")
        else:
            name = path or type(module).__name__
        progress.calls[name] += 1
        name += f"#{progress.calls[name]}" * (progress.calls[name] > 1)
        call = self._start_call(
            name, label, activation, self._choose_unit_dim(path, input, chain), chain
        )
        if not (activation and call.has_tail):
            return call
        activated = fused.activation_output(activation, input, chain)
        _measure(call, activated)
        if not call.samples_gradient:
            return call
        return call._replace(
            tail_derivative=fused.tail_derivative(activated, chain, progress.random_state)
        )

    def _start_call(
        self, name: str, label: str, activation: Activation | None, unit_dim: int, chain: Chain
    ) -> _Call:
        if name not in self._rows:
            ratio = EXPLODING_RATIO if activation else EXPLODING_RESULT_RATIO
            constants = activation and Activation(
                activation.name,
                *(0.0 if isinstance(each, Tensor) else each for each in activation[1:]),
            )
            self._rows[name] = Statistics(label, constants, ratio * self._input_scale)
        row, records = self._rows[name], torch.is_grad_enabled()
        samples = row.calls % self._every == 0, records and row.calls_until_gradient <= 0
        row.calls += 1
        row.calls_until_gradient -= records
        has_tail = chain is not _ALONE and not chain._replace(bias=None, residual=None).is_empty
        return _Call(row, self._progress.step, unit_dim, *samples, has_tail)

    def _finish(self, call: _Call | None, output: Tensor) -> None:
        if call is None:
            return
        if not call.has_tail:
            _measure(call, output.detach())

        def note_gradient(grad: Tensor | None) -> None:
            if self._handles and grad is not None and _is_plain(grad):
                if call.samples_gradient:
                    call.row.calls_until_gradient = self._every - 1
                with internals.autocast_off():
                    call.row.add_gradient(
                        grad.detach(), call.step, call.tail_derivative, call.samples_gradient
                    )

        if output.grad_fn is not None:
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
        if chain.bias is not None or chain.bias_dim != -1:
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
    with internals.autocast_off():
        call.row.add_output(output, call.unit_dim, call.step, call.samples_output)


def _is_activation(module: nn.Module) -> bool:
    operation = operation_of(module)
    return (
        operation.role in ANCHORS if operation else isinstance(module, _WITH_A_NORM + _WITH_A_CHAIN)
    )


def _is_plain(tensor: Tensor) -> bool:
    """Statistics of a tensor from inside a function transform could not outlive it."""
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_usual = type(tensor) in (Tensor, nn.Parameter) and is_strided and tensor.is_floating_point()
    return is_usual and tensor.numel() > 0 and not internals.is_transformed(tensor)


def _first_tensor(values: Any) -> Tensor | None:
    leaves = internals.tree_leaves(values)
    return next((each for each in leaves if isinstance(each, Tensor) and _is_plain(each)), None)


def monitor(
    model: nn.Module, *, every: int = 10, unit_dim: int | Mapping[str, int] | None = None
) -> Monitor:
    """A context manager that watches the model's activations, and changes no result.

    Args:
        model: any module, converted or not.
        every: firing and non-finite values are tracked on every step. Saturation and the size of
            gradients are sampled on the first, and then on one in this many.
        unit_dim: the dimension of the features or channels, for all modules or by path.
    """
    return Monitor(model, every, unit_dim)

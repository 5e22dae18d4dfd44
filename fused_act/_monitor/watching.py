"""Watches a model's activations through global hooks, so that the model itself is not changed."""

import itertools
import sys
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules

from .. import nn as fused_nn
from .. import stylegan
from .._core import internals
from .._core.activation import Activation
from .._core.chain import Chain
from .._core.hooks import is_disturbed_by_a_mode
from .._core.observers import Observer
from .._core.records import RECORDS
from .._core.spellings import of_module, resolve
from ..conversion.operations import ANCHORS, operation_of
from . import fused
from .functions import FunctionWatcher
from .plot import plot
from .progress import CHANNELS_FIRST, FEATURES_LAST, Progress, Running
from .recording import Call, Recorder
from .report import Report
from .verdicts import diagnose

_WITH_A_NORM = (fused_nn.BatchNormAct, fused_nn.GroupNormAct)
_WITH_A_CHAIN = (fused_nn.BiasAct, stylegan.FusedLeakyReLU)
_LAYERS = CHANNELS_FIRST + FEATURES_LAST
_ALONE = Chain()
# These call no activation themselves. They are most of a model's modules, so they get a short cut.
_INERT = frozenset(
    (
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.Dropout, nn.Identity),
        *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm),
        nn.Sequential,
    )
)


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
        self._activations = {id(each) for each in self._modules if _is_activation(each)}
        self._inert = {id(each) for each in self._modules[1:] if type(each) in _INERT}
        self._steps = itertools.count()
        self._recorder = Recorder(every, unit_dim)
        self._progress = Progress()
        self._functions = FunctionWatcher(self._after_function)
        self._handles: list[Any] = []

    def __enter__(self) -> "Monitor":
        if self._handles:
            raise RuntimeError("this monitor is already on")
        self._progress, self._recorder.is_on = Progress(), True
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
        self._handles, self._progress, self._recorder.is_on = [], Progress(), False

    def report(self) -> Report:
        """Describes the last 30 to 40 steps. It waits for the device."""
        return diagnose(self._recorder.rows)

    def reset(self) -> None:
        """Forgets all that it has seen. The steps go on counting."""
        self._recorder.rows = {}

    def plot(self, path: str | PathLike[str] | None = None) -> Any:
        """Draws the report by depth, and its history by step. Returns matplotlib's figure.

        Args:
            path: where to save it, if anywhere.
        """
        return plot(self.report(), self._recorder.rows, path)

    def _is_live(self) -> bool:
        """Not under a compiler or a tracer, and not while a checkpoint is recomputed."""
        if torch.compiler.is_compiling() or internals.is_jit_tracing():
            return False
        return not (internals.has_tracing_mode() or internals.is_in_backward())

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if is_dynamo_compiling() or id(module) not in self._paths:
            return
        progress = self._progress
        if (progress.modules and id(module) in self._inert) or not self._is_live():
            return
        if (outer := progress.running()) is None:
            self._note_outer_call(module, args)
        watches = outer is None or outer.watches_functions
        watches = (
            watches and id(module) not in self._activations and not is_disturbed_by_a_mode(module)
        )
        # That frame is `Module._call_impl`, which outlives both hooks.
        progress.modules.append(Running(module, watches, sys._getframe(2)))
        self._watch_functions(watches)
        if isinstance(module, fused_nn.BiasAct) and module.dropout and not module.bias.is_meta:
            progress.random_state = fused.generator_of(module.bias.device).get_state()

    def _watch_functions(self, is_on: bool) -> None:
        if is_on and not self._progress.watches_functions:
            self._functions.__enter__()
        elif self._progress.watches_functions and not is_on:
            internals.remove_function_mode(self._functions)
        self._progress.watches_functions = is_on

    def _note_outer_call(self, module: nn.Module, args: Any) -> None:
        if module is self._modules[0]:
            self._progress.forget_places()
        elif not self._progress.starts_a_pass(module, self._paths):
            return
        self._progress.start_pass(next(self._steps))
        with internals.torch_dispatch_off():
            self._recorder.note_input(args)

    def __call__(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """The forward hook. After an exception, torch leaves out the keywords."""
        if is_dynamo_compiling():
            return
        progress = self._progress
        if id(module) in self._inert:
            self.passed_over(module)
            if not progress.modules or progress.modules[-1].module is not module:
                return
        if (
            not self._is_live()
            or (innermost := progress.running()) is None
            or innermost.module is not module
        ):
            return
        progress.modules.pop()
        self._watch_functions(bool(progress.modules) and progress.modules[-1].watches_functions)
        progress.is_announced = False
        self.passed_over(module)
        if len(rest) == 2 and (id(module) in self._activations or module is self._modules[0]):
            with internals.torch_function_off(), internals.torch_dispatch_off():
                self._after_module(module, args, *rest)
        progress.random_state = None

    def _after_module(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        if (
            type(output) is Tensor
            and id(module) in self._activations
            and not self._is_inside_an_activation()
        ):
            if isinstance(module, _WITH_A_CHAIN):
                call = self._announce(module, *module.formula(*args, **kwargs))
            elif isinstance(module, _WITH_A_NORM):
                call = self._announce(module, resolve(module.activation), output, None)
            else:
                call = self._announce(module, of_module(module), *_operands(args, output))
            self._recorder.finish(call, output)
        if module is self._modules[0]:
            self._recorder.note_result(output, self._progress.step)

    def _after_function(self, activation: Activation, args: Any, output: Tensor) -> None:
        if not self._progress.is_announced:
            self.after_fused(self.before_fused(None, activation, *_operands(args, output)), output)

    def _is_inside_an_activation(self) -> bool:
        innermost = self._progress.running()
        return innermost is not None and id(innermost.module) in self._activations

    def passed_over(self, layer: nn.Module) -> None:
        if isinstance(layer, _LAYERS):
            self._progress.last_layer = layer

    def before_fused(
        self, callee: Any, activation: Activation, input: Tensor, chain: Chain | None
    ) -> Call | None:
        progress, is_module = self._progress, isinstance(callee, nn.Module)
        if not self._is_live() or self._is_inside_an_activation() or not isinstance(input, Tensor):
            return None
        if not (id(callee) in self._paths if is_module else progress.modules):
            return None
        if activation.name == "identity" and not is_module:
            return None
        if not progress.modules:
            self._note_outer_call(callee, input)
        with internals.torch_function_off(), internals.torch_dispatch_off():
            known = None if activation.name == "identity" else activation
            call = self._announce(callee if is_module else None, known, input, chain)
        progress.is_announced = call is not None
        return call

    def after_fused(self, token: Call | None, output: Tensor) -> None:
        if token is not None:
            self._progress.is_announced = False
            with internals.torch_function_off(), internals.torch_dispatch_off():
                self._recorder.finish(token, output)

    def _announce(
        self,
        module: nn.Module | None,
        activation: Activation | None,
        input: Tensor,
        chain: Chain | None,
    ) -> Call | None:
        """Without a module, it is a function that the running module calls."""
        path = self._paths[id(self._progress.modules[-1].module if module is None else module)]
        label = activation.name if activation else type(module).__name__.lower()
        if module is None:
            name = f"{path}.{RECORDS[label].function}()".lstrip(".")
        else:
            name = path or type(module).__name__
        return self._recorder.announce(
            self._progress, (path, name, label), activation, input, chain
        )


def _operands(args: Any, output: Tensor) -> tuple[Tensor, Chain | None]:
    """Of a call that is over. In place, its input is gone."""
    is_intact = args and args[0] is not output and getattr(args[0], "shape", None) == output.shape
    return (args[0], _ALONE) if is_intact else (output, None)


def _is_activation(module: nn.Module) -> bool:
    operation = operation_of(module)
    return (
        operation.role in ANCHORS if operation else isinstance(module, _WITH_A_NORM + _WITH_A_CHAIN)
    )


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

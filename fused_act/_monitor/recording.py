"""Gives each call of an activation its row, and feeds that the call's output and gradient."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import internals
from .._core.activation import Activation
from .._core.chain import Chain
from .._core.records import LEARNED
from .._torch import reference
from . import fused
from .progress import FEATURES_LAST, Progress
from .statistics import Statistics
from .verdicts import EXPLODING_RATIO, EXPLODING_RESULT_RATIO, RESULT


class Call(NamedTuple):
    """An activation that has been announced, and whose output is still to come."""

    row: Statistics
    step: int
    unit_dim: int
    samples_output: bool
    samples_gradient: bool
    has_tail: bool
    tail_derivative: Tensor | None = None


class Recorder:
    def __init__(self, every: int, unit_dim: int | Mapping[str, int] | None) -> None:
        self.rows: dict[str, Statistics] = {}
        self.is_on = False
        self._every, self._unit_dim = every, unit_dim
        self._input_scale: Any = None
        self._latest: tuple[Statistics, weakref.ref[Tensor]] | None = None

    def note_input(self, args: Any) -> None:
        """Large outputs are no explosion if the model's first input was as large."""
        if self._input_scale is None:
            first = first_tensor(args)
            peak = None if first is None else first.detach().abs().max().float()
            self._input_scale = 1.0 if peak is None else peak.nan_to_num(1, 1).clamp(min=1)

    def note_result(self, result: Any, step: int) -> None:
        if (tensor := first_tensor(result)) is not None:
            row, output = (self._latest[0], self._latest[1]()) if self._latest else (None, None)
            if row and output is not None and (output is tensor or output is tensor._base):
                row.is_prediction = True
            self.finish(self._start(RESULT, "", None, step, 0, False), tensor)

    def announce(
        self,
        progress: Progress,
        names: tuple[str, str, str],
        activation: Activation | None,
        input: Tensor,
        chain: Chain | None,
    ) -> Call | None:
        """`names` are the module's path, the row's name and its label. Without an activation, this
        is a softmax or a GLU. Without a chain, `input` only has the right shape."""
        if not is_plain(input):
            return None
        path, name, label = names
        progress.calls[name] += 1
        name += f"#{progress.calls[name]}" * (progress.calls[name] > 1)
        unit_dim = self._choose_unit_dim(progress, path, input, chain or Chain())
        has_tail = chain is not None and not chain._replace(bias=None, residual=None).is_empty
        call = self._start(name, label, activation, progress.step, unit_dim, has_tail)
        if activation is None or chain is None:
            return call
        if call.samples_output:
            with torch.no_grad():
                is_bare = chain.bias is None and chain.residual is None
                z = (
                    input.detach()
                    if is_bare
                    else reference.pre_activation(input, chain, input.dtype)
                )
                call.row.add_input(z, unit_dim, call.step)
        if not has_tail:
            return call
        activated = fused.activation_output(activation, input, chain)
        _measure(call, activated)
        if not call.samples_gradient:
            return call
        return call._replace(
            tail_derivative=fused.tail_derivative(activated, chain, progress.random_state)
        )

    def _start(
        self,
        name: str,
        label: str,
        activation: Activation | None,
        step: int,
        unit_dim: int,
        has_tail: bool,
    ) -> Call:
        if name not in self.rows:
            ratio = EXPLODING_RATIO if activation else EXPLODING_RESULT_RATIO
            is_learned = activation is not None and activation.name in LEARNED
            constants = Activation(label) if is_learned else activation
            self.rows[name] = Statistics(label, constants, ratio * self._input_scale)
        row, records = self.rows[name], torch.is_grad_enabled()
        samples = row.calls % self._every == 0, records and row.calls_until_gradient <= 0
        row.calls += 1
        row.calls_until_gradient -= records
        return Call(row, step, unit_dim, *samples, has_tail)

    def finish(self, call: Call | None, output: Tensor) -> None:
        if call is None:
            return
        self._latest = call.row, weakref.ref(output)
        if not call.has_tail:
            _measure(call, output.detach())

        def note_gradient(grad: Tensor | None) -> None:
            if self.is_on and grad is not None and is_plain(grad):
                if call.samples_gradient:
                    call.row.calls_until_gradient = self._every - 1
                with internals.autocast_off(), internals.torch_dispatch_off():
                    call.row.add_gradient(
                        grad.detach(), call.step, call.tail_derivative, call.samples_gradient
                    )

        if output.grad_fn is not None:
            output.register_hook(note_gradient)

    def _choose_unit_dim(self, progress: Progress, path: str, input: Tensor, chain: Chain) -> int:
        chosen = self._unit_dim.get(path) if isinstance(self._unit_dim, Mapping) else self._unit_dim
        dims, layer = max(input.dim(), 1), progress.last_layer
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
        if dims <= 2 or isinstance(layer, FEATURES_LAST):
            return -1
        return 1 if dims > 3 or layer is not None else -1


def _measure(call: Call, output: Tensor) -> None:
    with internals.autocast_off():
        call.row.add_output(output, call.unit_dim, call.step, call.samples_output)


def is_plain(tensor: Tensor) -> bool:
    """Statistics of a tensor from inside a function transform could not outlive it."""
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_usual = type(tensor) in (Tensor, nn.Parameter) and is_strided and tensor.is_floating_point()
    return is_usual and tensor.numel() > 0 and not internals.is_transformed(tensor)


def first_tensor(values: Any) -> Tensor | None:
    leaves = internals.tree_leaves(values)
    return next((each for each in leaves if isinstance(each, Tensor) and is_plain(each)), None)

"""The saved-tensor hook of one forward call."""

import sys
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._core import internals
from .._core.extension import native
from .callers import Caller, caller_at
from .compaction import Compactor, compactor
from .recipes import OUR_NODES, NoRecipe, Search, recall, remember
from .rules import NORMS, RULES
from .shapes import blank_like, is_saved_for_its_shape, may_be_saving_a_blank
from .values import NormOperand, Packed, Recipe, Value, View, has_the_same_bits, is_dense, is_plain

# A smaller tensor is not worth a recipe's Python.
FEWEST_ELEMENTS = 1 << 11


@dataclass
class Checks:
    """Which recipes have been compared with the tensors that they stand for.

    The graph does not show a write through `.data`, and a device's kernel may not repeat itself.
    """

    passed: set[tuple[int, Hashable]] = field(default_factory=set)
    """By the tensor's position among those that a call saves, and the kind of recipe."""
    failed: set[Hashable] = field(default_factory=set)
    is_watched: bool = False
    """Whether a whole call has run under an `ExposureWatcher`."""
    is_exposed: bool = False
    """Then no comparison holds for the next call."""
    fruitless: dict[int, tuple[str, int]] = field(default_factory=dict)
    """By position, the node and the size of each tensor for which there was no recipe."""
    saved_tensors: int = 0
    """In the last call. Another number means that the positions have moved."""


class _Waiting(NamedTuple):
    position: int
    value: Value
    tensor: Tensor
    source: Any
    """Its node, or else its `Compactor`."""


class Packer:
    """Keeps each tensor at first, and looks for a recipe once its node has saved all it needs."""

    def __init__(self, checks: Checks) -> None:
        self.saved_tensors = self.spared_bytes = 0
        self.on_accelerator = False
        self._checks = checks
        self._thread = threading.get_ident()
        self._waiting: list[_Waiting] = []
        self._saver = -1

    def pack(self, tensor: Tensor) -> Packed:
        self.saved_tensors += 1
        if type(tensor) is nn.Parameter:
            return Value(tensor, True)
        with internals.torch_function_off():
            if threading.get_ident() != self._thread or internals.is_transforming():
                return _kept(tensor)
            if (saver := internals.next_sequence_number() - 1) != self._saver:
                self.settle()
                self._saver = saver
            if type(tensor) is not Tensor or tensor.numel() < FEWEST_ELEMENTS:
                return _kept(tensor)
            if may_be_saving_a_blank():
                return _kept(tensor)
            caller = caller_at(sys._getframe().f_back)
            if is_saved_for_its_shape(tensor, caller):
                return self._pack_shape(tensor)
            packed = self._pack_large(tensor, caller)
            if caller.name not in NORMS:
                return packed
            bias, eps = caller.variables.get("bias"), caller.variables["eps"]
            return NormOperand(packed, None if bias is None else _kept(bias), eps)

    def _pack_shape(self, tensor: Tensor) -> Value:
        """No recipe can find this value. Another node that saves the tensor gets its own."""
        value = Value(tensor)
        self._count(tensor)
        value.drop(blank_like(tensor))
        return value

    def _pack_large(self, tensor: Tensor, caller: Caller) -> Value | View:
        base = tensor if tensor._base is None else tensor._base
        node = base.grad_fn
        if node is None or base.output_nr or not (is_plain(tensor) and type(base) is Tensor):
            kept = _kept(tensor)
            if node is None and (compact := compactor(tensor, caller)):
                self._waiting.append(_Waiting(self.saved_tensors, kept, tensor, compact))
            return kept
        if base.storage_offset() or base.dtype != tensor.dtype or not is_dense(base):
            return _kept(tensor)

        value, alias = recall(node), base.detach()
        is_new = value is None or not value.is_that_of(alias)
        if value is None or is_new:
            value = Value(alias)
            value.address, value.savers = alias.data_ptr(), []
            remember(node, value)
        value.readers += 1
        value.savers.append(self._saver)
        if (is_new and self._is_worth_a_search(node, alias)) or value.tensor is None:
            self._waiting.append(_Waiting(self.saved_tensors, value, alias, node))
        if base is tensor:
            return value
        return View(value, (tensor.shape, tensor.stride(), int(tensor.storage_offset())))

    def _is_worth_a_search(self, node: Node, tensor: Tensor) -> bool:
        name, (missed, size) = node.name(), self._checks.fruitless.get(self.saved_tensors, ("", 0))
        return name in OUR_NODES or (name in RULES and (name != missed or tensor.numel() > size))

    def finish(self) -> None:
        self.settle()
        if self._checks.saved_tensors != self.saved_tensors:
            self._checks.fruitless.clear()
            self._checks.saved_tensors = self.saved_tensors

    def settle(self) -> None:
        if self._waiting:
            internals.run_unseen(self._settle_waiting)

    def _settle_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for position, value, tensor, source in waiting:
            if not value.is_unchanged:
                continue
            if not hasattr(source, "next_functions"):
                self._compact(value, source)
            elif value.tensor is None:
                if not self._passes(position, value.kind, value, tensor):
                    value.keep_after_all(tensor)
            elif not self._drop(position, value, tensor, source):
                self._drop_mask(position, value, source)

    def forget(self) -> None:
        """Every saved tensor keeps its hook, which must not keep a node."""
        self._waiting.clear()

    def _drop(self, position: int, value: Value, tensor: Tensor, node: Node) -> bool:
        search = Search(node, value)
        try:
            recipe = search.recipe()
        except NoRecipe:
            self._checks.fruitless[position] = node.name(), tensor.numel()
            return False
        value.kind = search.kind
        if not self._replace(position, value.kind, value, recipe):
            return False
        search.share_intermediates()
        return True

    def _drop_mask(self, position: int, output: Value, node: Node) -> None:
        """The next layer keeps the output, which shows where a rectifier was active."""
        if node.name() not in OUR_NODES:
            return
        read_mask, mask = native.mask_replay(node) or (None, None)
        is_kept = type(mask) is Value and mask.tensor is not None
        if is_kept and output.version == native.replay(node)[2]:
            self._replace(position, "mask", mask, Recipe(read_mask, [output]))  # type: ignore[arg-type]

    def _compact(self, value: Value, compact: Compactor) -> None:
        if recipe := compact(value):
            self._count(value.peek())
            value.drop(recipe)

    def _replace(self, position: int, kind: Hashable, value: Value, recipe: Recipe) -> bool:
        tensor = value.peek()
        is_trusted = (position, kind) in self._checks.passed and kind not in self._checks.failed
        if not (is_trusted or self._passes(position, kind, value.replacement(recipe), tensor)):
            return False
        self._count(tensor)
        value.drop(recipe)
        return True

    def _count(self, dropped: Tensor) -> None:
        self.spared_bytes += dropped.nbytes
        self.on_accelerator |= not dropped.is_cpu

    def _passes(self, position: int, kind: Hashable, value: Value, tensor: Tensor) -> bool:
        checks = self._checks
        if kind in checks.failed or (position, kind) in checks.passed:
            return kind not in checks.failed
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return False  # To compare would be to wait for the device.
        if not has_the_same_bits(value.peek(), tensor):
            checks.failed.add(kind)
            return False
        checks.passed.add((position, kind))
        return True


def unpack(packed: Packed) -> Tensor:
    return packed.unpack()


def _kept(tensor: Tensor) -> Value:
    """A node that held its own output would be in a cycle."""
    is_parameter = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    return Value(tensor if tensor.grad_fn is None else tensor.detach(), is_parameter)

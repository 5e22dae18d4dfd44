"""What autograd holds in a saved tensor's place."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import internals

_CPU = torch.device("cpu")
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Recipe(NamedTuple):
    function: Callable[..., Tensor]
    operands: Sequence[Any]
    """Its arguments. Each `Value` among them stands for its tensor."""


class Value:
    """A tensor that is kept, or a recipe for it. It refers to no autograd node."""

    __slots__ = (
        *("__weakref__", "_cached", "_unread", "_witness", "address", "depth", "device", "dtype"),
        *("is_parameter", "kind", "readers", "recipe", "savers", "strides", "tensor", "version"),
    )

    def __init__(self, tensor: Tensor | None, is_parameter: bool = False) -> None:
        self.is_parameter = is_parameter
        self.tensor = self._witness = tensor
        self.version = 0 if tensor is None else tensor._version
        self.recipe: Recipe | None = None
        self.depth = self.readers = self._unread = 0
        """The recipes beneath this one, and the nodes and recipes that read it."""

    # Only of a value that may be dropped.
    address: int
    savers: list[int]
    """The sequence numbers of the nodes that saved it."""
    kind: Hashable
    """The same for recipes of the same steps."""

    # Only of a value with a recipe.
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None
    _cached: tuple[Tensor, Any] | None

    @classmethod
    def intermediate(cls, recipe: Recipe, dtype: torch.dtype, device: torch.device) -> "Value":
        """One that no node saved, so that its layout is not known, and does not matter."""
        value = cls(None)
        value._adopt(recipe, dtype, device, None)
        return value

    def replacement(self, recipe: Recipe) -> "Value":
        """What this kept value would be with the recipe, to try it out."""
        tensor: Any = self.tensor
        value = Value(None)
        value._adopt(recipe, tensor.dtype, tensor.device, tensor.stride())
        return value

    def drop(self, recipe: Recipe) -> None:
        tensor: Any = self.tensor
        self._adopt(recipe, tensor.dtype, tensor.device, tensor.stride())
        # An alias with no memory still shares the count of in-place writes.
        self._witness = tensor.detach()
        self._witness.data = tensor.new_empty(0)
        self.tensor = None
        self._count_as_a_reader()

    def take_a_copy(self) -> None:
        self.tensor = self._witness = self.peek().detach().clone()
        self.version = 0

    def is_that_of(self, tensor: Tensor) -> bool:
        """For a tensor with the same history, which may have been given other values."""
        is_seen = self._witness is not None
        return is_seen and self.version == tensor._version and self.address == tensor.data_ptr()

    def keep_after_all(self, tensor: Tensor) -> None:
        self.tensor, self.recipe = tensor, None

    def _adopt(
        self, recipe: Recipe, dtype: torch.dtype, device: torch.device, strides: Any
    ) -> None:
        self.recipe, self.dtype, self.device, self.strides = recipe, dtype, device, strides
        self.depth = 1 + max((each.depth for each in self._operand_values()), default=0)
        self._cached = None

    def _operand_values(self) -> list["Value"]:
        return [each for each in self.recipe.operands if type(each) is Value] if self.recipe else []

    def _count_as_a_reader(self) -> None:
        for operand in self._operand_values():
            operand.readers += 1
            if operand.readers == 1 and operand._witness is None:
                operand._count_as_a_reader()

    @property
    def is_unchanged(self) -> bool:
        return self._witness is None or self._witness._version == self.version

    def unpack(self) -> Tensor:
        """Hooks switch off autograd's own check for writes."""
        if self._witness is not None and self._witness._version != self.version:
            self._refuse(self._witness)
        return internals.run_unseen(self._read) if self.tensor is None else self.tensor

    def _read(self) -> Tensor:
        """Computes it once for all its readers, and lets go of it after the last."""
        if self.tensor is not None:
            return self.unpack()
        if self.readers <= 1:
            return self.compute(Value._read)
        stream = stream_of(self.device)
        cached = self._cached
        if cached is None:
            self._unread = self.readers
        if cached is None or cached[1] != stream:
            cached = self.compute(Value._read), stream
        self._unread -= 1
        self._cached = cached if self._unread > 0 else None
        return cached[0]

    def peek(self) -> Tensor:
        """Without counting as a read."""
        return self.compute(Value.peek) if self.tensor is None else self.tensor

    def compute(self, read: Callable[["Value"], Tensor]) -> Tensor:
        assert self.recipe is not None
        function, operands = self.recipe
        result = function(*[read(each) if type(each) is Value else each for each in operands])
        if result.dtype != self.dtype:
            result = result.to(self.dtype)
        if self.strides is None or (
            result.stride() == self.strides and not result.storage_offset()
        ):
            return result
        return _laid_out(result, self.strides)

    def _refuse(self, witness: Tensor) -> None:
        shape = f" {list(witness.shape)}" if self.tensor is not None else ""
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: [{witness.type()}{shape}] is at version {witness._version}; expected "
            f"version {self.version} instead. Hint: enable anomaly detection to find the operation "
            "that failed to compute its gradient, with torch.autograd.set_detect_anomaly(True)."
        )


def stream_of(device: torch.device) -> torch.Stream | None:
    return None if device == _CPU else torch.accelerator.current_stream(device)


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if not tensor.storage_offset() and all(size == 1 or old == new for size, old, new in pairs):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class View(NamedTuple):
    """A saved view of a value, as a Linear saves of its input."""

    base: Value
    geometry: tuple[torch.Size, tuple[int, ...], int]

    def unpack(self) -> Tensor:
        return self.base.unpack().as_strided(*self.geometry)


class NormOperand(NamedTuple):
    """What a norm saved, with the two arguments of its call that its node may lack."""

    packed: Value | View
    bias: Value | None
    eps: float | None

    def unpack(self) -> Tensor:
        return self.packed.unpack()


Packed = Value | View | NormOperand


def is_plain(tensor: Tensor) -> bool:
    """It has strided memory of its own, whose values are as they read."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and internals.has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_complex() or tensor.is_neg())
        and not internals.is_functional_tensor(tensor)
    )


def is_dense(tensor: Tensor) -> bool:
    """The general test goes through the dispatcher, which is slow."""
    return (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or torch.ops.aten.is_non_overlapping_and_dense(tensor)
    )


def has_the_same_bits(actual: Tensor, expected: Tensor) -> bool:
    bits = _BITS[expected.itemsize]
    return torch.equal(actual.view(bits), expected.view(bits))

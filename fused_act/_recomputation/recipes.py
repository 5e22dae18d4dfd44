"""Reads from the autograd graph how a tensor was made, out of values that are held in any case."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from .._core.extension import native
from .rules import CAST, CLONE, RULES, Rule
from .values import NormOperand, Recipe, Value, View, is_plain

OUR_NODES = ("FusedActBackward", "FusedNormActBackward")

# More steps would cost more than the bytes are worth.
_MOST_STEPS = 10
# Each block of a residual run needs the one before. Backward rebuilds this many values at once.
_DEEPEST = 32
# A recipe copies a parameter, if that is at most this share of the tensor.
_COPIED_SHARE = 1 / 8
_KEY = "fused_act"


class NoRecipe(Exception):
    pass


def remember(node: Any, value: Value) -> None:
    """Weakly, as a node outlives what it saved."""
    node.metadata[_KEY] = weakref.ref(value)


def recall(node: Any) -> Value | None:
    """The value of the node's first output."""
    found = node.metadata.get(_KEY)
    return found and found()


class Search:
    """For one saved tensor. Its methods raise NoRecipe."""

    def __init__(self, node: Node, value: Value) -> None:
        self._top: Any = node
        self._value = value
        self._tensor: Any = value.tensor
        self._steps: list[str] = []
        self._intermediates: dict[Node, Value] = {}
        self._parameters: list[Value] = []

    @property
    def kind(self) -> Hashable:
        return (*self._steps, self._tensor.dtype, self._tensor.get_device(), self._value.version)

    def recipe(self) -> Recipe:
        if self._value.version != self._version_at_birth():
            raise NoRecipe  # Something wrote to it that the graph does not show.
        try:
            recipe = self._recipe_of(self._top)
        except NoRecipe:
            return self._narrowed()
        for parameter in self._parameters:
            parameter.take_a_copy()
        return recipe

    def share_intermediates(self) -> None:
        """Under autocast, a norm's output is cast once for each layer that reads it."""
        for node, value in self._intermediates.items():
            remember(node, value)

    def _version_at_birth(self) -> int:
        node, name = self._top, self._top.name()
        if name in OUR_NODES:
            return (native.replay(node) or (None, None, -1))[2]
        if node._sequence_nr() in self._value.savers:
            return self._value.version
        # In place, an activation first saves a copy of its input.
        saved = getattr(getattr(node, "_raw_saved_self", None), "data", None)
        is_of_a_copy = (
            type(saved) is Value and getattr(saved, "savers", [0])[0] > node._sequence_nr()
        )
        return self._value.version if is_of_a_copy else 0

    def _narrowed(self) -> Recipe:
        """A widening cast's input takes half the memory."""
        source, output = self._top.next_functions[0]
        if self._top.name() != CAST or source is None:
            raise NoRecipe
        dtype = source._input_metadata[output].dtype
        if not (dtype.is_floating_point and dtype.itemsize < self._tensor.itemsize):
            raise NoRecipe
        self._steps, self._intermediates = ["narrowed"], {}
        return Recipe(RULES[CAST].function, [Value(self._tensor.to(dtype))])

    def _recipe_of(self, node: Any) -> Recipe:
        name = node.name()
        self._steps.append(name)
        if len(self._steps) > _MOST_STEPS:
            raise NoRecipe
        if name in OUR_NODES:
            return self._replay(node)
        if name not in RULES:
            raise NoRecipe
        recipe = self._by_rule(node, RULES[name])
        source = node.next_functions[0][0]
        if name == CLONE and source in self._intermediates:  # Nothing else reads that.
            return self._intermediates.pop(source).recipe  # type: ignore[return-value]
        return recipe

    def _replay(self, node: Any) -> Recipe:
        replay = native.replay(node)
        if replay is None:
            raise NoRecipe
        is_a_norm = node.name() == OUR_NODES[1]  # Its statistics are its own.
        operands = [
            self._input(node, each) if type(each) is int else self._saved(each, not is_a_norm)
            for each in replay[1]
        ]
        return Recipe(replay[0], operands)

    def _by_rule(self, node: Any, rule: Rule) -> Recipe:
        operands = []
        for position, name in enumerate(rule.inputs or [""] * len(node.next_functions)):
            packed = getattr(getattr(node, f"_raw_saved_{name}", None), "data", None)
            operands.append(self._input(node, position) if packed is None else self._saved(packed))
        operands += [self._setting(node, name) for name in rule.settings]
        if rule.arguments:
            call = node._raw_saved_input.data
            if type(call) is not NormOperand:
                raise NoRecipe
            known = {"bias": lambda: self._saved(call.bias), "eps": lambda: call.eps}
            operands += [known[name]() for name in rule.arguments]
        return Recipe(rule.function, operands)

    def _setting(self, node: Any, name: str) -> Any:
        if name == "shape":
            return node._input_metadata[0].shape
        if name.startswith("running_") and node._saved_training:
            return None
        raw = getattr(node, f"_raw_saved_{name}", None)
        return getattr(node, f"_saved_{name}") if raw is None else self._saved(raw.data)

    def _saved(self, packed: Any, may_be_the_models: bool = True) -> Any:
        """What a node of the recipe saved. Its own backward reads that too."""
        if packed is None:
            return None
        if type(packed) is Tensor and packed.dim() == 0 and not packed.requires_grad:
            return packed  # A Python number, which no hook sees.
        if type(packed) is NormOperand:
            return self._saved(packed.packed)
        if type(packed) is View:
            base = self._saved(packed.base)
            recipe = Recipe(Tensor.as_strided, [base, *packed.geometry])
            like = base if base.tensor is None else base.tensor
            return Value.intermediate(recipe, like.dtype, like.device)
        if type(packed) is not Value or packed.depth >= _DEEPEST:
            raise NoRecipe
        tensor = packed.tensor
        if tensor is None:
            return packed
        if not (packed.is_unchanged and is_plain(tensor) and _is_in_memory(tensor)):
            raise NoRecipe
        if tensor.device != self._tensor.device and tensor.dim() > 0:
            raise NoRecipe
        # An optimizer may step it, FSDP free it, or a norm update it, before the recipe runs.
        is_by_channel = tensor.dim() <= 1 and tensor.is_floating_point()
        if not (may_be_the_models and (packed.is_parameter or is_by_channel)):
            return packed
        if tensor.numel() > _COPIED_SHARE * self._tensor.numel():
            raise NoRecipe
        self._parameters.append(Value(tensor))
        return self._parameters[-1]

    def _input(self, node: Any, position: int) -> Value:
        """One that the node did not save."""
        source, output = node.next_functions[position]
        if source is None or output != 0:
            raise NoRecipe
        known = self._intermediates.get(source) or recall(source)
        if known is not None and (known.tensor is None or self._backward_reads(known)):
            self._steps.append("held")
            return self._saved(known)
        recipe, made = self._recipe_of(source), source._input_metadata[0]
        if made.device != self._tensor.device:
            raise NoRecipe
        self._intermediates[source] = Value.intermediate(recipe, made.dtype, made.device)
        return self._intermediates[source]

    def _backward_reads(self, value: Value) -> bool:
        """Else a side branch saved it, and the model is free to write to it later."""
        if self._value.savers[0] in value.savers:
            return True
        earliest, seen, nodes = min(value.savers), set(), [self._top]
        while nodes:
            node = nodes.pop()
            if node is None or node in seen or (number := node._sequence_nr()) < earliest:
                continue
            if number in value.savers:
                return True
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
        return False


def _is_in_memory(tensor: Tensor) -> bool:
    """FSDP frees a parameter's memory when its layer is done, and ZeRO swaps it for none."""
    return tensor.untyped_storage().nbytes() > 0

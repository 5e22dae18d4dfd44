"""The modules and functions that can be part of a chain, and the role that each one plays."""

import enum
import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional
from .. import nn as fused_nn
from .._core.activation import Activation
from .._core.records import NAMED, RECORDS, bind, form_of
from .._core.spellings import Reader, reader_of
from .runtime import layers
from .runtime.norms import (
    FunctionBatchNorm,
    FunctionGroupNorm,
    ModuleBatchNorm,
    read_group_norm,
    read_instance_norm,
)
from .stock import Stock, is_from_its_package, patched


class Role(enum.Enum):
    LAYER = "layer"
    NORM = "norm"
    ADD = "residual"
    ACTIVATION = "activation"
    SQUARE = "square"
    MULTIPLY = "gate or gain"
    DROPOUT = "dropout"
    SKIP = "an addition after dropout"
    IDLE = "a step that returns its input"
    WHOLE = "a softmax or GLU, which takes no neighbour"


# Of a bad argument. The original call then gets to refuse it, in its own words.
_REFUSALS = (TypeError, ValueError, RuntimeError)

ANCHORS = (Role.ACTIVATION, Role.WHOLE)


class Method(NamedTuple):
    """`value.name(...)`, for a value that may turn out not to be a tensor."""

    name: str

    def __call__(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(value, self.name)(*args, **kwargs)


class Operation(NamedTuple):
    role: Role
    read: Callable[..., Any]
    """Returns the step's setting and whether it is in place. It takes a function's arguments after
    the chain's value, and raises for a form that cannot be fused; or it takes a module,
    and the setting is None for one that cannot."""
    relies_on: tuple[Stock, ...] = ()
    """What the original step would call, and a fused one would not."""
    typical: Activation | None = None
    """For an activation function, whose arguments are only known at run time."""


def _stock(*names: str) -> tuple[Stock, ...]:
    spaces = (F, torch)
    return tuple(Stock(space, name) for name in names for space in spaces if hasattr(space, name))


def _functions() -> dict[Any, Operation]:
    table: dict[Any, Operation] = {}

    def add(
        role: Role,
        name: str,
        read: Callable[..., Any],
        *more: Any,
        typical: Activation | None = None,
    ) -> None:
        """Every namespace's `name` and `name_`."""

        def in_place(*args: Any, **kwargs: Any) -> tuple[Any, bool]:
            return read(*args, **kwargs)[0], True

        for spelled, reader in ((name, read), (f"{name}_", in_place)):
            for space in (torch, F, Tensor, *more):
                if hasattr(space, spelled) and is_from_its_package(space, spelled):
                    beneath = _stock(name, f"{name}_") if space is F else ()
                    relies_on = tuple(stock for stock in beneath if stock.owner is torch)
                    table[getattr(space, spelled)] = Operation(role, reader, relies_on, typical)
            if hasattr(Tensor, spelled):
                table[Method(spelled)] = Operation(role, reader, (Stock(Tensor, spelled),), typical)

    def operand(role: Role, name: str) -> None:
        add(role, name, lambda other, /: (other, False))
        for spelled, in_place in ((name, False), (f"i{name}", True)):
            table[getattr(operator, spelled)] = Operation(
                role, functools.partial(_operand, in_place), (Stock(Tensor, f"__{spelled}__"),)
            )

    for name, record in RECORDS.items():
        if name == record.function != "identity":
            typical = NAMED.get(name) or bind(name, **record.examples[0])
            add(Role.ACTIVATION, name, _activation_reader(name), functional, typical=typical)
    operand(Role.ADD, "add")
    operand(Role.MULTIPLY, "mul")
    operand(Role.SQUARE, "pow")
    add(Role.SQUARE, "square", lambda: (2, False))

    for name, role, read in (
        ("dropout", Role.DROPOUT, read_dropout),
        (
            "batch_norm",
            Role.NORM,
            lambda *args, **kwargs: (FunctionBatchNorm(*args, **kwargs), False),
        ),
        (
            "group_norm",
            Role.NORM,
            lambda *args, **kwargs: (FunctionGroupNorm(*args, **kwargs), False),
        ),
        ("glu", Role.WHOLE, lambda dim=-1: (functools.partial(functional.glu, dim=dim), False)),
    ):
        if is_from_its_package(F, name):
            table[getattr(F, name)] = Operation(role, read, _stock(name)[1:])
    return table


def _operand(in_place: bool, other: Any, /) -> tuple[Any, bool]:
    return other, in_place


def _activation_reader(name: str) -> Callable[..., Any]:
    record = RECORDS[name]
    count = len(record.form or record.signature)

    def read(*args: Any, **kwargs: Any) -> tuple[Activation, bool]:
        in_place = False
        if record.in_place is not None:
            in_place = args[count] if len(args) > count else kwargs.pop("inplace", False)
            args = args[:count] + args[count + 1 :]
        if not record.form:
            return bind(name, *args, **kwargs), in_place
        (value,) = (*args, *kwargs.values()) if args else {**record.form, **kwargs}.values()
        return form_of(name, value), in_place

    return read


def read_dropout(p: float = 0.5, training: bool = True, inplace: bool = False) -> tuple[Any, bool]:
    if not (isinstance(p, (float, int)) and 0 <= p <= 1 and isinstance(training, bool)):
        raise TypeError("torch may refuse these")
    return p if training else 0.0, inplace


FUNCTIONS = _functions()
_FUNCTION_TYPES = (Method, FunctionType, BuiltinFunctionType, MethodDescriptorType)

_BENEATH_ACTIVATIONS = {name: _stock(*record.calls, f"{name}_") for name, record in RECORDS.items()}


def _idle_unless(probability: str) -> Callable[[Any], tuple[Any, bool]]:
    return lambda m: (None if m.training and getattr(m, probability) else 0, False)


def _read_dropout_module(module: nn.Dropout) -> tuple[Any, bool]:
    return read_dropout(module.p, module.training, module.inplace)


def _read_whole(function: Callable[..., Tensor]) -> Callable[[Any], tuple[Any, bool]]:
    return lambda m: (None if m.dim is None else functools.partial(function, dim=m.dim), False)


def _read_norm(*dimensions: int) -> Callable[[Any], tuple[Any, bool]]:
    return lambda m: (ModuleBatchNorm(m, dimensions), False)


def _instance_norm(dimensions: int) -> Operation:
    read = functools.partial(read_instance_norm, dimensions)
    return Operation(Role.NORM, lambda m: (read(m), False), _stock("instance_norm"))


def _read_softmax_2d(module: nn.Softmax2d) -> tuple[Any, bool]:
    return lambda x: functional.softmax(x, -3) if x.dim() in (3, 4) else module.forward(x), False


def _layer(split: layers.Split, *beneath: str) -> Operation:
    return Operation(Role.LAYER, lambda _: (split, False), _stock(*beneath))


_DROPOUT = Operation(Role.DROPOUT, _read_dropout_module, _stock("dropout"))
_WHOLES = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Softmin": "softmin", "GLU": "glu"}
_MODULES: dict[type, Operation] = {
    **{kind: _layer(*entry) for kind, entry in layers.LAYERS.items()},
    nn.BatchNorm1d: Operation(Role.NORM, _read_norm(2, 3), _stock("batch_norm")),
    nn.BatchNorm2d: Operation(Role.NORM, _read_norm(4), _stock("batch_norm")),
    nn.BatchNorm3d: Operation(Role.NORM, _read_norm(5), _stock("batch_norm")),
    nn.GroupNorm: Operation(Role.NORM, lambda m: (read_group_norm(m), False), _stock("group_norm")),
    **{getattr(nn, f"InstanceNorm{n}d"): _instance_norm(n + 2) for n in (1, 2, 3)},
    **dict.fromkeys((nn.Dropout, fused_nn.Dropout), _DROPOUT),
    nn.Dropout2d: Operation(Role.IDLE, _idle_unless("p"), _stock("dropout2d")),
    nn.Identity: Operation(Role.IDLE, lambda _: (0, False)),
    **{
        getattr(home, kind): Operation(
            Role.WHOLE, _read_whole(getattr(functional, name)), _stock(name)
        )
        for kind, name in _WHOLES.items()
        for home in (nn, fused_nn)
    },
    **dict.fromkeys(
        (nn.Softmax2d, fused_nn.Softmax2d),
        Operation(Role.WHOLE, _read_softmax_2d, _stock("softmax")),
    ),
}

# By package and the end of the class's name, so that those packages need not be installed.
_FOREIGN_MODULES = {
    ("transformers", "Conv1D"): _layer(layers.transposed_linear, "addmm"),
    ("transformers", "FrozenBatchNorm2d"): _layer(layers.frozen_norm),
    ("torchvision", "FrozenBatchNorm2d"): _layer(layers.frozen_norm),
    ("torchvision", "StochasticDepth"): Operation(Role.IDLE, _idle_unless("p")),
    ("timm", "DropPath"): Operation(Role.IDLE, _idle_unless("drop_prob")),
}


def _foreign_operation(kind: type) -> Operation | None:
    package, module = kind.__module__.partition(".")[0], kind.__module__.rpartition(".")[2]
    for (home, ending), operation in _FOREIGN_MODULES.items():
        # transformers has a frozen norm for each model, and convolutions named like its Conv1D.
        is_named = kind.__name__.endswith(ending)
        if home == package and is_named and (ending != "Conv1D" or module == "pytorch_utils"):
            return operation
    return None


def _read_activation_module(read: Reader, module: nn.Module) -> tuple[Any, bool]:
    try:
        return read(module), vars(module).get("inplace", False)
    except _REFUSALS:
        return None, False


@functools.lru_cache(1024)
def _module_operation(kind: type) -> Operation | None:
    """Modules count by their exact type, as a subclass may compute anything."""
    operation = _MODULES.get(kind) or _foreign_operation(kind)
    if operation is None and (read := reader_of(kind)):
        operation = Operation(Role.ACTIVATION, functools.partial(_read_activation_module, read))
    if operation is None:
        return None
    methods = (Stock(kind, name) for name in ("forward", "__call__", "_call_impl"))
    return operation._replace(relies_on=(*methods, *operation.relies_on))


def operation_of(callee: Any) -> Operation | None:
    if isinstance(callee, nn.Module):
        return _module_operation(type(callee))  # type: ignore[arg-type]
    return FUNCTIONS.get(callee) if isinstance(callee, _FUNCTION_TYPES) else None


def role_of(callee: Any) -> Role | None:
    operation = operation_of(callee)
    if operation and isinstance(callee, nn.Module) and operation.role in ANCHORS:
        return operation.role if operation.read(callee)[0] else None
    return operation.role if operation else None


def patch_beneath(callee: Any) -> Stock | None:
    """Something that a known step would call, and that is no longer its package's own."""
    operation = operation_of(callee)
    if operation is None:
        return None
    setting = operation.read(callee)[0] if isinstance(callee, nn.Module) else None
    beneath = _BENEATH_ACTIVATIONS[setting.name] if type(setting) is Activation else ()
    return patched(operation.relies_on + beneath)


def read_step(
    role: Role, callee: Any, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, bool] | None:
    """A step's setting, and whether it is in place. `args` leave out the chain's value."""
    operation = operation_of(callee)
    if operation is None or operation.role is not role or patched(operation.relies_on):
        return None
    try:
        if not isinstance(callee, nn.Module):
            return operation.read(*args, **kwargs)
        setting, in_place = operation.read(callee)
    except _REFUSALS:
        return None
    if args or kwargs or setting is None:
        return None
    if type(setting) is Activation and patched(_BENEATH_ACTIVATIONS[setting.name]):
        return None
    return setting, in_place

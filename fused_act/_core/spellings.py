"""Which activation a module computes: torch's, ours, or another library's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from .activation import Activation, Foreign
from .records import NAMED, RECORDS, bind, form_of

Reader = Callable[[Any], Activation | None]


def of_relu6(module: nn.ReLU6) -> Activation:
    """It is a Hardtanh, whose limits can be changed."""
    limits = module.min_val, module.max_val
    return NAMED["relu6"] if limits == (0, 6) else bind("hardtanh", *limits)


def _reader(name: str) -> Reader:
    record = RECORDS[name]
    if record.form:
        (key,) = record.form
        return lambda module: form_of(record.function, getattr(module, key))
    if name == "relu6":
        return of_relu6
    if not record.signature:
        return lambda _: NAMED[name]
    return lambda module: bind(name, *[getattr(module, key) for key in record.signature])


# By exact type, as a subclass may compute anything.
_READERS: dict[type, Reader] = {}


def learn_modules(namespace: dict[str, Any]) -> None:
    for name, record in RECORDS.items():
        if record.module in namespace:
            _READERS[namespace[record.module]] = _reader(name)


learn_modules(vars(nn))

FOREIGN = {each.path: (name, each) for name, record in RECORDS.items() for each in record.foreign}


def _foreign(kind: type) -> tuple[str, Foreign] | None:
    return FOREIGN.get(f"{kind.__module__}.{kind.__name__}")


def _read_foreign(name: str, module: Any) -> Activation | None:
    if name == "snake":  # Its one parameter has the shape (1, channels, 1).
        return bind(name, module.alpha.flatten())
    if not _holds_the_usual_function(module, name):
        return None
    return NAMED[name] if name in NAMED else _reader(name)(module)


def _holds_the_usual_function(module: nn.Module, name: str) -> bool:
    """Some of transformers' modules call whatever their attribute `act` holds."""
    function, record = vars(module).get("act"), RECORDS[name]
    if function is None:
        return True
    if getattr(function, "__self__", None) is module:
        return function.__name__ == f"_{name}_python"
    if type(function) is partial:
        return function.func is getattr(F, record.function) and function.keywords == record.form
    return function is getattr(F, name, None)


def reader_of(kind: type) -> Reader | None:
    found = _foreign(kind)
    return partial(_read_foreign, found[0]) if found else _READERS.get(kind)


def of_module(module: nn.Module) -> Activation | None:
    read = reader_of(type(module))
    return read(module) if read else None


def resolve(activation: str | nn.Module | Activation) -> Activation:
    """The activation that a name or an activation module stands for."""
    if isinstance(activation, Activation):
        return activation
    found = NAMED.get(activation) if isinstance(activation, str) else of_module(activation)
    if found is None:
        raise ValueError(
            f"activation must be an elementwise activation module or one of {', '.join(NAMED)}; "
            f"got {activation!r}"
        )
    return found


def is_widened_by_autocast(activation: Activation, callee: Any) -> bool:
    """Whether CUDA's autocast makes the result of `callee`, which computes `activation`, fp32."""
    found = _foreign(type(callee))
    held = getattr(vars(callee).get("act"), "__name__", None) if found else None
    if found and (found[1].is_widened_by_autocast or held in ("_gelu_tanh_python", "_mish_python")):
        return True
    return RECORDS[activation.name].autocast == "fp32"


def saves_its_input(activation: Activation, callee: Any) -> bool:
    """Whether `callee` would, so that the model cannot change that tensor before backward."""
    found = _foreign(type(callee))
    return found[1].saves_input if found else RECORDS[activation.name].torch_saves_input

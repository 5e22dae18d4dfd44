"""One record for each activation. Every other table of activations is derived from these."""

from typing import Any

from ..activation import Activation, Record
from .learned import LEARNED
from .piecewise import PIECEWISE_LINEAR
from .smooth import SMOOTH

__all__ = ["LEARNED", "NAMED", "RECORDS", "bind", "form_of"]

RECORDS: dict[str, Record] = PIECEWISE_LINEAR | SMOOTH | LEARNED


def bind(name: str, /, *args: Any, **kwargs: Any) -> Activation:
    """With the public function's parameters."""
    return Activation(name, *RECORDS[name].parameters(*args, **kwargs))


# Those whose parameters all have defaults.
NAMED = {
    name: bind(name)
    for name, record in RECORDS.items()
    if all(each.default is not each.empty for each in record.signature.values())
}

_FORMS = {
    (record.function, value): NAMED[name]
    for name, record in RECORDS.items()
    for value in record.form.values()
}


def form_of(function: str, value: Any) -> Activation:
    """For a function that has several records, such as GELU's two."""
    if (function, value) not in _FORMS:
        known = " or ".join(repr(each) for name, each in _FORMS if name == function)
        raise RuntimeError(f"{next(iter(RECORDS[function].form))} must be {known}, got {value!r}")
    return _FORMS[function, value]

"""A hook is not told which op is saving a tensor. Often the Python frame beneath it shows that."""

from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from .._core.internals import DeviceContext

_MODULES = frozenset(("torch.nn.functional", "torch.nn.modules.conv", "torch.nn.modules.pooling"))


class Caller(NamedTuple):
    name: str
    """Qualified, of one of `torch.nn`'s functions. Empty for any other, such as a patch for one."""
    variables: Mapping[str, Any]


_UNKNOWN = Caller("", {})


def caller_at(frame: FrameType | None) -> Caller:
    while frame is not None and _only_passes_a_call_on(frame):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__") not in _MODULES:
        return _UNKNOWN
    return Caller(frame.f_code.co_qualname, frame.f_locals)


def _only_passes_a_call_on(frame: FrameType) -> bool:
    if frame.f_code.co_name != "__torch_function__":
        return False
    mode = frame.f_locals.get("self")
    return type(mode) is DeviceContext or hasattr(mode, "fused_act_onlooker")

"""The choice of back end."""

import contextlib
import threading

# The extension takes a back end by its position here.
NAMES = ("auto", "cpp", "triton", "torch")
AUTO, CPP, TRITON, TORCH = range(len(NAMES))


class _Choice(threading.local):
    backend = AUTO
    outer: tuple[int, ...] = ()


choice = _Choice()


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Runs this thread's calls on one back end: "auto", "cpp", "triton" or "torch".

    "cpp" and "triton" raise for a call that they cannot serve. Backward runs on the back end of its
    forward, inside the block or after it.
    """
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {name!r}")
    return _Chosen(NAMES.index(name))


class _Chosen(contextlib.ContextDecorator):
    """Unlike a generator, it can be entered again, as a checkpoint's context is."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __enter__(self) -> None:
        choice.outer, choice.backend = (*choice.outer, choice.backend), self.index

    def __exit__(self, *exception: object) -> None:
        choice.outer, choice.backend = choice.outer[:-1], choice.outer[-1]

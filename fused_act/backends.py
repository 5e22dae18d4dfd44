"""The choice of back end."""

import contextlib
import threading
from collections.abc import Iterator

# The extension takes a back end by its position here.
NAMES = ("auto", "cpp", "triton", "torch")
AUTO, CPP, TRITON, TORCH = range(len(NAMES))


class _Choice(threading.local):
    backend = AUTO


choice = _Choice()


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Runs this thread's calls on one back end: "auto", "cpp", "triton" or "torch".

    "cpp" and "triton" raise for a call that they cannot serve. Backward runs on the back end of its
    forward, inside the block or after it.
    """
    if name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(NAMES)}; got {name!r}")
    return _chosen(NAMES.index(name))


@contextlib.contextmanager
def _chosen(index: int) -> Iterator[None]:
    previous, choice.backend = choice.backend, index
    try:
        yield
    finally:
        choice.backend = previous

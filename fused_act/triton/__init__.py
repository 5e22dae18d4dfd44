"""The Triton back end. The extension plans each launch, and calls `launchers` to make it."""

import functools
import importlib.util


@functools.cache
def device_type() -> str | None:
    """Where the kernels run: on a GPU or, under Triton's interpreter, on the CPU."""
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    return "cpu" if triton.knobs.runtime.interpret else "cuda"

"""The Triton back end. The extension plans each launch, and calls `launchers` to make it."""

import functools
import importlib.util
import warnings

import torch


def is_interpreted() -> bool:
    import triton

    return triton.knobs.runtime.interpret


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why the kernels cannot run on a device. Under Triton's interpreter, they serve the CPU."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type != ("cpu" if is_interpreted() else "cuda"):
        return "Triton serves GPUs or, with TRITON_INTERPRET=1, the CPU"
    if device.type == "cpu":
        return None
    try:
        from .launchers import load_a_kernel

        with torch.cuda.device(device):
            load_a_kernel()
    except Exception as error:  # No C compiler, no Python headers, a GPU that it does not know...
        reason = f"Triton cannot build a kernel for {device}: {error}"
        warnings.warn(f"fused_act: {reason}", RuntimeWarning, stacklevel=2)
        return reason
    return None

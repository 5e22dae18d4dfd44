"""The back ends that the case table runs on. Each is asked for by name, so none can fall back."""

import contextlib
from typing import NamedTuple

import torch

import fused_act
from fused_act._core.extension import native

from . import shim

INSTRUCTION_SETS = ("portable", "avx2", "avx512")
HAS_GPU = torch.cuda.is_available()
DEFAULT = (*INSTRUCTION_SETS, "triton", "torch", *["cuda"] * HAS_GPU)
ALL = (*INSTRUCTION_SETS, "triton", "torch", "cuda", "shim")


def is_emulated(name):
    return name == "shim" or (name == "triton" and not HAS_GPU)


class Target(NamedTuple):
    name: str
    backend: str
    device: str

    @property
    def is_emulated(self):
        """Then it is slow, and tests give it fewer or smaller cases."""
        return is_emulated(self.name)


def why_unusable(name):
    if name in INSTRUCTION_SETS and name not in native.cpu_kernels():
        return f"this processor has no {name}"
    return None


@contextlib.contextmanager
def use(name):
    on_gpu = name == "cuda" or (name == "triton" and HAS_GPU)
    backend = name if name in ("triton", "torch") else "cpp"
    target = Target(name, backend, "cuda" if on_gpu else "cpu")
    native.substitute_cpu_kernels(
        shim.library().kernels() if name == "shim" else native.cpu_kernels().get(name, 0)
    )
    try:
        with (
            fused_act.backend(backend),
            # On AVX-512, oneDNN's GELU is coarser than ATen's, and misses the table's bounds.
            torch.backends.mkldnn.flags(enabled=name != "torch", allow_tf32=None),
            torch.device("cuda") if on_gpu else contextlib.nullcontext(),
        ):
            yield target
    finally:
        native.substitute_cpu_kernels(0)

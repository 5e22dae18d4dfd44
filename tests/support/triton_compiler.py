"""Compiles the Triton kernels for sm_90 where they would be launched, with no GPU."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

import fused_act
import fused_act.triton


class Hopper:
    """As much of a driver as compiling needs."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


@contextlib.contextmanager
def compiled_kernels():
    """Yields the list that the block's calls add their kernels to. Their results are garbage."""
    kernels = []

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        kernels.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))

    run = triton.JITFunction.run
    triton.runtime.driver.set_active(Hopper())
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(fused_act.triton, "device_type", lambda: "cpu"),
        fused_act.backend("triton"),
    ):
        yield kernels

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


class KnownKernel:
    """Checks that Triton's own look-up would have chosen the kernel that ours did."""

    def __init__(self, kernel, look_up):
        self.kernel, self.look_up = kernel, look_up

    def __getitem__(self, grid):
        def launch(*args):
            assert len(grid) == 3
            assert self.look_up(*args) is self.kernel

        return launch


@contextlib.contextmanager
def compiled_kernels():
    """Yields the list that the block's calls add new kernels to. Their results are garbage."""
    kernels = []

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        kernels.append(run(kernel, *args, grid=grid, warmup=True, **kwargs))
        # Later launches pass everything by position.
        assert [name for name in kwargs if name.isupper()] == kernel.arg_names[len(args) :]
        return KnownKernel(
            kernels[-1], lambda *args: run(kernel, *args, grid=grid, warmup=True, **options(kwargs))
        )

    def options(kwargs):
        return {name: value for name, value in kwargs.items() if name.islower()}

    run = triton.JITFunction.run
    triton.runtime.driver.set_active(Hopper())
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(fused_act.triton, "device_type", lambda: "cpu"),
        fused_act.backend("triton"),
    ):
        yield kernels

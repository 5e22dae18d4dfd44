"""Compiles the Triton kernels where they would be launched, with no GPU."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fused_act
import fused_act._triton

HOPPER = GPUTarget("cuda", 90, 32)
MI300 = GPUTarget("hip", "gfx942", 64)


class Driver(NamedTuple):
    """As much of a driver as compiling needs."""

    target: GPUTarget

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


class Launch(NamedTuple):
    kernel: triton.compiler.CompiledKernel
    programs: int
    arguments: tuple


def _as_at_first(argument, first):
    """Later launches give a pointer as its address, and the activation as its position."""
    if isinstance(first, torch.Tensor):
        pointer = torch.empty(16, dtype=first.dtype)[argument % 16 // first.itemsize :]
        vars(pointer).update(vars(first))
        return pointer
    return first if callable(first) else argument


@contextlib.contextmanager
def recorded_launches(target):
    """Yields the list that the block's launches go to. Their results are garbage.

    The extension keeps the kernels that it is given, so a process enters this once.
    """
    launches = []

    class KnownKernel:
        def __init__(self, function, first_arguments, options):
            self.look_up = lambda *given: run(function, *given, grid=(1,), warmup=True, **options)
            self.first_arguments, self.kernel = first_arguments, self.look_up(*first_arguments)

        def __getitem__(self, grid):
            def launch(*arguments, stream):
                # Triton's own look-up must choose the kernel that the extension's did.
                typed = map(_as_at_first, arguments, self.first_arguments)
                assert self.look_up(*typed) is self.kernel
                launches.append(Launch(self.kernel, grid[0], arguments))

            return launch

    def compile_only(function, *arguments, grid, warmup, **options):
        known = KnownKernel(function, arguments, options)
        plain = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments)
        launches.append(Launch(known.kernel, grid[0], plain))
        return known

    run = triton.JITFunction.run
    triton.runtime.driver.set_active(Driver(target))
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(fused_act._triton, "obstacle", lambda device: None),
        fused_act.backend("triton"),
    ):
        yield launches

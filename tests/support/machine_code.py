"""Counts what the kernels of either GPU back end issue on sm_90, for calls of a real size.

    python -m support.machine_code cuda|triton [CASE ...]    # from tests/

No kernel runs: the launches are recorded, and `sass` follows some of their threads.
"""

import contextlib
import ctypes
import json
import math
import os
import re
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import triton

import fused_act
from fused_act import functional as ours
from fused_act._core.extension import native

from . import sass, triton_compiler

HERE = Path(__file__).parent
TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
LARGE = (16384, 4096)


def _norm(x, table, other, residual=None):
    return ours.batch_norm_act(x, None, None, table, table, True, residual=residual)


# Each takes the input, a tensor by channel, and another like the input.
CASES = {
    "relu": (LARGE, lambda x, table, other: ours.relu(x)),
    "sigmoid": (LARGE, lambda x, table, other: ours.sigmoid(x)),
    "tanh": (LARGE, lambda x, table, other: ours.tanh(x)),
    "gelu": (LARGE, lambda x, table, other: ours.gelu(x)),
    "softplus": (LARGE, lambda x, table, other: ours.softplus(x)),
    "swiglu": (LARGE, lambda x, table, other: ours.silu(x, gate=other)),
    "residual_relu": (LARGE, lambda x, table, other: ours.relu(x, residual=other)),
    "bias_gelu": (LARGE, lambda x, table, other: ours.gelu(x, bias=table)),
    "bias_relu_dropout": (LARGE, lambda x, table, other: ours.relu(x, bias=table, dropout=0.1)),
    "batch_norm_7x7": ((128, 512, 7, 7), _norm),
    "batch_norm_112x112": ((64, 64, 112, 112), _norm),
    "batch_norm_residual": ((64, 256, 56, 56), lambda x, table, other: _norm(x, table, x, other)),
    "softmax_channels": ((128, 21, 128, 128), lambda x, table, other: ours.softmax(x, 1)),
    "softmax_rows": (LARGE, lambda x, table, other: ours.softmax(x, 1)),
    "softmax_rows_of_10": ((1 << 22, 10), lambda x, table, other: ours.softmax(x, 1)),
}


def cuobjdump(*arguments):
    environment = {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    command = [TOOLS / "cuobjdump", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


def resources(binary):
    """Each sm_90 kernel's registers and bytes of stack, by mangled name."""
    usage = cuobjdump("-res-usage", "-arch", "sm_90", binary)
    found = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage)
    return {name: (int(registers), int(stack)) for name, registers, stack in found}


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    parameters: bytes


class Code(NamedTuple):
    listing: str
    registers: int


def _read_code(binary, names):
    listing = cuobjdump("-sass", "-arch", "sm_90", "-fun", ",".join(names), binary)
    used = resources(binary)
    bodies = (body.partition("\n") for body in listing.split("Function : ")[1:])
    return {name: Code(body, used[name][0]) for name, _, body in bodies}


class Cuda:
    @contextlib.contextmanager
    def recording(self):
        """Yields a function that returns the launches since it was last called."""
        launches = []

        @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p)
        def record(name, blocks, threads, arguments):
            launches.append(
                Launch(name.decode(), blocks, threads, ctypes.string_at(arguments, 2048))
            )

        callback = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "on_launch")
        callback.value = ctypes.cast(record, ctypes.c_void_p).value
        native.substitute_cpu_kernels(native.cuda_kernels())
        with fused_act.backend("cpp"):
            yield lambda: [launches.pop(0) for _ in range(len(launches))]

    def code(self, names):
        return _read_code(native.__file__, names)


class Triton:
    def __init__(self):
        self.cubins = {}

    @contextlib.contextmanager
    def recording(self):
        with triton_compiler.recorded_launches(triton_compiler.HOPPER) as launches:
            yield lambda: [self._packed(*launches.pop(0)) for _ in range(len(launches))]

    def _packed(self, kernel, programs, arguments):
        typed = zip(kernel.src.signature.values(), arguments, strict=True)
        passed = [(kind, value) for kind, value in typed if kind != "constexpr"]
        layout = "".join({"i32": "i", "fp64": "d"}.get(kind, "q") for kind, _ in passed)
        name = f"{kernel.name} {kernel.hash}"
        self.cubins[name] = kernel.asm["cubin"]
        parameters = struct.pack(layout, *(value for _, value in passed))
        return Launch(name, programs, 32 * kernel.metadata.num_warps, parameters)

    def code(self, names):
        return {name: self._read(name) for name in names}

    def _read(self, name):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(self.cubins[name])
            registers = re.search(r"REG:(\d+)", cuobjdump("-res-usage", file.name))[1]
            return Code(cuobjdump("-sass", file.name), int(registers))


def _count(launch, code, elements):
    """Over the warps of blocks from across the grid. A warp issues what its first thread does."""
    blocks = sorted({launch.blocks * (2 * i + 1) // 6 for i in range(3)})
    warps = range(0, launch.threads, 32 * (1 + launch.threads // 256))
    traces = [
        sass.follow(code.listing, launch.parameters, launch.threads, block, thread)
        for block in blocks
        for thread in warps
    ]
    per_element = launch.blocks * launch.threads / elements / len(traces)
    # An H100 gives registers out to warps in multiples of 8 a thread, in each of four quarters.
    resident_warps = min(64, 4 * (512 // (-(-code.registers // 8) * 8)))
    resident = resident_warps * 32 // launch.threads * launch.threads
    steady = [size for trace in traces for size in trace.bytes_in_flight]

    def issued(*names):
        return sum(trace.issued[name] for trace in traces for name in names) * per_element

    return {
        "instructions": sum(trace.issued.total() for trace in traces) * per_element,
        "bytes": sum(trace.bytes_moved for trace in traces) * per_element,
        "fp64": issued("DADD", "DMUL", "DFMA", "F2F"),
        "barriers": max(trace.issued["BAR"] for trace in traces),
        "registers": code.registers,
        "peak_kb": statistics.mean(trace.peak_bytes for trace in traces) * resident / 1024,
        "kb_while_computing": statistics.median(steady) * resident / 1024 if steady else math.nan,
    }


def count(back_end, cases):
    """For each case and dtype, the counts of each pass over the tensor, forward and backward."""
    passes = {}
    with back_end.recording() as take_launches:
        for case in cases:
            name, dtype = case.split("/")
            shape, function = CASES[name]
            # Never written, so they take no memory.
            x, other = (
                torch.empty(shape, dtype=getattr(torch, dtype)).requires_grad_() for _ in "ab"
            )
            table = torch.empty(shape[1], requires_grad=True)
            y = function(x, table, other)
            torch.autograd.grad(y, (x, table, other), x.detach(), allow_unused=True)
            passes[case] = (
                x.numel(),
                [each for each in take_launches() if "channels" not in each.name],
            )
    code = back_end.code({each.name for _, launches in passes.values() for each in launches})
    return {
        case: [_count(each, code[each.name], elements) for each in launches]
        for case, (elements, launches) in passes.items()
    }


def count_in_a_process(back_end, cases, folder):
    """The recorder has to load before the CUDA runtime, and Triton must not be interpreting."""
    recorder = Path(folder) / "launch_recorder.so"
    source = HERE / "launch_recorder.cpp"
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", recorder], check=True)
    program = (
        "import json, sys; from support.machine_code import *; "
        f"print(json.dumps(count({back_end.title()}(), sys.argv[1:])))"
    )
    environment = {
        **os.environ,
        "LD_PRELOAD": str(recorder),
        "TRITON_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path]),
    }
    command = [sys.executable, "-c", program, *cases]
    return json.loads(subprocess.check_output(command, env=environment))


if __name__ == "__main__":
    chosen = sys.argv[2:] or [
        f"{name}/{dtype}" for dtype in ("bfloat16", "float32") for name in CASES
    ]
    with tempfile.TemporaryDirectory() as folder:
        for case, passes in count_in_a_process(sys.argv[1], chosen, folder).items():
            for counts in passes:
                print(f"{case:<30}", *(f"{key} {value:<6.3g}" for key, value in counts.items()))

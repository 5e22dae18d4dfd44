"""Reads what the CUDA and Triton kernels compile to. None of this needs a GPU.

The bounds are counts, not timings. At an H100's 3 TB/s, a 16-bit kernel that reads one tensor and
writes one has about 45 instructions an element to spend, and a 32-bit one has 90.
"""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.table import each

from fused_act._core.extension import native

pytest.importorskip("triton")
from support import machine_code

# For each pass over the tensor, in bf16: the most instructions an element, and the bytes that an
# element moves, which shows that the thread was followed to its end. fp32 may take twice both.
MASK = 1 / 8
BOUNDS = {
    "relu": [(8, 4 + MASK), (9, 4 + MASK)],
    "sigmoid": [(14, 4), (14, 6)],
    "tanh": [(19, 4), (18, 6)],
    "gelu": [(22, 4), (33, 6)],
    "softplus": [(31, 4), (33, 6)],
    "swiglu": [(18, 6), (30, 10)],
    "residual_relu": [(14, 6 + MASK), (9, 4 + MASK)],
    "bias_gelu": [(25, 4), (36, 6)],
    "bias_relu_dropout": [(22, 4 + MASK), (14, 4 + MASK)],
    "batch_norm_7x7": [(25, 2), (25, 4), (25, 4), (25, 6)],
    "batch_norm_112x112": [(16, 2), (16, 4), (20, 4), (20, 6)],
    "batch_norm_residual": [(16, 2), (18, 6 + MASK), (20, 6 + MASK), (20, 6 + MASK)],
    "softmax_channels": [(35, 4), (35, 6)],
    "softmax_rows": [(28, 4), (28, 6)],
}


def require_cuda_code():
    kernels = machine_code.resources(native.__file__) if native.WITH_CUDA else {}
    if not kernels:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the build has no code for sm_90")
    return kernels


def test_cuda_kernels_do_not_spill():
    kernels = require_cuda_code()
    assert len(kernels) > 300
    # In fp64, a whole chain with learned parameters has more operands than fit in registers.
    spilling = [name for name, (_, stack) in kernels.items() if stack]
    assert not [name for name in spilling if not re.search(r"(Prelu|Snake)Ed", name)]


def objections(case, counts, bounds):
    name, dtype = case.split("/")
    instructions, moved = (bound * (2 if dtype == "float32" else 1) for bound in bounds)
    if counts["instructions"] > instructions:
        yield f"{counts['instructions']:.1f} instructions an element"
    if not moved - 2 * MASK <= counts["bytes"] <= 1.5 * moved:  # Tables come on top.
        yield f"{counts['bytes']:.2f} bytes an element"
    if counts["fp64"] > 0.3:
        yield f"{counts['fp64']:.2f} fp64 instructions an element"
    if counts["barriers"] > 40:
        yield "barriers inside its loop"
    # Softmax holds a whole line, and a 7x7 thread has only a few batches.
    streams = not name.startswith("softmax") and name != "batch_norm_7x7"
    in_flight = counts["kb_while_computing"]
    if streams and not math.isnan(in_flight) and in_flight < 48:
        yield f"{in_flight:.0f} KB in flight while it computes"
    if counts["peak_kb"] < (32 if name == "softmax_channels" else 48):
        yield f"{counts['peak_kb']:.0f} KB in flight at most"


@each("back_end", ["cuda", "triton"])
@each("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_instructions_and_loads_in_flight(back_end, dtype, tmp_path):
    cases = [f"{name}/{dtype}" for name in BOUNDS]
    if back_end == "cuda":
        require_cuda_code()
    counted = machine_code.count_in_a_process(back_end, cases, tmp_path)
    assert [
        f"{case}, pass {index}: {objection}"
        for case in cases
        for index, pair in enumerate(zip(counted[case], BOUNDS[case.split("/")[0]], strict=True))
        for objection in objections(case, *pair)
    ] == []


COMPILE = """
import json, sys, torch
from support import triton_compiler
from fused_act import functional as ours
from fused_act._core.records import NAMED

def train(function, *shape, dtype=torch.bfloat16):
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    bias = torch.randn(shape[1], requires_grad=True)
    y = function(x, bias)
    torch.autograd.grad(y, (x, bias), torch.ones_like(y), allow_unused=True)

def chain(x, bias):
    return ours.relu(x, bias=bias, bias_dim=1, dropout=0.1)

def twice(function):
    def slopes(x, bias):
        y = function(x)
        return torch.autograd.grad(y, x, y, create_graph=True)[0]
    return slopes

def compiled():
    return list({id(launch.kernel): launch.kernel for launch in launches}.values())

with triton_compiler.recorded_launches(getattr(triton_compiler, sys.argv[1])) as launches:
    train(chain, 64, 64)
    train(chain, 16, 4, 512, dtype=torch.float64)
    train(lambda x, b: ours.gelu(x, bias=b, residual=x, gate=x, gain=2, clamp=1), 64, 64)
    train(lambda x, b: ours.batch_norm_act(x, None, None, b, b, True, residual=x), 64, 64)
    train(lambda x, b: ours.snake(x, b, b + 1, bias=b, dropout=0.1), 64, 64)
    train(lambda x, b: ours.group_norm_act(x.permute(0, 2, 1), 2), 4, 64, 16)
    train(lambda x, b: ours.log_softmax(x, 1), 64, 64)
    for shape in ((64, 64), (2, 70000), (2, 16, 64)):
        train(lambda x, b: ours.softmax(x, 1), *shape)
    for name, dtype in zip(NAMED, [torch.float16, torch.float32, torch.float64] * len(NAMED)):
        ours.glu(torch.randn(64, 64, dtype=dtype), 1, name)
    for function in (ours.gelu, ours.tanh, ours.glu, lambda x: ours.gated_tanh(x, x)):
        train(twice(function), 64, 64)
    aligned = compiled()
    for rows in (300, 1111, 4096):
        for width in (5, 64, 129, 1000):
            train(chain, rows, 8 * width)
    variants = len(compiled()) - len(aligned)
    train(chain, 37, 5)
    train(lambda x, b: ours.sigmoid(x), 64, 64)
code = [(kernel.name, kernel.asm[sys.argv[2]]) for kernel in (*aligned, launches[-2].kernel)]
print(json.dumps({"code": code, "variants": variants}))
"""


def compile_for(target, language):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    command = [sys.executable, "-c", COMPILE, target, language]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    compiled = json.loads(result.stdout)
    assert compiled["variants"] <= 2
    assert len(compiled["code"]) > 30
    return compiled["code"]


@pytest.mark.slow
def test_triton_kernels_compile_to_wide_accesses_once_for_all_sizes():
    for name, ptx in compile_for("HOPPER", "ptx"):
        assert ".target sm_90" in ptx
        if name in ("elementwise_kernel", "softmax_kernel"):
            assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)


@pytest.mark.slow
def test_triton_kernels_compile_for_amd():
    kernels = compile_for("MI300", "amdgcn")
    for _, assembly in kernels:
        assert "gfx942" in assembly
        assert "ASMSTART" not in assembly
        assert not re.search(r"buffer_(load|store)", assembly)  # They reach only 2 GiB.
    _, sigmoid = kernels[-1]
    assert "v_exp_f32" in sigmoid
    assert "v_rcp_f32" in sigmoid

"""Reads what the CUDA and Triton kernels compile to for sm_90. None of this needs a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fused_act.extension import native

triton = pytest.importorskip("triton")
TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


def cuobjdump(*arguments):
    environment = {**os.environ, "PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        ["cuobjdump", *arguments], env=environment, capture_output=True, text=True
    ).stdout


@pytest.fixture(scope="module")
def cuda_kernels():
    """The bytes of stack that each kernel uses, by mangled name."""
    usage = cuobjdump("-res-usage", "-arch", "sm_90", native.__file__) if native.WITH_CUDA else ""
    kernels = {
        name: int(stack)
        for name, stack in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", usage)
    }
    if not kernels:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the build has no code for sm_90")
    return kernels


def test_cuda_kernels_do_not_spill(cuda_kernels):
    assert len(cuda_kernels) > 300
    assert not [name for name, stack in cuda_kernels.items() if stack]


def test_cuda_kernels_move_16_bytes_and_divide_only_in_their_set_up(cuda_kernels):
    names = [
        name
        for name in cuda_kernels
        if re.search(r"(Threshold|Tanh|Gelu)E(f|13__nv_bfloat16)", name)
    ]
    listing = cuobjdump("-sass", "-arch", "sm_90", "-fun", ",".join(names), native.__file__)
    bodies = listing.split("Function : ")[1:]
    assert len(bodies) == len(names) >= 32
    for body in bodies:
        assert "LDG.E.128" in body
        assert "STG.E.128" in body
        assert "CALL" not in body[body.index("LDG.E.128") : body.rindex("STG.E.128")]


COMPILE = """
import json, torch
from support.triton_compiler import compiled_kernels
from fused_act import functional as ours
from fused_act.activations import NAMED

def train(function, *shape, dtype=torch.bfloat16):
    x = torch.randn(shape, dtype=dtype, requires_grad=True)
    bias = torch.randn(shape[1], requires_grad=True)
    with compiled_kernels() as kernels:
        y = function(x, bias)
        torch.autograd.grad(y, (x, bias), torch.ones_like(y), allow_unused=True)
    return kernels

def chain(x, bias):
    return ours.relu(x, bias=bias, bias_dim=1, dropout=0.1)

kernels = train(chain, 64, 64) + train(chain, 16, 4, 520, dtype=torch.float64)
kernels += train(lambda x, b: ours.gelu(x, bias=b, residual=x, gate=x, gain=2, clamp=1), 64, 64)
kernels += train(lambda x, b: ours.batch_norm_act(x, None, None, b, b, True, residual=x), 64, 64)
for shape in ((64, 64), (2, 70000), (2, 16, 64)):
    kernels += train(lambda x, b: ours.softmax(x, 1), *shape)
for name, dtype in zip(NAMED, [torch.float16, torch.float32, torch.float64] * 9):
    with compiled_kernels() as more:
        ours.glu(torch.randn(64, 64, dtype=dtype), 1, name)
    kernels += more
def twice(function):
    def slopes(x, bias):
        y = function(x)
        return torch.autograd.grad(y, x, y, create_graph=True)[0]
    return slopes

for function in (ours.gelu, ours.tanh, ours.glu, lambda x: ours.gated_tanh(x, x)):
    kernels += train(twice(function), 64, 64)
sizes = [(rows, 8 * width) for rows in (300, 1111, 4096) for width in (5, 64, 129, 1000)]
variants = [kernel for size in sizes for kernel in train(chain, *size)]
for shape in ((4, 64), (4, 64, 16), (4, 64, 3, 8)):
    train(lambda x, b: ours.batch_norm_act(x, None, None, b, b, True, residual=x), *shape)
print(json.dumps({"ptx": [kernel.asm["ptx"] for kernel in kernels], "variants": len(variants)}))
"""


def test_triton_kernels_compile_to_wide_accesses_once_for_all_sizes(tmp_path):
    here = Path(__file__).parent
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = os.pathsep.join([str(here), *sys.path])
    result = subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]
    compiled = json.loads(result.stdout)
    assert compiled["variants"] <= 2
    assert len(compiled["ptx"]) > 30
    for ptx in compiled["ptx"]:
        assert ".target sm_90" in ptx
        if re.search(r"\.entry (flat|tiled|softmax)_kernel", ptx):
            assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", ptx)

"""What setup.py does with the toolkit that it finds. The compilers are stand-ins."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")

SUCCEEDS = """
case "$1" in -v | --version | -dump*) exec g++ "$@" ;; esac
while [ $# -gt 0 ]; do [ "$1" != -o ] || : >"$2"; shift; done
"""
FAILS = """
case "$1" in
  --version) echo "release {version}," ;;
  --list-gpu-code) echo sm_75 sm_80 sm_86 sm_90 sm_100 ;;
  *) echo "$@" >>"$0.log"; exit 1 ;;
esac
"""


def build(folder, **settings):
    (folder / "bin").mkdir()
    (folder / "include").mkdir()
    major = torch.version.cuda.split(".")[0]
    (folder / "include" / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {major}000")
    for name, script in (
        ("nvcc", FAILS.format(version=torch.version.cuda)),
        ("fake-g++", SUCCEEDS),
    ):
        (folder / "bin" / name).write_text(f"#!/bin/sh{script}")
        (folder / "bin" / name).chmod(0o755)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("FUSED_ACT_CUDA", "TORCH_CUDA_ARCH_LIST")
    }
    environment |= dict.fromkeys(("CC", "CXX"), str(folder / "bin" / "fake-g++"))
    environment |= {"CUDA_HOME": str(folder), "CUDA_VISIBLE_DEVICES": "", **settings}
    command = [sys.executable, "setup.py", "build_ext", "-b", folder / "lib", "-t", folder / "temp"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_a_toolkit_that_cannot_build_the_kernels_is_left_out(tmp_path):
    result = build(tmp_path)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "could not build the CUDA kernels" in result.stderr
    assert list((tmp_path / "lib" / "fused_act").glob("_C.*so"))
    asked = (tmp_path / "bin" / "nvcc.log").read_text().splitlines()[0].split()
    targets = [flag.rpartition("code=")[2] for flag in asked if flag.startswith("-gencode")]
    assert targets == ["sm_75", "sm_80", "sm_90", "sm_100"]


def test_unless_the_kernels_were_demanded(tmp_path):
    assert build(tmp_path, FUSED_ACT_CUDA="1").returncode != 0
    assert not list(tmp_path.glob("lib/fused_act/_C*"))


WITHOUT_THE_EXTENSION = """
import torch, fused_act
from fused_act._core.timing import kept_bytes

layers = [each for _ in range(4) for each in (torch.nn.Linear(256, 256), torch.nn.GELU())]
model, x = torch.nn.Sequential(*layers), torch.randn(1024, 256)
before = kept_bytes(lambda: model(x).sum(), x.device)
fused_act.convert(model)
assert kept_bytes(lambda: model(x).sum(), x.device) < 0.6 * before
assert "kept for backward" in fused_act.explain(model, x)
with fused_act.monitor(model) as health:
    fused_act.functional.relu(model(x)).sum().backward()
assert len(health.report().layers) == 4
"""


@pytest.mark.parametrize("compiler", ["no-such-c++", "false"])
def test_without_a_compiler_the_package_still_serves(tmp_path, compiler):
    environment = os.environ | {"CC": compiler, "CXX": compiler, "FUSED_ACT_CUDA": "0"}
    environment["PYTHONPATH"] = str(tmp_path)
    build = ["setup.py", "build", "--build-lib", tmp_path, "--build-temp", tmp_path / "temp"]
    subprocess.run([sys.executable, *build], cwd=ROOT, env=environment, check=True)
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_EXTENSION],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(f"unavailable: {compiler} could not build it") == 1

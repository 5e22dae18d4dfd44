"""The CUDA kernels, run on the host: the whole case table, under AddressSanitizer and UBSan."""

import subprocess
import sys

import pytest
import torch
from support import shim, targets

from fused_act import functional as ours


@pytest.mark.skipif(targets.HAS_GPU, reason="the kernels run on the device instead")
def test_the_case_table_under_the_shim(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "--targets=shim"]
    command += ["--exhaustive"] * pytestconfig.getoption("exhaustive")
    result = subprocess.run(
        command, cwd=shim.ROOT, env=shim.build(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


@pytest.mark.parametrize("size", [1, 1003])
@pytest.mark.only_on("shim")
def test_the_shim_sees_every_byte_that_is_written(target, size):
    ours.relu(torch.randn(size, requires_grad=True))
    assert shim.library().bytes_written() == 4 * size + (size + 7) // 8

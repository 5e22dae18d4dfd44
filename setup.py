"""Builds the extension against the installed torch, with the CUDA kernels if nvcc can."""

import os
import re
import shutil
import sys
from pathlib import Path

import torch
from setuptools import setup
from torch.utils import cpp_extension

# Fused multiply-adds are spelled out, so that a value is the same wherever it is computed.
CXX_FLAGS = ["-O2", "-g0", "-ffp-contract=off", "-fopenmp", "-fvisibility=hidden"]
if "clang" not in cpp_extension.get_cxx_compiler():
    # Vectorise small loops, and interleave the long dependent chains of a pack's vectors.
    CXX_FLAGS += [
        "-ftree-vectorize",
        "-fvect-cost-model=dynamic",
        "-fschedule-insns",
        "-fsched-pressure",
    ]
NVCC_FLAGS = ["-O3", "--fmad=false", "--expt-relaxed-constexpr"]
NVCC_FLAGS += ["-U__CUDA_NO_HALF_CONVERSIONS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("csrc").rglob(pattern))


def find_cuda_toolkit() -> Path | None:
    """One of torch's major CUDA version. torch guesses wrongly if nvcc is a wrapper script."""
    if torch.version.cuda is None or os.environ.get("FUSED_ACT_CUDA") == "0":
        return None
    for home in map(Path, filter(None, [cpp_extension.CUDA_HOME, "/usr/local/cuda"])):
        header = home / "include" / "cuda_runtime_api.h"
        if header.exists() and shutil.which("nvcc", path=home / "bin"):
            version = re.findall(r"#define CUDART_VERSION\s+(\d+)", header.read_text())[0]
            if int(version) // 1000 == int(torch.version.cuda.split(".")[0]):
                return home
    return None


def extension() -> object:
    options = {
        "name": "fused_act._C",
        "depends": files("*.h", "*.cuh"),
        "extra_compile_args": {"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
    }
    toolkit = find_cuda_toolkit()
    if toolkit is None:
        if os.environ.get("FUSED_ACT_CUDA") == "1":
            sys.exit(
                f"FUSED_ACT_CUDA=1, but no toolkit matches torch's CUDA ({torch.version.cuda})"
            )
        return cpp_extension.CppExtension(sources=files("*.cpp"), **options)
    cpp_extension.CUDA_HOME = str(toolkit)
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", "8.0+PTX")
    return cpp_extension.CUDAExtension(
        sources=files("*.cpp", "*.cu"), define_macros=[("FA_WITH_CUDA", None)], **options
    )


class BuildAndStamp(cpp_extension.BuildExtension):
    """Records the torch version beside the binary, for fused_act.extension to check."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.force = True  # ninja decides what is stale.
        self.build_temp = f"{self.build_temp}-torch{torch.__version__}"

    def run(self) -> None:
        super().run()
        binary = Path(self.get_ext_fullpath("fused_act._C"))
        binary.with_name("_C.torch_version").write_text(torch.__version__)


os.environ.setdefault("MAX_JOBS", str(os.cpu_count()))
setup(ext_modules=[extension()], cmdclass={"build_ext": BuildAndStamp})

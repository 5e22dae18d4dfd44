"""Builds the extension against the installed torch, with the CUDA kernels if nvcc can.

If it cannot be built at all, the package is installed without it, and keeps the reason.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

# Fused multiply-adds are spelled out, so that a value is the same wherever it is computed.
CXX_FLAGS = ["-O2", "-g0", "-ffp-contract=off", "-fopenmp-simd", "-fvisibility=hidden"]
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

# Code for a generation's first GPU runs on its later ones: T4, A100 to RTX 40, H100, B200, RTX 50.
# There is no PTX, which a newer GPU's driver would take a minute to compile. Triton serves those.
GENERATIONS = (75, 80, 90, 100, 120)

HOST_SOURCES = ("cpu/*.cpp", "with_torch.cpp")

CUDA_IS_REQUIRED = os.environ.get("FUSED_ACT_CUDA") == "1"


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


def flags_for_every_generation(toolkit: Path) -> list[str]:
    """The kernels use nothing newer than sm_80, so the later generations share its front end."""
    nvcc = subprocess.run([toolkit / "bin" / "nvcc", "--list-gpu-code"], capture_output=True)
    return [
        f"-gencode=arch=compute_{min(number, 80)},code=sm_{number}"
        for number in GENERATIONS
        if f"sm_{number}".encode() in nvcc.stdout.split()
    ]


def extension(toolkit: Path | None) -> Extension:
    options = {
        "name": "fused_act._C",
        "depends": files("*.h", "*.cuh", "*.cpp"),
        "extra_compile_args": {"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        "define_macros": [],
        "optional": not CUDA_IS_REQUIRED,
    }
    if torch.version.cuda is not None:  # Triton's dropout needs torch's CUDA generator too.
        options["define_macros"].append(("FA_TORCH_HAS_CUDA", None))
        options["libraries"] = ["torch_cuda"]
    if toolkit is None:
        if CUDA_IS_REQUIRED:
            sys.exit(
                f"FUSED_ACT_CUDA=1, but no toolkit matches torch's CUDA ({torch.version.cuda})"
            )
        return cpp_extension.CppExtension(sources=files(*HOST_SOURCES), **options)
    cpp_extension.CUDA_HOME = str(toolkit)
    if not (torch.cuda.is_available() or os.environ.get("TORCH_CUDA_ARCH_LIST")):
        options["extra_compile_args"]["nvcc"] = NVCC_FLAGS + flags_for_every_generation(toolkit)
    options["define_macros"].append(("FA_WITH_CUDA", None))
    return cpp_extension.CUDAExtension(sources=files(*HOST_SOURCES, "*.cu"), **options)


class BuildAndStamp(cpp_extension.BuildExtension):
    """Records the torch version or the failure, for fused_act._core.extension to read."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.force = True  # ninja decides what is stale.
        self.build_temp = f"{self.build_temp}-torch{torch.__version__}"

    def build_extension(self, built: Extension) -> None:
        super().build_extension(built)
        self.failure = None  # setuptools swallows some errors of an optional extension.

    def build_extensions(self) -> None:
        (built,) = self.extensions
        self.failure = "compiling or linking failed"
        try:
            super().build_extensions()
        except Exception as error:  # torch, ninja and setuptools each raise their own kinds.
            if CUDA_IS_REQUIRED:
                raise
            self.failure = str(error).strip().partition("\n")[0]
        if self.failure is not None and ("FA_WITH_CUDA", None) in built.define_macros:
            print(
                f"fused_act: the toolkit in {cpp_extension.CUDA_HOME} could not build the CUDA "
                f"kernels ({self.failure}). Building without them; Triton will serve the GPU.",
                file=sys.stderr,
            )
            vars(built).update(vars(extension(None)))
            self.build_extensions()

    def run(self) -> None:
        super().run()
        binary = Path(self.get_ext_fullpath("fused_act._C"))
        stamp, failure = binary.with_name("_C.torch_version"), binary.with_name("_C.failure")
        binary.parent.mkdir(parents=True, exist_ok=True)
        if self.failure is None:
            stamp.write_text(torch.__version__)
            failure.unlink(missing_ok=True)
            return
        failure.write_text(f"{cpp_extension.get_cxx_compiler()} could not build it: {self.failure}")
        print(f"fused_act: no extension, as {failure.read_text()}", file=sys.stderr)
        for stale in (stamp, binary):
            stale.unlink(missing_ok=True)


os.environ.setdefault("MAX_JOBS", str(os.cpu_count()))
setup(ext_modules=[extension(find_cuda_toolkit())], cmdclass={"build_ext": BuildAndStamp})

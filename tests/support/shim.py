"""Builds the CUDA sources for the host, with sanitizers, behind shim.h."""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

import ninja
from torch.utils.cpp_extension import include_paths

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "shim"
STORE_SIZES = ("1", "2", "4", "8", "16", "N")


def build():
    """Returns the environment that a process needs to load the library."""
    sanitize = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    flags = [
        "-std=c++20 -O0 -fPIC -ffp-contract=off",
        f"{sanitize} -fno-sanitize=vptr,null,pointer-overflow",
        "--param asan-instrumentation-with-call-threshold=0 --param asan-stack=0",
        "-Dalways_inline=unused",  # Inlining everything would take minutes.
        f"-include {HERE / 'shim.h'}",
        *(f"-isystem {path}" for path in include_paths()),
    ]
    wraps = " ".join(f"-Wl,--wrap=__asan_store{size}" for size in STORE_SIZES)
    sources = [*sorted((ROOT / "csrc" / "cuda").glob("*.cu")), HERE / "shim.cpp"]
    lines = [
        "rule compile",
        f"  command = g++ {' '.join(flags)} $extra -MMD -MF $out.d -c -x c++ $in -o $out",
        "  depfile = $out.d",
        "rule link",
        f"  command = g++ -shared {sanitize} {wraps} $in -o $out",
        f"build shim.so: link {' '.join(f'{source.stem}.o' for source in sources)}",
        *(f"build {source.stem}.o: compile {source}" for source in sources),
        "  extra = -O2 -fno-sanitize=all\n",
    ]
    BUILD.mkdir(parents=True, exist_ok=True)
    (BUILD / "build.ninja").write_text("\n".join(lines))
    subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-C", BUILD, f"-j{os.cpu_count()}"], check=True)
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    options = "detect_leaks=0:malloc_context_size=0"
    return {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}


@functools.cache
def library():
    loaded = ctypes.CDLL(str(BUILD / "shim.so"))
    loaded.kernels.restype = loaded.bytes_written.restype = ctypes.c_size_t
    return loaded

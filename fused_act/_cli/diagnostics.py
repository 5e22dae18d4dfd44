"""`python -m fused_act info` and `check`: what is usable here, and whether it is right."""

import importlib.metadata
import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .. import functional
from .._core import extension
from .._core.backends import CPP, NAMES, TRITON, backend
from .._core.chain import Chain
from .._core.extension import native
from .._core.records import NAMED
from .._core.routing import activate


def _version(package: str) -> str | None:
    found = importlib.metadata.distributions(name=package)
    return next((distribution.version for distribution in found), None)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"


def machine(device: torch.device) -> dict[str, str | None]:
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "instruction_set": native.instruction_set() if native else None,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _version("triton"),
        "fused_act": _version("fused-act"),
    }


def usable_backends() -> list[tuple[str, torch.device]]:
    """Each back end that has kernels here, with a device that it serves."""
    devices = [
        torch.device("cpu"),
        *(torch.device("cuda", i) for i in range(torch.cuda.device_count())),
    ]
    pairs = ((index, device) for device in devices for index in (CPP, TRITON))
    return [
        (NAMES[index], device) for index, device in pairs if native and native.serves(index, device)
    ]


def info() -> int:
    facts = machine(torch.device("cpu"))
    built = native and f"CPU kernels, {'with' if native.WITH_CUDA else 'without'} CUDA kernels"
    facts["extension"] = built or extension.problem
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    facts["gpus"] = ", ".join(gpus)
    facts["back_ends"] = ", ".join(
        [*(f"{name} on {on}" for name, on in usable_backends()), "torch"]
    )
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<17}{value or 'none'}")
    return 0


def _alone(name: str, x: Tensor, bias: Tensor, other: Tensor) -> Tensor:
    return activate(NAMED[name], x)


_CHECKED: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    **{name: partial(_alone, name) for name in NAMED if name != "step_straight_through"},
    "every fusion": lambda x, bias, other: activate(
        NAMED["silu"], x, False, Chain(bias, 1, other, other, 1.5, 2.0, 0.25)
    ),
    "prelu": lambda x, bias, other: functional.prelu(x, bias),
    "snake": lambda x, bias, other: functional.snake(x, bias.exp(), bias.abs() + 1),
    "log_softmax": lambda x, bias, other: functional.log_softmax(x, 1),
    "group_norm_act": lambda x, bias, other: functional.group_norm_act(x, 1, bias, bias),
    "softmax": lambda x, bias, other: functional.softmax(x, 1),
    "batch_norm_act": lambda x, bias, other: functional.batch_norm_act(
        x, None, None, bias, bias, True, activation="silu", residual=other
    ),
}


def _check_one(operation: Callable[..., Tensor], name: str, device: torch.device) -> None:
    def run(on: str, *operands: Tensor) -> Tensor:
        torch.manual_seed(0)
        with backend(on):
            return operation(*operands)

    def operands(rows: int, dtype: torch.dtype) -> list[Tensor]:
        torch.manual_seed(1)
        shapes = ((rows, 5, 7), (5,), (rows, 5, 7))
        return [torch.randn(shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]

    torch.autograd.gradcheck(partial(run, name), operands(2, torch.float64), fast_mode=True)
    torch.autograd.gradgradcheck(partial(run, name), operands(2, torch.float64), fast_mode=True)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        inputs = operands(67, dtype)
        grad = torch.randn_like(inputs[0])
        ours, theirs = (
            (y, torch.autograd.grad(y, inputs[0], grad))
            for y in (run(name, *inputs), run("torch", *inputs))
        )
        tolerance = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=4 * tolerance)


def check() -> int:
    """Gradcheck, gradgradcheck and parity with plain ops, on every usable back end."""
    if native is None:
        print(extension.problem)
        return 1
    failures = 0
    for name, device in usable_backends():
        for label, operation in _CHECKED.items():
            try:
                _check_one(operation, name, device)
                outcome = "ok"
            except (AssertionError, RuntimeError) as error:
                failures += 1
                outcome = f"FAILED: {error}"
            print(f"{name} on {device}: {label:<16}{outcome}")
    print(f"{failures} checks failed" if failures else "All checks passed")
    return int(failures > 0)

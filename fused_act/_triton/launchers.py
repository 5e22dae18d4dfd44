"""The first launch of each kind, for csrc/python/triton_launch.h.

Each launcher takes the number of programs, that of warps and the kernel's arguments, whose tensors
are only typed pointers. It returns the compiled kernel.
"""

from functools import partial
from typing import Any

import torch

from .._core.extension import native
from . import activations, pipeline
from .channels import channels_kernel
from .elementwise import elementwise_kernel
from .groups import groups_kernel
from .softmax import merge_summaries_kernel, softmax_kernel


def _start(kernel: Any, programs: int, warps: int, arguments: tuple[Any, ...]) -> Any:
    for pointer in (each for each in arguments if isinstance(each, torch.Tensor)):
        # It stands for a tensor of any size. On AMD, a small one would get 32-bit offsets.
        vars(pointer)["ptr_range"] = lambda: 2**62
    # Fused multiply-adds are spelled out, so that backward recomputes what forward computed.
    return kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=False)


channels = partial(_start, channels_kernel)
groups = partial(_start, groups_kernel)
softmax = partial(_start, softmax_kernel)
merge_summaries = partial(_start, merge_summaries_kernel)


def elementwise(programs: int, warps: int, arguments: tuple[Any, ...]) -> Any:
    """The activation comes as its position among the extension's, and goes on as functions."""
    given = dict(zip(elementwise_kernel.arg_names, arguments, strict=True))
    name = list(native.KERNELS)[given["ACTIVATION"]]
    features, direction = given["FEATURES"], given["PASS"]
    if direction != pipeline.FORWARD and features & pipeline.FROM_OUTPUT.value:
        name += "_at_output"
    given["ACTIVATION"] = given["MORE"] = getattr(activations, name)
    if direction == pipeline.DOUBLE_BACKWARD and given["SHAPE"] >= pipeline.SMOOTH:
        given["MORE"] = getattr(activations, f"{name}_second_derivative")
    elif features & pipeline.WITH_LEARNED.value:
        given["MORE"] = getattr(activations, f"{name}_gradients")
    return _start(elementwise_kernel, programs, warps, tuple(given.values()))


def load_a_kernel() -> None:
    """Takes every step of a first launch on the current device, but the launch itself."""
    merge_summaries_kernel.warmup(torch.float32, 2, grid=(1,))[1, 1, 1]

"""The cases of the suite, with the ratio to eager that each is meant to reach."""

import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fused_act._cli.cases import Case
from fused_act._cli.patterns import PATTERNS, has_mode
from fused_act._core.records import RECORDS

LEVEL = 0.97
SEED = 270110101

CORE = ("relu", "leaky_relu", "sigmoid", "tanh")
PLAIN = [name for name in RECORDS if name in PATTERNS and PATTERNS[name].group == "plain"]
# torch has no op for these.
SPELLED_OUT = {"quick_gelu": 2.0, "softcap": 2.0, "snake": 4.0}
CHAINS = {"bias_leaky_relu_gain": 3.0, "gated_tanh": 3.0, "bias_relu_dropout": 10.0}
CHAINS["bias_dropout_skip"] = 8.0
SAMPLE = ("relu", "tanh", "gelu", "bias_leaky_relu_gain", "swiglu", "softmax", "batch_norm_relu")
RESNET50 = ((64, 112, 112), (256, 56, 56), (128, 28, 28), (1024, 14, 14), (512, 7, 7), (2048, 7, 7))
UNET = ((128, 64, 64), (256, 32, 32), (512, 16, 16), (512, 8, 8))
TINY = (4, 64)
COMPILE = ("compile",)
DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
# torch hands GELU to oneDNN and tanh to MKL, which choose their instructions for themselves.
WITHOUT_AVX = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}
ONLY_AVX2 = dict.fromkeys(WITHOUT_AVX, "AVX2") | {"ATEN_CPU_CAPABILITY": "avx2"}
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}

Changes = dict[str, dict[str, Any]]
"""The fields of a case that each column changes."""


class Entry(NamedTuple):
    case: Case
    target: float | None = None
    peers: tuple[str, ...] = ()
    """Besides eager: "compile", "ours_compiled", or "eager_again" as a check on the method."""
    column: str | None = None
    """Where the section's table is a grid, with a line for each pattern."""
    measures_peak: bool = False


class Section(NamedTuple):
    entries: list[Entry]
    environment: dict[str, str] | None = None


def _cpu_targets() -> Iterator[Entry]:
    sizes = {f"2^{10 + bits}": (1 << bits, 1024) for bits in (8, 10, 12)}
    sizes = {"256": TINY, **sizes, "2^24": (4096, 4096)}
    middle = {name: 2.0 if name in ("tanh", "elu", "selu", "mish") else LEVEL for name in PLAIN}
    targets = {name: (0.9, *[target] * 3, 2.0) for name, target in middle.items()}
    targets |= {name: (2.0, *[target] * 4) for name, target in CHAINS.items()}
    targets |= {name: (0.9, *[target] * 4) for name, target in SPELLED_OUT.items()}
    for name, by_size in targets.items():
        for (column, shape), target in zip(sizes.items(), by_size, strict=True):
            yield Entry(Case(name, shape), target, column=column)
    for shape in (
        (1 << 18, 2),
        (1 << 16, 10),
        (1 << 13, 128),
        (1024, 1024),
        (64, 50257),
        (2, 10**6),
    ):
        yield Entry(Case("softmax", shape), LEVEL)
    for name in ("softmax", "log_softmax", "softmin"):
        yield Entry(Case(name, (8, 21, 128, 128)), LEVEL)
    yield Entry(Case("log_softmax", (64, 50257)), LEVEL)


def _gpu_targets() -> Iterator[Entry]:
    large = {
        "relu": 1.15,
        "leaky_relu": 1.15,
        "residual_relu": 1.5,
        "bias_relu": 2.0,
        "swiglu": 1.7,
    }
    large |= {"bias_leaky_relu_gain": 2.8, "bias_relu_dropout": 3.0}
    large |= dict.fromkeys(("sigmoid", "tanh", "gelu", "silu", "softmax"), LEVEL)
    for name, target in large.items():
        for backend in ("cpp", "triton"):
            yield Entry(Case(name, (16384, 4096), "bfloat16", backend=backend), target, COMPILE)


def _gpu_tiny() -> Iterator[Entry]:
    for name in (*CORE, "gelu", "softmax", *CHAINS):
        yield Entry(Case(name, (64, 1024), "bfloat16"), 2.0 if name in CHAINS else LEVEL, COMPILE)
    yield Entry(Case("relu", (64, 1024), "bfloat16", backend="triton"))


def _gpu_softmax() -> Iterator[Entry]:
    rows = [((1 << 26) // length, length) for length in (10, 128, 1024, 16384, 50257, 1 << 17)]
    for shape in (*rows, (128, 21, 128, 128)):
        for backend in ("cpp", "triton"):
            yield Entry(Case("softmax", shape, "bfloat16", backend=backend), LEVEL, COMPILE)


def _batch_norm(batch: int, dtype: str, peers: tuple[str, ...] = ()) -> Iterator[Entry]:
    """As under autocast. There fp16 reaches cuDNN, and bf16 does not."""
    for layout in ("contiguous", "channels_last"):
        for shape in RESNET50:
            ends_block = shape[0] in (256, 1024, 2048)
            name = "batch_norm_residual_relu" if ends_block else "batch_norm_relu"
            case = Case(name, (batch, *shape), dtype, layout=layout, wide_parameters=True)
            yield Entry(case, 1.5, peers)
        for shape in UNET:
            case = Case("group_norm_silu", (batch, *shape), dtype, layout=layout)
            yield Entry(case, 1.7, peers)


def _awkward_shape(draw: random.Random, size: int, is_image: bool) -> tuple[int, ...]:
    if not is_image:
        width = draw.choice((draw.randrange(33, 3000), 768, 4096))
        return max(2, size // width), width
    channels, side = draw.choice(((3, 224), (3, 33), (512, 7), (96, 14), (64, 56), (20, 27)))
    return max(2, size // (channels * side * side)), channels, side, side


def _wide(exponents: tuple[int, ...]) -> Iterator[Entry]:
    """Every pattern once in each band of sizes, with the rest drawn from the seed."""
    draw = random.Random(SEED)
    for name, pattern in PATTERNS.items():
        for exponent in exponents:
            is_image = draw.random() < 0.5
            shape = _awkward_shape(draw, int(2 ** (exponent + 2 * draw.random())), is_image)
            if not pattern.keeps_shape:
                shape = (shape[0], shape[1] + shape[1] % 2, *shape[2:])
            layouts = ["contiguous"] * 3 + ["chunked", "expanded_grad", "saturated"]
            layout = draw.choice(layouts + ["channels_last"] * 2 * is_image)
            dtype = draw.choice(["float32"] * 4 + ["bfloat16"] * 2 + ["float16", "float64"])
            mode = draw.choice(["train"] * 3 + ["inference"])
            yield Entry(Case(name, shape, dtype, mode=mode, layout=layout), 0.95, COMPILE)


def _variations(shape: tuple[int, ...], dtype: str, changes: Changes) -> Iterator[Entry]:
    """Every pattern, with one thing changed at a time."""
    modes = {
        "training": "train",
        "inference": "inference",
        "in place": "inplace",
        "double backward": "double_backward",
    }
    columns: Changes = {column: {"mode": mode} for column, mode in modes.items()}
    columns |= {column: {"dtype": other} for column, other in DTYPES.items() if other != dtype}
    for name in PATTERNS:
        for column, change in (columns | changes).items():
            if has_mode(name, change.get("mode", "train")):
                yield Entry(replace(Case(name, shape, dtype), **change), 0.95, column=column)


def _every_pattern(column: str) -> Iterator[Entry]:
    for name in PATTERNS:
        yield Entry(Case(name, (1024, 1024)), 0.95, column=column)


def _interfaces(shapes: tuple[tuple[int, ...], ...], dtype: str) -> Iterator[Entry]:
    for name, pattern in PATTERNS.items():
        if name in CORE or "convert" in pattern.interfaces:
            for shape in shapes:
                case = Case(name, shape, dtype)
                for way in pattern.interfaces:
                    yield Entry(replace(case, interface=way), column=way)
                yield Entry(replace(case, backend="torch"), column='"torch" back end')


def _scaling(row_counts: tuple[int, ...], dtype: str) -> Iterator[Entry]:
    for name in SAMPLE[::3]:
        for rows in row_counts:
            yield Entry(Case(name, (rows, 4096), dtype), measures_peak=True)


def _compiled() -> Iterator[Entry]:
    for name in ("relu", "bias_leaky_relu_gain", "swiglu", "batch_norm_relu"):
        for shape in ((32, 1024), (1024, 1024)):
            yield Entry(Case(name, shape), None, (*COMPILE, "ours_compiled", "eager_again"))


def shrunken(case: Case) -> Case:
    """To just over the size at which calls are chained."""
    rows = -(-(1 << 16) // math.prod(case.shape[1:])) + 1
    sizes = (min(rows, case.shape[0]), *case.shape[1:])
    while math.prod(sizes) > 1 << 18 and len(sizes) == 4:
        sizes = (*sizes[:2], -(-sizes[2] // 2), sizes[3]) if sizes[2] > 1 else sizes[:3]
    return replace(case, shape=(4, 64) if case.is_tiny else sizes)


def sections(device: str) -> dict[str, Section]:
    if device != "cpu":
        return {
            "targets": Section(list(_gpu_targets())),
            "tiny": Section(list(_gpu_tiny())),
            "softmax": Section(list(_gpu_softmax())),
            "batch_norm": Section(
                [*_batch_norm(128, "float16", COMPILE), *_batch_norm(128, "bfloat16")]
            ),
            "wide": Section(list(_wide((16, 21, 25)))),
            "variations": Section(
                list(_variations((8192, 4096), "bfloat16", {"Triton": {"backend": "triton"}}))
            ),
            "interfaces": Section(list(_interfaces(((64, 1024),), "bfloat16"))),
            "scaling": Section(list(_scaling((26214, 1 << 18), "bfloat16"))),
        }
    extra: Changes = {
        "1 thread": {"threads": 1},
        "double backward, bf16": {"mode": "double_backward", "dtype": "bfloat16"},
    }
    large = [Entry(Case(name, (4096, 4096))) for name in (*CORE, *CHAINS)]
    return {
        "targets": Section(list(_cpu_targets())),
        "batch_norm": Section(list(_batch_norm(16, "float32"))),
        "wide": Section(list(_wide((16, 19, 22)))),
        "wide_huge_pages": Section(list(_wide((16, 19, 22))), HUGE_PAGES),
        "variations": Section(list(_variations((1024, 1024), "float32", extra))),
        "avx2": Section(list(_every_pattern("AVX2")), ONLY_AVX2),
        "portable": Section(list(_every_pattern("portable")), WITHOUT_AVX),
        "interfaces": Section(list(_interfaces((TINY, (1024, 1024)), "float32"))),
        "scaling": Section(list(_scaling((4096, 16384, 40960), "float32"))),
        "compiled": Section(list(_compiled())),
        "huge_pages": Section(large, HUGE_PAGES),
    }

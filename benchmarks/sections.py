"""The cases of the suite, with the ratio to eager that each is meant to reach."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fused_act.bench.cases import Case
from fused_act.bench.patterns import PATTERNS

LEVEL = 0.97
SEED = 20270102

CORE = ("relu", "leaky_relu", "sigmoid", "tanh")
PLAIN = (*CORE, "elu", "selu", "threshold", "relu6", "gelu", "gelu_tanh", "silu", "softplus")
CHAINS = {"bias_leaky_relu_gain": 3.0, "gated_tanh": 3.0, "bias_relu_dropout": 10.0}
SAMPLE = ("relu", "tanh", "gelu", "bias_leaky_relu_gain", "swiglu", "softmax", "batch_norm_relu")
RESNET50 = ((64, 112, 112), (256, 56, 56), (128, 28, 28), (1024, 14, 14), (512, 7, 7), (2048, 7, 7))
TINY = (4, 64)
COMPILE = ("compile",)


class Entry(NamedTuple):
    case: Case
    target: float | None = None
    peers: tuple[str, ...] = ()
    """Besides eager: "compile", "ours_compiled", or "eager_again" as a check on the method."""


class Section(NamedTuple):
    entries: list[Entry]
    environment: dict[str, str] | None = None


def _cpu_targets() -> Iterator[Entry]:
    for name in PLAIN:
        yield Entry(Case(name, TINY), 0.9)
        for rows in (256, 1024, 4096):
            yield Entry(Case(name, (rows, 1024)), 2.0 if name in ("tanh", "elu", "selu") else LEVEL)
        yield Entry(Case(name, (4096, 4096)), 2.0)
    for name, target in CHAINS.items():
        yield Entry(Case(name, TINY), 2.0)
        for shape in ((256, 1024), (1024, 1024), (4096, 1024), (4096, 4096)):
            yield Entry(Case(name, shape), target)
    for shape in (
        (1 << 18, 2),
        (1 << 16, 10),
        (1 << 13, 128),
        (1024, 1024),
        (64, 50257),
        (2, 10**6),
    ):
        yield Entry(Case("softmax", shape), LEVEL)
    yield Entry(Case("softmax", (8, 21, 128, 128)), LEVEL)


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
    for backend in ("cpp", "triton"):
        for name, target in large.items():
            yield Entry(Case(name, (16384, 4096), "bfloat16", backend=backend), target, COMPILE)
        yield Entry(Case("relu", (1 << 18, 4096), "bfloat16", backend=backend), 1.15)
    for name in (*CORE, *CHAINS):
        yield Entry(Case(name, (64, 1024), "bfloat16"), 2.0 if name in CHAINS else LEVEL, COMPILE)


def _batch_norm(batch: int, dtype: str) -> Iterator[Entry]:
    for layout in ("contiguous", "channels_last"):
        for shape in RESNET50:
            ends_block = shape[0] in (256, 1024, 2048)
            name = "batch_norm_residual_relu" if ends_block else "batch_norm_relu"
            yield Entry(Case(name, (batch, *shape), dtype, layout=layout), 1.5)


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


def _variations(shape: tuple[int, ...]) -> Iterator[Entry]:
    for name in SAMPLE:
        case = Case(name, shape)
        yield from (Entry(replace(case, mode=mode)) for mode in ("inference", "double_backward"))
        yield from (
            Entry(replace(case, dtype=dtype)) for dtype in ("float64", "float16", "bfloat16")
        )
        yield Entry(replace(case, threads=1))
    yield from (Entry(Case(name, shape, mode="inplace")) for name in CORE)
    for name in ("relu", "bias_leaky_relu_gain"):
        for size in (TINY, shape):
            yield from (Entry(Case(name, size, interface=way)) for way in PATTERNS[name].interfaces)
            yield Entry(Case(name, size, backend="torch"))


def _compiled() -> Iterator[Entry]:
    for name in ("relu", "bias_leaky_relu_gain", "swiglu", "batch_norm_relu"):
        for shape in ((32, 1024), (1024, 1024)):
            yield Entry(Case(name, shape), None, (*COMPILE, "ours_compiled", "eager_again"))


def sections(device: str) -> dict[str, Section]:
    if device != "cpu":
        return {
            "targets": Section(list(_gpu_targets())),
            "batch_norm": Section(list(_batch_norm(128, "bfloat16"))),
            "wide": Section(list(_wide((16, 21, 26)))),
            "variations": Section(list(_variations((8192, 4096)))),
        }
    sample = [Entry(Case(name, (1024, 1024))) for name in SAMPLE]
    large = [Entry(Case(name, (4096, 4096))) for name in (*CORE, *CHAINS)]
    scaling = [
        Entry(Case(name, (rows, 4096)))
        for name in SAMPLE[::3]
        for rows in (1638, 4096, 16384, 40960)
    ]
    return {
        "targets": Section(list(_cpu_targets())),
        "batch_norm": Section(list(_batch_norm(16, "float32"))),
        "wide": Section(list(_wide((16, 19, 22)))),
        "variations": Section(list(_variations((1024, 1024)))),
        "scaling": Section(scaling),
        "compiled": Section(list(_compiled())),
        "huge_pages": Section(large, {"THP_MEM_ALLOC_ENABLE": "1"}),
        "portable": Section(sample, {"ATEN_CPU_CAPABILITY": "default"}),
    }

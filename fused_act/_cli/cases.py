"""One benchmark case: its tensors, its contenders, and the row of results."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.backends import backend
from .._core.timing import FEWEST_ROUNDS, Step, race, saved_storages
from .patterns import PATTERNS, Function, has_mode, in_place

MODES = ("train", "inference", "inplace", "double_backward")
LAYOUTS = ("contiguous", "channels_last", "chunked", "expanded_grad", "saturated")

_TINY, _TINY_ON_GPU = 1 << 12, 1 << 16
_CHAIN = 32
_GPU_CACHE_BYTES = 50 << 20


@dataclass(frozen=True)
class Case:
    pattern: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    device: str = "cpu"
    backend: str = "auto"
    interface: str | None = None
    mode: str = "train"
    layout: str = "contiguous"
    threads: int | None = None
    wide_parameters: bool = False
    """Tensors by channel are fp32, as under autocast. Only then can batch norm reach cuDNN."""

    @property
    def is_tiny(self) -> bool:
        """The call costs more than the kernel."""
        on_gpu = torch.device(self.device).type == "cuda"
        return math.prod(self.shape) <= (_TINY_ON_GPU if on_gpu else _TINY)

    @property
    def depth(self) -> int:
        """Tiny calls are chained, or the autograd engine's fixed cost would hide them."""
        return _CHAIN if self.is_tiny and PATTERNS[self.pattern].keeps_shape else 1

    def _random(self, shape: Sequence[int], layout: str) -> Tensor:
        options: Any = {"dtype": getattr(torch, self.dtype), "device": self.device}
        if layout == "chunked":
            return torch.randn(*shape[:-1], 2 * shape[-1], **options).chunk(2, -1)[1]
        if layout == "channels_last":
            return torch.randn(shape[0], *shape[2:], shape[1], **options).movedim(-1, 1)
        return torch.randn(*shape, **options) * (50 if layout == "saturated" else 1)

    def tensors(self) -> tuple[list[Tensor], Tensor]:
        """The arguments, and the upstream gradient."""
        pattern = PATTERNS[self.pattern]
        arguments = []
        for kind in ("same", *pattern.operands):
            shape = self.shape if kind == "same" else self.shape[1:2]
            tensor = self._random(shape, self.layout if kind == "same" else "contiguous")
            tensor = tensor.float() if self.wide_parameters and kind != "same" else tensor
            tensor = tensor.abs() + 0.5 if kind == "parameter" else tensor
            is_statistic = kind in ("mean", "variance")
            arguments.append(tensor.abs() if is_statistic else tensor.detach().requires_grad_())
        shape = self.shape
        if not pattern.keeps_shape:
            shape = (shape[0], shape[1] // 2, *shape[2:])
        if self.layout == "expanded_grad":
            return arguments, arguments[0].new_ones(()).expand(shape)
        return arguments, self._random(shape, self.layout.replace("chunked", "contiguous"))

    def chained(self, function: Function) -> Function:
        def chain(x: Tensor, *operands: Tensor) -> Tensor:
            for _ in range(depth):
                x = function(x, *operands)
            return x

        depth = self.depth
        return function if depth == 1 else chain

    def run(self, function: Function, arguments: list[Tensor], grad: Tensor) -> Sequence[Tensor]:
        if self.mode == "inference":
            with torch.no_grad():
                return (function(*arguments),)
        leaves = [tensor for tensor in arguments if tensor.requires_grad]
        output = function(*arguments)
        if self.mode != "double_backward":
            return output, *torch.autograd.grad(output, leaves, grad)
        (first,) = torch.autograd.grad(output, leaves[0], grad.requires_grad_(), create_graph=True)
        # Not the input if it can be helped: along that, a norm's derivative cancels to 0.
        upstream = (grad if grad.shape == first.shape else leaves[0]).detach()
        return torch.autograd.grad(first, [leaves[0], grad], upstream, materialize_grads=True)


@contextlib.contextmanager
def _threads(count: int | None) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _verify(case: Case, ours: Function, eager: Function) -> None:
    """A wrong answer is not timed. Small errors and kinks are the tests' concern."""
    arguments, grad = case.tensors()
    got = case.run(ours, arguments, grad)
    exact = [t.detach().float().requires_grad_(t.requires_grad) for t in arguments]
    # Under a constant gradient, softmax's own is 0 but for rounding.
    cancels = case.pattern in ("softmax", "softmin") and case.layout == "expanded_grad"
    least = got[0].detach().float().norm().item() if cancels else 1e-20
    for actual, expected in zip(got, case.run(eager, exact, grad.float()), strict=True):
        if PATTERNS[case.pattern].is_random:
            if actual.shape != grad.shape:  # A few sums over other masks need not be alike.
                continue
            actual, expected = actual.abs().mean(), expected.abs().mean()
        error = (actual.float() - expected).norm() / expected.norm().clamp(min=least)
        if not error < (0.25 if PATTERNS[case.pattern].is_random else 0.05):
            raise AssertionError(f"{case} differs from eager PyTorch by {error:.1%}")


def _saved_bytes(function: Function, arguments: list[Tensor]) -> int:
    with saved_storages() as sizes:
        function(*arguments)
    return sum(sizes.values())


def _uses_cudnn(node: Any) -> bool:
    return node is not None and (
        "Cudnn" in node.name() or any(_uses_cudnn(earlier) for earlier, _ in node.next_functions)
    )


def contenders(case: Case) -> dict[str, Function]:
    pattern = PATTERNS[case.pattern]
    if case.interface not in (None, *pattern.interfaces):
        raise ValueError(f"{case.pattern} is timed through {', '.join(pattern.interfaces)} only")
    if not has_mode(case.pattern, case.mode):
        raise ValueError(f"{case.pattern} has no {case.mode} form to time")
    eager, ours = pattern.eager, pattern.interfaces[case.interface or pattern.usual_interface]
    if case.mode == "inplace":
        eager, ours = in_place(case.pattern)
    return {"ours": ours, "eager": eager}


def measure(
    case: Case,
    seconds: float,
    peers: dict[str, Function] | None = None,
    rounds: int = FEWEST_ROUNDS,
) -> dict[str, Any]:
    """Times ours beside eager, `peers` and a copy. Times are for one call.

    On a GPU, ratios compare the device's time, or the wall time for a tiny case.
    """
    pattern, functions = PATTERNS[case.pattern], {**contenders(case), **(peers or {})}
    torch.manual_seed(0)
    arguments, grad = case.tensors()
    on_gpu = grad.is_cuda
    copies = min(16, _GPU_CACHE_BYTES * 2 // grad.nbytes + 1) if on_gpu else 1
    inputs = [(arguments, grad), *(case.tensors() for _ in range(copies - 1))]

    def step(name: str, function: Function) -> Step:
        # Liger's backward writes over its inputs.
        own = [case.tensors() for _ in inputs] if name == "liger" else inputs
        chain, turns = case.chained(function), itertools.cycle(own)
        return lambda: case.run(chain, *next(turns))

    buffers = itertools.cycle([(torch.empty_like(g), torch.randn_like(g)) for _, g in inputs])
    steps = {name: step(name, function) for name, function in functions.items()}
    steps["copy"] = lambda: Tensor.copy_(*next(buffers))
    with _threads(case.threads), backend(case.backend):
        _verify(case, functions["ours"], functions["eager"])
        timings = race(steps, grad.device, seconds, rounds)
        saved = {name: _saved_bytes(functions[name], arguments) for name in ("ours", "eager")}
        threads = torch.get_num_threads()

    copy_rate = 2 * grad.nbytes / timings.pop("copy").seconds
    times = {name: timing.seconds / case.depth for name, timing in timings.items()}
    walls = {name: timing.wall_seconds / case.depth for name, timing in timings.items()}
    judged = walls if case.is_tiny else times
    trains = case.mode != "inference"
    moved = grad.nbytes * sum(pattern.streams[: 1 + trains])
    moved += grad.numel() * pattern.mask_bits * 2 // 8 * trains
    return {
        **asdict(case),
        "interface": case.interface or pattern.usual_interface,
        "threads": threads,
        "group": pattern.group,
        "seconds": times,
        "wall_seconds": walls if on_gpu else None,
        "by_wall_time": on_gpu and case.is_tiny,
        "spread": max(timings[name].spread for name in ("ours", "eager")),
        "gb_per_second": moved / times["ours"] / 1e9,
        "share_of_copy": moved / times["ours"] / copy_rate,
        "against_eager": judged["eager"] / judged["ours"],
        "eager_uses_cudnn": _uses_cudnn(functions["eager"](*arguments).grad_fn),
        "against_best": min(t for name, t in judged.items() if name != "ours") / judged["ours"],
        "saved_bytes": saved,
    }

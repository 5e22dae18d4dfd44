"""Times whole training steps, and measures their memory. Run nothing else meanwhile."""

import argparse
import copy
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import bfloat16
import torch
import torchvision
import turns
from architectures import ARCHITECTURES, HOME_MADE, IMAGE, PUBLIC, sample_input
from peers import OURS, PEERS, UNCOMPILED, is_product
from torch import Tensor, nn

import fused_act
from fused_act._cli.bench import steady_environment
from fused_act._core.timing import Timing, kept_bytes, peak_bytes, race

Timer = Callable[[], turns.Row]
Call = Callable[[Any, Tensor], Tensor]

LAYERS = {
    "Linear 512 to 2048": (partial(nn.Linear, 512, 2048), (128, 512)),
    "3x3 convolution, 64 channels": (partial(nn.Conv2d, 64, 64, 3, padding=1), (64, 56, 56)),
    "1x1 convolution, 32 to 128": (partial(nn.Conv2d, 32, 128, 1), (32, 56, 56)),
}


class Precision(NamedTuple):
    autocast: torch.dtype | None = None
    channels_last: bool = False


FP32, BF16 = Precision(), Precision(torch.bfloat16)
# Only fp16 in channels_last gets cuDNN's fastest batch norm.
FP16_CHANNELS_LAST = Precision(torch.float16, True)
WITH_BATCH_NORM = ("ResNet-50", "MobileNetV2", "EfficientNet-B0")
# Each takes a minute or more to compile.
COMPILED = ("BERT", "GPT-2", "Llama", "ViT-S", "ConvNeXt-atto", "ResNet-50")
SMALL = ("BERT", "Llama", "ViT-S", "ResNet-50", "MobileNetV2", *HOME_MADE)


class Workload(NamedTuple):
    x: Tensor
    precision: Precision
    call: Call = lambda model, x: model(x)

    def forward(self, model: Any) -> Tensor:
        dtype = self.precision.autocast
        with torch.autocast(self.x.device.type, dtype, dtype is not None):
            return self.call(model, self.x)

    def loss(self, model: Any) -> Tensor:
        return self.forward(model).square().mean()

    def training_step(self, model: Any) -> Callable[[], object]:
        parameters = [each for each in model.parameters() if each.requires_grad]
        return lambda: torch.autograd.grad(self.loss(model), parameters, allow_unused=True)

    def inference(self, model: Any) -> Callable[[], object]:
        return torch.no_grad()(partial(self.forward, model.eval()))

    def peak_bytes(self, model: Any) -> int:
        """The first step leaves the parameters' gradients in place, so they do not count."""

        def step() -> None:
            self.loss(model).backward()

        step()
        peak = peak_bytes(step, self.x.device)
        model.zero_grad()
        return peak


def batch_shape(
    batch: int, sample: tuple[int, ...], options: argparse.Namespace
) -> tuple[int, ...]:
    if not options.rehearse:
        return batch, *sample
    return 1, *sample


def prepare_model(
    name: str,
    batch: int | None,
    kinds: tuple[str, ...],
    precision: Precision,
    options: argparse.Namespace,
    trains: bool = True,
) -> Timer:
    spec, device = ARCHITECTURES[name], torch.device(options.device)
    if device.type == "cpu" and precision == BF16 and not bfloat16.is_native():
        bfloat16.compute_in_fp32()  # This process runs no other model.
    torch.manual_seed(0)
    shape = batch_shape(batch or spec.batches[device.type != "cpu"], spec.sample, options)
    x, eager = sample_input(spec, shape).to(device), spec.build().to(device).train()
    if precision.channels_last:
        x, eager = (each.to(memory_format=torch.channels_last) for each in (x, eager))
    models = {kind: PEERS[kind](copy.deepcopy(eager), spec) for kind in kinds}
    with torch.no_grad():
        outputs = [spec.call(copy.deepcopy(models[kind]).eval(), x[:2]) for kind in kinds[:2]]
        torch.testing.assert_close(*outputs, rtol=1e-2, atol=1e-2 * outputs[0].abs().max().item())
    workload = Workload(x, precision, spec.call)
    if device.type != "cpu":  # Compiles, and loads the libraries' kernels, while others do too.
        for kind, model in models.items():
            (workload._replace(x=x[:2]) if kind in UNCOMPILED else workload).training_step(model)()
    return partial(time_models, name, models, workload, options, trains)


def prepare_layer(
    name: str, batch: int, precision: Precision, options: argparse.Namespace
) -> Timer:
    """`convert` moves a layer's bias into the activation. This is the case for that."""
    build, sample = LAYERS[name]
    layer = build().to(options.device)
    models = {
        "eager": nn.Sequential(layer, nn.ReLU(True)),
        "bias kept": nn.Sequential(layer, fused_act.nn.ReLU(True)),
        "bias moved": fused_act.convert(
            nn.Sequential(copy.deepcopy(layer), nn.ReLU(True)), recompute=False
        ),
    }
    x = torch.randn(batch_shape(batch, sample, options), device=options.device)
    return partial(time_models, name, models, Workload(x, precision), options)


def clocks(timings: dict[str, Timing], device: torch.device) -> turns.Row:
    """A step is judged by the wall. On a GPU, the device's share of that is given too."""
    row = {"seconds": {kind: timing.wall_seconds for kind, timing in timings.items()}}
    if device.type != "cpu":
        row["device_seconds"] = {kind: timing.seconds for kind, timing in timings.items()}
    return row


def time_models(
    name: str,
    models: dict[str, Any],
    workload: Workload,
    options: argparse.Namespace,
    trains: bool = True,
) -> turns.Row:
    device, step_of = workload.x.device, workload.training_step if trains else workload.inference
    steps = {kind: step_of(model) for kind, model in models.items()}
    timings = race(steps, device, options.seconds, turns.rounds(options))
    row = {
        "model": name,
        "batch": len(workload.x),
        **clocks(timings, device),
        "spread": max(timing.spread for timing in timings.values()),
    }
    if trains:
        row["kept_bytes"] = {
            kind: kept_bytes(partial(workload.loss, model), device)
            for kind, model in models.items()
        }
        row["peak_bytes"] = {kind: workload.peak_bytes(model) for kind, model in models.items()}
    if trains and device.type == "cpu" and workload.precision == FP32:
        row["products_share"] = products_share(steps["eager"])
    return row


def products_share(step: Callable[[], object]) -> float:
    """Of the step's time. `convert` leaves that part as it is."""
    with torch.profiler.profile() as profile:
        start = time.perf_counter()
        step()
        seconds = time.perf_counter() - start
    events = (event for event in profile.key_averages() if is_product(event.key))
    return sum(event.self_cpu_time_total for event in events) / 1e6 / seconds


def measure_monitor(precision: Precision, options: argparse.Namespace) -> dict[str, Any]:
    """By default one step in ten is sampled, so the two kinds are timed apart and weighted."""
    device = torch.device(options.device)
    batch = 4 if device.type == "cpu" else 128
    model = torchvision.models.resnet18().to(device)
    x = torch.randn(batch_shape(batch, IMAGE, options), device=device)
    step = Workload(x, precision).training_step(model)

    def watched(every: int) -> Callable[[], None]:
        health = fused_act.monitor(model, every=every)

        def watched_step() -> None:
            with health:
                step()

        return watched_step

    steps = {"eager": step, "unsampled": watched(10**9), "sampled": watched(1)}
    timings = race(steps, device, 3 * options.seconds, turns.rounds(options))
    eager, unsampled, sampled = (timing.wall_seconds for timing in timings.values())
    seconds = {"eager": eager, "monitored": 0.1 * sampled + 0.9 * unsampled}
    return {
        "model": "ResNet-18",
        "batch": batch,
        "seconds": seconds,
        "spread": timings["eager"].spread,
    }


def prepare(job: Callable[[], Timer]) -> Timer:
    return job()


def prepare_monitor(precision: Precision, options: argparse.Namespace) -> Timer:
    return partial(measure_monitor, precision, options)


def main() -> None:
    options = turns.parser(__doc__, seconds=6).parse_args()
    on_cpu = options.device == "cpu"
    if on_cpu:
        steady_environment()
    usual = FP32 if on_cpu else BF16

    def models(
        names: Iterable[str],
        kinds: tuple[str, ...],
        precision: Precision,
        batch: int | None = None,
        trains: bool = True,
    ) -> list[Any]:
        return [
            partial(prepare_model, name, batch, kinds, precision, options, trains) for name in names
        ]

    known = {
        "autocast": models(PUBLIC, OURS, BF16),
        "models": models(PUBLIC, OURS, FP32),
        "peers": models(COMPILED, tuple(PEERS) if options.compile else UNCOMPILED, usual),
        "home_made": models(HOME_MADE, OURS, usual),
        "channels_last": models(() if on_cpu else WITH_BATCH_NORM, OURS, FP16_CHANNELS_LAST),
        "small_batch": models(SMALL, OURS, usual, 1),
        "inference": models(SMALL, OURS[:2], usual, 1, trains=False),
        "layers": [
            partial(prepare_layer, name, 8 if on_cpu else 128, usual, options) for name in LAYERS
        ],
        "monitor": [partial(prepare_monitor, usual, options)],
    }
    jobs = [(section, job) for section in options.sections or known for job in known[section]]
    for row in turns.run(options.device, prepare, jobs):
        print(row, flush=True)


if __name__ == "__main__":
    main()

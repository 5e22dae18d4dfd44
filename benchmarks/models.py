"""Times whole training steps: eager, converted and compiled. Run nothing else meanwhile."""

import argparse
import copy
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
import transformers
import turns
from torch import Tensor, nn

import fused_act
from fused_act.bench.command import steady_environment
from fused_act.bench.timing import Timing, peak_bytes, race, saved_storages

Timer = Callable[[], turns.Row]


class Vocoder(nn.Module):
    """Residual blocks of dilated convolutions after Leaky ReLUs, as in HiFi-GAN."""

    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        self.first = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, padding=d, dilation=d) for d in (1, 3, 5) * 2
        )
        self.second = nn.ModuleList(nn.Conv1d(channels, channels, 3, padding=1) for _ in self.first)

    def forward(self, x: Tensor) -> Tensor:
        for first, second in zip(self.first, self.second, strict=True):
            x = x + second(F.leaky_relu(first(F.leaky_relu(x, 0.1)), 0.1))
        return x


class Seq2Seq(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.t5 = transformers.T5Model(transformers.T5Config(vocab_size=1000, num_layers=2))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.t5(tokens, decoder_input_ids=tokens, use_cache=False).last_hidden_state


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
        config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
        self.llama = transformers.LlamaModel(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.llama(tokens, use_cache=False).last_hidden_state


def narrow_mlp() -> nn.Module:
    """So small that the cost of each call is all there is to time."""
    return nn.Sequential(*itertools.chain(*((nn.Linear(64, 64), nn.ReLU()) for _ in range(8))))


def mlp() -> nn.Module:
    blocks = [(nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.1)) for _ in range(4)]
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(512, 10))


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    batches: tuple[int, int, int]
    """Small; usual on a CPU; usual on a GPU."""
    takes_tokens: bool = False


IMAGE = (3, 224, 224)
MODELS = {
    "MLP": Model(mlp, (512,), (8, 1024, 65536)),
    "Narrow MLP": Model(narrow_mlp, (64,), (8, 4096, 1 << 18)),
    "TransformerEncoderLayer": Model(
        lambda: nn.TransformerEncoderLayer(512, 8, batch_first=True), (128, 512), (1, 8, 256)
    ),
    "T5": Model(Seq2Seq, (128,), (1, 4, 128), True),
    "Llama": Model(Decoder, (128,), (1, 8, 256), True),
    "VGG-16": Model(torchvision.models.vgg16, IMAGE, (1, 2, 64)),
    "SqueezeNet": Model(torchvision.models.squeezenet1_1, IMAGE, (1, 8, 256)),
    "HiFi-GAN-style stack": Model(Vocoder, (64, 4096), (1, 8, 256)),
    "ResNet-50": Model(torchvision.models.resnet50, IMAGE, (1, 4, 128)),
    "MobileNetV2": Model(torchvision.models.mobilenet_v2, IMAGE, (1, 8, 128)),
    "EfficientNet-B0": Model(torchvision.models.efficientnet_b0, IMAGE, (1, 8, 128)),
}


LAYERS = {
    "Linear 512 to 2048": (partial(nn.Linear, 512, 2048), (128, 512)),
    "3x3 convolution, 64 channels": (partial(nn.Conv2d, 64, 64, 3, padding=1), (64, 56, 56)),
    "1x1 convolution, 32 to 128": (partial(nn.Conv2d, 32, 128, 1), (32, 56, 56)),
}


class Precision(NamedTuple):
    autocast: torch.dtype | None = None
    channels_last: bool = False


# Only fp16 in channels_last gets cuDNN's fastest batch norm.
BF16, FP16_CHANNELS_LAST = Precision(torch.bfloat16), Precision(torch.float16, True)
WITH_BATCH_NORM = ("ResNet-50", "MobileNetV2", "EfficientNet-B0")


def forward(model: Any, x: Tensor, precision: Precision) -> Tensor:
    with torch.autocast(x.device.type, precision.autocast, precision.autocast is not None):
        return model(x)


def training_step(model: Any, x: Tensor, precision: Precision) -> Callable[[], object]:
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(forward(model, x, precision).square().mean(), parameters)


def batch_shape(
    batch: int, sample: tuple[int, ...], options: argparse.Namespace
) -> tuple[int, ...]:
    if not options.rehearse:
        return batch, *sample
    return (2, sample[0], 32, 32) if len(sample) == 3 else (2, *sample)


def prepare_model(
    name: str, batch: int, compiles: bool, precision: Precision, options: argparse.Namespace
) -> Timer:
    spec, device = MODELS[name], torch.device(options.device)
    torch.manual_seed(0)
    shape = batch_shape(batch, spec.sample, options)
    x = (torch.randint(1000, shape) if spec.takes_tokens else torch.randn(shape)).to(device)
    eager = spec.build().to(device)
    if precision.channels_last:
        x, eager = (each.to(memory_format=torch.channels_last) for each in (x, eager))
    models = {"eager": eager, "converted": fused_act.convert(copy.deepcopy(eager), x[:2])}
    with torch.no_grad():
        outputs = [copy.deepcopy(model).eval()(x[:2]) for model in models.values()]
        torch.testing.assert_close(*outputs, rtol=1e-2, atol=1e-2 * outputs[0].abs().max().item())
    if device.type != "cpu":  # Loads the libraries' kernels while others do too.
        for model in models.values():
            training_step(model, x[:2], precision)()
    if compiles:
        models["compile"] = torch.compile(copy.deepcopy(eager), dynamic=False)
    return partial(time_models, name, models, x, precision, options)


def prepare_layer(
    name: str, batch: int, precision: Precision, options: argparse.Namespace
) -> Timer:
    """`convert` moves a layer's bias into the activation. This is the case for that."""
    build, sample = LAYERS[name]
    layer = build().to(options.device)
    models = {
        "eager": nn.Sequential(layer, nn.ReLU(True)),
        "bias kept": nn.Sequential(layer, fused_act.nn.ReLU(True)),
        "bias moved": fused_act.convert(nn.Sequential(copy.deepcopy(layer), nn.ReLU(True))),
    }
    x = torch.randn(batch_shape(batch, sample, options), device=options.device)
    return partial(time_models, name, models, x, precision, options)


def clocks(timings: dict[str, Timing], device: torch.device) -> turns.Row:
    """A step is judged by the wall. On a GPU, the device's share of that is given too."""
    row = {"seconds": {kind: timing.wall_seconds for kind, timing in timings.items()}}
    if device.type != "cpu":
        row["device_seconds"] = {kind: timing.seconds for kind, timing in timings.items()}
    return row


def time_models(
    name: str, models: dict[str, Any], x: Tensor, precision: Precision, options: argparse.Namespace
) -> turns.Row:
    steps = {kind: training_step(model, x, precision) for kind, model in models.items()}
    timings = race(steps, x.device, options.seconds, turns.rounds(options))
    saved = {}
    for kind, model in models.items():
        with saved_storages(model.parameters()) as sizes:
            forward(model, x, precision)
        saved[kind] = sum(sizes.values())
    return {
        "model": name,
        "batch": len(x),
        **clocks(timings, x.device),
        "spread": max(timing.spread for timing in timings.values()),
        "saved_bytes": saved,
        "peak_bytes": {kind: peak_bytes(step, x.device) for kind, step in steps.items()},
    }


def measure_monitor(precision: Precision, options: argparse.Namespace) -> dict[str, Any]:
    """By default one step in ten is sampled, so the two kinds are timed apart and weighted."""
    device = torch.device(options.device)
    batch = 4 if device.type == "cpu" else 128
    model = torchvision.models.resnet18().to(device)
    x = torch.randn(batch_shape(batch, IMAGE, options), device=device)
    step = training_step(model, x, precision)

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
    usual = Precision() if on_cpu else BF16

    def models(names: Iterable[str], size: int, compiles: bool, precision: Precision) -> list[Any]:
        return [
            partial(prepare_model, name, MODELS[name].batches[size], compiles, precision, options)
            for name in names
        ]

    known = {
        "models": models(MODELS, 1 if on_cpu else 2, options.compile, usual),
        "channels_last": models(() if on_cpu else WITH_BATCH_NORM, 2, False, FP16_CHANNELS_LAST),
        "small_batch": models(MODELS, 0, False, usual),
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

"""Times whole training steps: eager, converted and compiled. Run nothing else meanwhile."""

import argparse
import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import results
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn

import fused_act
from fused_act.bench.command import isolated, steady_environment
from fused_act.bench.timing import race, saved_storages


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


def mlp() -> nn.Module:
    blocks = [(nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.1)) for _ in range(4)]
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(512, 10))


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    batches: tuple[int, int, int]
    """Small; usual on a CPU; usual on a GPU."""
    takes_tokens: bool = False
    compiles_on_cpu: bool = True


IMAGE = (3, 224, 224)
MODELS = {
    "MLP": Model(mlp, (512,), (8, 1024, 65536)),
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
    "EfficientNet-B0": Model(
        torchvision.models.efficientnet_b0, IMAGE, (1, 8, 128), compiles_on_cpu=False
    ),
}


def training_step(model: Any, x: Tensor) -> Callable[[], object]:
    parameters = list(model.parameters())
    return lambda: torch.autograd.grad(model(x).square().mean(), parameters)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Above what was allocated before the step."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measure_model(
    name: str, batch: int, compiles: bool, options: argparse.Namespace
) -> dict[str, Any]:
    spec, device = MODELS[name], torch.device(options.device)
    torch.manual_seed(0)
    shape = (batch, *spec.sample)
    x = (torch.randint(1000, shape) if spec.takes_tokens else torch.randn(shape)).to(device)
    eager = spec.build().to(device)
    models = {"eager": eager, "converted": fused_act.convert(copy.deepcopy(eager), x[:2])}
    with torch.no_grad():
        outputs = [copy.deepcopy(model).eval()(x[:2]) for model in models.values()]
        torch.testing.assert_close(*outputs, rtol=1e-2, atol=1e-2 * outputs[0].abs().max().item())
    if compiles and (spec.compiles_on_cpu or device.type != "cpu"):
        models["compile"] = torch.compile(copy.deepcopy(eager), dynamic=False)
    steps = {kind: training_step(model, x) for kind, model in models.items()}
    timings = race(steps, device, options.seconds)
    saved = {}
    for kind, model in models.items():
        with saved_storages(model.parameters()) as sizes:
            model(x)
        saved[kind] = sum(sizes.values())
    return {
        "model": name,
        "batch": batch,
        "seconds": {kind: timing.wall_seconds for kind, timing in timings.items()},
        "spread": max(timing.spread for timing in timings.values()),
        "saved_bytes": saved,
        "peak_bytes": {kind: peak_bytes(step, device) for kind, step in steps.items()},
    }


def measure_monitor(options: argparse.Namespace) -> dict[str, Any]:
    """By default one step in ten is sampled, so the two kinds are timed apart and weighted."""
    device = torch.device(options.device)
    batch = 4 if device.type == "cpu" else 128
    model = torchvision.models.resnet18().to(device)
    step = training_step(model, torch.randn(batch, *IMAGE, device=device))

    def watched(every: int) -> Callable[[], None]:
        health = fused_act.monitor(model, every=every)

        def watched_step() -> None:
            with health:
                step()

        return watched_step

    steps = {"eager": step, "sampled": watched(1), "unsampled": watched(10**9)}
    timings = race(steps, device, 6 * options.seconds)
    eager, sampled, unsampled = (timing.wall_seconds for timing in timings.values())
    seconds = {"eager": eager, "monitored": 0.1 * sampled + 0.9 * unsampled}
    return {
        "model": "ResNet-18",
        "batch": batch,
        "seconds": seconds,
        "spread": timings["eager"].spread,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["models", "small_batch", "monitor"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=6, help="for each model")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    steady_environment()
    usual = 1 if options.device == "cpu" else 2
    jobs = {
        "models": [
            (measure_model, name, model.batches[usual], options.compile)
            for name, model in MODELS.items()
        ],
        "small_batch": [
            (measure_model, name, model.batches[0], False) for name, model in MODELS.items()
        ],
        "monitor": [(measure_monitor,)],
    }
    for section in options.sections:
        rows = []
        for job in jobs[section]:
            rows.append(row := isolated(options.device, *job, options))
            print(row, flush=True)
            results.store(options.device, section, rows)


if __name__ == "__main__":
    main()

"""The monitor on pretrained models: healthy, and with each failure planted. It downloads 1.5 GB.

python -m support.pretrained [MODEL...]    # from tests/
"""

import contextlib
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision.transforms import v2

import fused_act

STEPS = 2


class Subject(NamedTuple):
    model: nn.Module
    loss: Callable[[int], torch.Tensor]
    """Of a step."""
    before: str
    activation: str
    after: str
    """The paths of an activation and of the layers around it."""


def _tokens(name):
    """Python's language reference, 512 tokens a step."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(topics["execmodel"].split())
    ).input_ids
    return torch.tensor(ids[: STEPS * 512]).view(STEPS, 2, 256)


def _text(name, kind, *paths):
    model, tokens = getattr(transformers, kind).from_pretrained(name), _tokens(name)
    return Subject(model, lambda step: model(tokens[step], labels=tokens[step]).loss, *paths)


def _crops():
    """Of scikit-learn's two photographs."""
    photos = [torch.tensor(each).permute(2, 0, 1) / 255 for each in load_sample_images().images]
    crop = v2.Compose([v2.RandomResizedCrop(224), v2.Normalize([0.45] * 3, [0.25] * 3)])
    return torch.stack([torch.stack([crop(each) for each in photos]) for _ in range(STEPS)])


def _vision(model, *paths):
    crops, labels = _crops(), torch.tensor([663, 985])

    def loss(step):
        output = model(crops[step])
        return F.cross_entropy(getattr(output, "logits", output), labels)

    return Subject(model, loss, *paths)


def _inside(block, *names):
    return (f"{block}.{name}" for name in names)


def _vit():
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    paths = [path for path, module in model.named_modules() if "GELU" in type(module).__name__]
    return _vision(model, *_inside(paths[5].rpartition(".")[0], "fc1", "activation_fn", "fc2"))


SUBJECTS = {
    "t5-small": lambda: _text(
        *("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        *_inside("encoder.block.2.layer.1.DenseReluDense", "wi", "act", "wo"),
    ),
    "distilbert": lambda: _text(
        *("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
        *_inside("distilbert.transformer.layer.2.ffn", "lin1", "activation", "lin2"),
    ),
    "distilgpt2": lambda: _text(
        *("distilbert/distilgpt2", "AutoModelForCausalLM"),
        *_inside("transformer.h.2.mlp", "c_fc", "act", "c_proj"),
    ),
    "vit-base": _vit,
    "resnet18": lambda: _vision(
        timm.create_model("resnet18.a1_in1k", pretrained=True),
        *_inside("layer2.1", "bn1", "act1", "conv2"),
    ),
}


def _kill_half(y):
    dim = 1 if y.dim() == 4 else -1
    return y.index_fill(dim, torch.arange(0, y.size(dim), 2), -100)


def _scaled_gradient(factor):
    return lambda y: y.register_hook(lambda grad: grad * factor) and y


# The problem, the layer whose output is changed, and the change.
FAILURES = {
    "dead units": ("dying", "before", _kill_half),
    "NaN": ("non-finite", "before", lambda y: y * torch.nan),
    "an infinite gradient": ("non-finite", "after", _scaled_gradient(torch.inf)),
    "large outputs": ("exploding", "before", lambda y: y * 1e7),
    "a large gradient": ("exploding", "after", _scaled_gradient(1e9)),
    "a small gradient": ("vanishing", "after", _scaled_gradient(1e-7)),
}


@contextlib.contextmanager
def planted(subject, side, change):
    layer = subject.model.get_submodule(getattr(subject, side))
    if side == "before":
        handle = layer.register_forward_hook(lambda module, args, y: change(y))
    else:
        handle = layer.register_forward_pre_hook(lambda module, args: change(args[0].clone()))
    with handle:
        yield


def verdicts(subject, steps):
    with fused_act.monitor(subject.model) as health:
        for step in range(steps):
            subject.loss(step).backward()
    report = health.report()
    return report, {path: layer.problems for path, layer in report.layers.items() if layer.problems}


def main(names):
    misses = 0
    for name in names:
        torch.manual_seed(0)
        subject = SUBJECTS[name]()
        # Backward still has to reach every layer, but need not find the weights' gradients.
        subject.model.eval().requires_grad_(False)
        next(subject.model.parameters()).requires_grad_()
        for parameter in subject.model.parameters():
            parameter.requires_grad |= parameter.dim() == 1
        trials = {"healthy": ({}, contextlib.nullcontext(), STEPS)} | {
            title: ({subject.activation: {problem}}, planted(subject, *how), 1)
            for title, (problem, *how) in FAILURES.items()
        }
        for title, (expected, context, steps) in trials.items():
            with context:
                report, found = verdicts(subject, steps)
            misses += found != expected
            print(f"{name}, {title}: {'right' if found == expected else f'WRONG: {found}'}")
            if title == "healthy" or found != expected:
                print(report, flush=True)
    return misses


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(SUBJECTS)))

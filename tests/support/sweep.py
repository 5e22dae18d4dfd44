"""Compares public architectures with their converted twins, and counts what was left to torch.

`python -m support.sweep [ARCHITECTURE...]` prints the table. The counts come from the autograd
graphs and the calls made, and so do not rest on what `explain` says.
"""

import copy
import sys
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import fused_act
from fused_act.conversion.analysis import sites
from fused_act.conversion.runtime import norms

from .models import fused_calls
from .zoo import ARCHITECTURES

REACH = 0.95
_ROW = "{:<36}{:>5} of{:>5} activations{:>5} of{:>5} norms{:>5} of{:>5} norms before a sum"
_ACTIVATIONS = (
    *("Relu", "Hardtanh", "LeakyRelu", "Threshold", "Elu"),
    *("Gelu", "Silu", "Softplus", "Sigmoid", "Tanh"),
    *("Hardswish", "Hardsigmoid", "Mish", "Celu", "LogSigmoid", "PreluKernel"),
)


class Reach(NamedTuple):
    fused_activations: int
    activations: int
    fused_norms: int
    norms: int
    """Those whose output is a supported activation's input."""
    fused_summed_norms: int
    summed_norms: int
    """Those with a residual sum between them and the activation."""


def _kind(node):
    return node.name().partition("Backward")[0]


def _sources(node):
    return [source for source, _ in node.next_functions if source is not None]


def _is_norm(node):
    return _kind(node) in ("NativeBatchNorm", "NativeGroupNorm")


def _norms(nodes):
    """How many activations follow a norm, and how many a sum that has one."""
    inputs = [_sources(node)[0] for node in nodes if _kind(node) in _ACTIVATIONS]
    sums = (node for node in inputs if _kind(node) == "Add")
    return sum(map(_is_norm, inputs)), sum(any(map(_is_norm, _sources(node))) for node in sums)


def _step(model, keywords):
    """The results, and the nodes of the graph."""
    torch.manual_seed(0)
    output = model(keywords["x"]) if "x" in keywords else model(**keywords)
    outputs = [y for y in tree_leaves(output) if torch.is_tensor(y) and y.requires_grad]
    nodes = list(seen := {y.grad_fn for y in outputs})
    for node in nodes:
        nodes += (fresh := set(_sources(node)) - seen)
        seen |= fresh
    weights = [torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape) for y in outputs]
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    return [*outputs, flat, *model.buffers()], nodes


def without_dropout(model):
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "drop" in name or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
    return model


def compare(name):
    """In training mode and float64. Some of these models round to float32 on the way."""
    torch.manual_seed(0)
    plain, keywords = ARCHITECTURES[name]()
    plain = without_dropout(plain).double().train()
    keywords = {key: x.double() if x.is_floating_point() else x for key, x in keywords.items()}
    converted = fused_act.convert(copy.deepcopy(plain))
    expected, before = _step(plain, keywords)
    with fused_calls() as calls:
        actual, after = _step(converted, keywords)
    for ours, theirs in zip(actual, expected, strict=True):
        scale = theirs.abs().max().item() if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6 * scale + 1e-12)
    activations, left = (sum(_kind(n) in _ACTIVATIONS for n in nodes) for nodes in (before, after))
    direct, summed = _norms(before)
    with_norms = [call for call in calls if call.startswith("norm") and "identity" not in call]
    with_sums = sum("residual" in call for call in with_norms)
    return Reach(
        activations - left, activations, len(with_norms) - with_sums, direct, with_sums, summed
    )


def main(names):
    # The configs are small, and reach is the question.
    sites.FEWEST_ELEMENTS = norms.FEWEST_IN_A_CHANNEL = fused_act._core.norms.FEWEST_IN_A_PLANE = 0
    warnings.simplefilter("ignore")
    rows = []
    for name in tqdm(names, disable=None):
        rows.append(compare(name))
        tqdm.write(_ROW.format(name, *rows[-1]))
    total = Reach(*map(sum, zip(*rows, strict=True)))
    shares = total.fused_activations / total.activations, total.fused_norms / max(total.norms, 1)
    print(_ROW.format(f"all {len(rows)}", *total))
    print(f"{shares[0]:.1%} of the activations, and {shares[1]:.1%} of the norms")
    return min(shares) < REACH


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(ARCHITECTURES)))

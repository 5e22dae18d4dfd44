"""Writes random module sources, and compares each converted module with its twin.

`python -m support.random_modules [COUNT]` tries the first COUNT seeds.
"""

import copy
import linecache
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import fused_act
from fused_act.conversion.analysis import sites
from fused_act.conversion.runtime import norms

from .models import fused_calls, results

_STEPS = (
    *("self.fc({})", "self.other({})", "self.norm({})", "self.wrapped({})", "self.stack({})"),
    *("self.relu({})", "self.relu_({})", "self.gelu({})", "self.silu_({})", "self.same({})"),
    *("self.idle({})", "F.dropout({}, 0.0)", "self.helper({})", "helper({}, self.gelu)"),
    *("F.relu({})", "F.relu({}).square()", "(torch.relu({}) ** 2)", "F.leaky_relu({}, 0.2)"),
    *("F.elu({})", "F.softplus({})", "{}.tanh()", "torch.sigmoid({})", "{}.relu_()"),
    *("({} + {})", "({} * {})", "({} + self.bias)", "({} * self.scale)", "{}.clamp(-1, 1)"),
    *("{}.add_({})", "self.doubled({})", "{}.T.contiguous().T", "({}[:1] + {})", "{}.view(4, 6)"),
    # With the usual eps, a few norms of a constant feature magnify rounding errors by 10^10.
    "F.batch_norm({}, self.norm.running_mean, self.norm.running_var, None, self.norm.bias, True, "
    "eps=0.1)",
)
_STATEMENTS = (
    *["{name} = {value}"] * 6,
    "{name} += {value}",
    "{name} *= {value}",
    "if self.scale > 1: {name} = {value}",
    "if self.scale < 1: {name} = {value}",
    "if self.absent is not None: {name} = self.absent({name})",
    "if self.idle is not None: {name} = self.idle({name})",
    "for _ in range(2): {name} = {value}",
    "with torch.no_grad(): self.bias.mul_(0.9)",
    "{name} = {name} - self.norm.running_mean.clone()",
)
_NAMES = "xyz"


def helper(x, activation):
    return activation(x) * 2


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.other, self.norm = nn.Linear(6, 6), nn.Linear(6, 6), nn.BatchNorm1d(6, 0.1)
        self.wrapped = nn.Sequential(nn.Linear(6, 6))
        self.stack = nn.Sequential(nn.SiLU(True), nn.Linear(6, 6), nn.Identity(), nn.ReLU(True))
        self.relu, self.relu_, self.gelu = nn.ReLU(), nn.ReLU(inplace=True), nn.GELU()
        self.silu_, self.same, self.idle = nn.SiLU(inplace=True), nn.Identity(), nn.Dropout(0.0)
        self.bias, self.scale, self.absent = nn.Parameter(torch.randn(6)), 1.5, None
        nn.init.normal_(self.norm.bias)  # Or a constant feature would land on ReLU's kink.

    def helper(self, x):
        return self.relu(self.fc(x))

    def doubled(self, x):
        return x.mul_(2)


def source(seed):
    draw = random.Random(seed)

    def value(depth, name):
        if depth == 0:
            return name
        operands = value(depth - 1, name), value(draw.randrange(depth), draw.choice(_NAMES))
        return draw.choice(_STEPS).format(*operands)

    lines, name = ["z = x - y"], "x"
    for _ in range(draw.randint(1, 6)):
        last, name = name, draw.choice((name, *_NAMES))
        lines.append(
            draw.choice(_STATEMENTS).format(name=name, value=value(draw.randint(1, 3), last))
        )
    lines.append(f"return {value(draw.randint(0, 2), name)} - {draw.choice(('0', *_NAMES))}")
    return "\n    ".join(["def forward(self, x, y):", *lines]) + "\n"


def compare(seed):
    """Returns how many calls were fused. A source that torch refuses to differentiate has none."""
    text, filename = source(seed), f"<random module {seed}>"
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    namespace = {"torch": torch, "F": F, "helper": helper}
    exec(compile(text, filename, "exec"), namespace)
    torch.manual_seed(seed)
    plain = type("Random", (Base,), {"forward": namespace["forward"]})().double()
    converted = fused_act.convert(copy.deepcopy(plain))
    inputs = torch.randn(2, 4, 6, dtype=torch.float64).unbind()

    def without_gradients(model):
        with torch.no_grad():
            arguments = [x.clone() for x in inputs]
            return model(*arguments), arguments, list(model.buffers())

    with fused_calls() as calls:
        for run in (without_gradients, lambda model: results(model, *inputs)):
            try:
                expected = run(plain)
            except RuntimeError:
                break
            torch.testing.assert_close(
                run(converted), expected, rtol=1e-7, atol=1e-7, msg=lambda why: f"{why}\n{text}"
            )
    return len(calls)


if __name__ == "__main__":
    sites.FEWEST_ELEMENTS = norms.FEWEST_IN_A_CHANNEL = fused_act._core.norms.FEWEST_IN_A_PLANE = 0
    count = int(sys.argv[1]) if sys.argv[1:] else 5000
    print(f"{sum(map(compare, trange(count, disable=None)))} fused calls, and no difference")

"""Recovers what the monitor needs from a chain that goes on after its activation."""

import torch
from torch import Tensor

from .._core.activation import Activation
from .._core.backends import backend
from .._core.chain import Chain
from .._core.records import NAMED
from .._core.routing import activate


def generator_of(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def tail_of(chain: Chain) -> Chain:
    return chain._replace(bias=None, residual=None, skip=None)


@torch.no_grad()
def activation_output(activation: Activation, input: Tensor, chain: Chain) -> Tensor:
    with backend("auto"):
        return activate(activation, input, False, Chain(chain.bias, chain.bias_dim, chain.residual))


@torch.no_grad()
def tail_derivative(activated: Tensor, chain: Chain, random_state: Tensor | None) -> Tensor:
    """The derivative of the chain's output by the activation's.

    Dropout's mask is drawn again from `random_state`, by default the present one, which is kept.
    """
    tail, generator = tail_of(chain), generator_of(activated.device)
    present = generator.get_state()
    generator.set_state(present if random_state is None else random_state)
    with backend("auto"):
        derivative = activate(
            NAMED["identity"], torch.ones_like(activated), False, tail._replace(clamp=None)
        )
        generator.set_state(present)
        if tail.clamp is None:
            return derivative
        unclamped = activate(
            NAMED["identity"], activated, False, tail._replace(clamp=None, dropout=0.0)
        )
    return derivative * (unclamped.abs() <= tail.clamp)

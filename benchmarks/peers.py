"""The ways of running a model that are timed beside eager. Each changes the model it is given."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from architectures import Architecture
from torch import nn
from torch.utils import checkpoint

import fused_act

_MEMORY_BUDGET = 0.5


def is_product(name: str) -> bool:
    """Of one of torch's operators: a matrix product, a convolution or attention."""
    return any(part in name for part in ("mm", "convolution", "scaled_dot_product"))


def _keeps_products(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    policy = checkpoint.CheckpointPolicy
    return policy.MUST_SAVE if is_product(op.name()) else policy.PREFER_RECOMPUTE


def _checkpointed(model: nn.Module, architecture: Architecture, **options: Any) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ in architecture.blocks:
            module.forward = partial(
                checkpoint.checkpoint, module.forward, use_reentrant=False, **options
            )
    return model


def _compiled(model: nn.Module, architecture: Architecture, budget: float = 1.0) -> Any:
    """torch.compile keeps its results by code object, so each twin gets a new one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    forward = torch.compile(call, dynamic=False)
    wrapper = nn.ModuleList([model])
    wrapper.forward = torch._functorch.config.patch(activation_memory_budget=budget)(forward)
    return wrapper


# A ReLU in place writes over a kept convolution's result, and does no harm by doing so twice.
_selective = partial(
    checkpoint.create_selective_checkpoint_contexts,
    _keeps_products,
    allow_cache_entry_mutation=True,
)

PEERS: dict[str, Callable[[nn.Module, Architecture], Any]] = {
    "eager": lambda model, _: model,
    "converted": lambda model, _: fused_act.convert(model),
    "recompute=False": lambda model, _: fused_act.convert(model, recompute=False),
    "selective checkpoints": partial(_checkpointed, context_fn=_selective),
    "checkpoints": _checkpointed,
    "compile": _compiled,
    f"compile, budget {_MEMORY_BUDGET}": partial(_compiled, budget=_MEMORY_BUDGET),
}
OURS, UNCOMPILED = tuple(PEERS)[:3], tuple(PEERS)[:5]

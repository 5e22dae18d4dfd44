"""Whether anything is waiting for a module to be called, or would mind an onlooker."""

import torch
from torch import nn

_WITH_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def is_disturbed_by_a_mode(module: nn.Module) -> bool:
    """A compiled module would be compiled again, and torch's inference kernels would not run."""
    if type(module).__name__ == "OptimizedModule" or module._compiled_call_impl is not None:
        return True
    if module.training or not isinstance(module, _WITH_FAST_PATHS):
        return False
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()))

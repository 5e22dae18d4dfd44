"""A site's dropout, when it is not fused in some call.

It draws the mask that the fused call would have. A checkpoint repeats the call, and by then the
hook or the mode that kept the site apart may be gone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core.chain import Chain
from ..._core.extension import native
from ..._core.records import NAMED
from ..._core.routing import activate
from ..operations import read_dropout
from .watchers import hidden_from_modes

_TORCHS = F.dropout


def dropout(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With the arguments of `F.dropout`."""
    try:
        p, in_place = read_dropout(*args, **kwargs)
    except TypeError:
        p = 0
    with hidden_from_modes():
        is_ours = p > 0 and native.is_eager(input) and input.is_floating_point()
    if not is_ours:
        return _TORCHS(input, *args, **kwargs)
    if native.is_eager():
        return activate(NAMED["identity"], input, in_place, Chain(dropout=p))
    with hidden_from_modes():
        scale = activate(NAMED["identity"], torch.ones_like(input), False, Chain(dropout=p))
    dropped = torch.where(scale == 0, 0, input * scale)
    return input.copy_(dropped) if in_place else dropped


class OurMasks(TorchFunctionMode):
    """Lets a Dropout module be called for its hooks' sake."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (dropout if function is _TORCHS else function)(*args, **kwargs or {})

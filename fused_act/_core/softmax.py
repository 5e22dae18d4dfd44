"""Sends softmax and its relatives to the kernels or to torch."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._torch import reference
from .backends import choice
from .extension import native
from .internals import implicit_softmax_dim
from .routing import autocast_widens, permit_reference

# In the order of csrc/ops/softmax.h, and named as in torch.
_NAMES = ("softmax", "log_softmax", "softmin")
SOFTMAX, LOG_SOFTMAX, SOFTMIN = range(len(_NAMES))


def along_lines(form: int, input: Tensor, dim: int | None, dtype: torch.dtype | None) -> Tensor:
    if dim is None:
        dim = implicit_softmax_dim(_NAMES[form], input.dim(), 4)
    if native is not None and not is_dynamo_compiling() and isinstance(input, Tensor):
        wanted = torch.float32 if dtype is None and autocast_widens(input) else dtype
        # The kernels widen as they read, where a cast would double the bytes moved.
        widens = wanted is torch.float32 and input.dtype in reference.NARROW_DTYPES
        cast = input if wanted is None or widens else input.to(dtype=wanted)
        output = native.softmax(choice.backend, form, cast, dim, widens)
        if output is not None and output is not NotImplemented:
            return output
    # First, so that a bad call gets torch's error.
    output = getattr(F, _NAMES[form])(input, dim, dtype=dtype)
    permit_reference(input)
    return output

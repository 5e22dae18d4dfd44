"""Makes bf16 products and convolutions bearable on a processor with no instructions for them.

torch's own fallback takes 30 times as long as fp32. Here they go through fp32, for every contender
alike. What is saved for backward does not change.
"""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_OPERATORS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
_library = torch.library.Library("aten", "IMPL")


def is_native() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def compute_in_fp32() -> None:
    for name in _OPERATORS:
        torchs = torch.library.get_kernel(f"aten::{name}", "CPU")

        def widened(keys: Any, *args: Any, torchs: Any = torchs, **kwargs: Any) -> Any:
            if args[0].dtype != torch.bfloat16:
                return torchs.call_boxed(keys, *args, **kwargs)
            wide = tree_map_only(torch.Tensor, torch.Tensor.float, args)
            result = torchs.call_boxed(keys, *wide, **kwargs)
            return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)

        _library.impl(name, widened, "CPU", with_keyset=True)

"""The private functions of torch that the package calls, so that a new release breaks one file."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch._C._dynamo import eval_frame
from torch._prims_common import make_contiguous_strides_for as contiguous_strides
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes as dispatch_modes_off
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "DeviceContext",
    "contiguous_strides",
    "dispatch_modes_off",
    "tree_leaves",
    "tree_map_only",
]

_C = torch._C

autocast_off = _C._DisableAutocast
torch_function_off = _C.DisableTorchFunction
torch_dispatch_off = _C._DisableTorchDispatch
dispatch_mode_count = _C._len_torch_dispatch_stack
is_transforming = _C._are_functorch_transforms_active
is_jit_tracing = _C._is_tracing
has_storage = _C._has_storage
is_functional_tensor = torch._is_functional_tensor
implicit_softmax_dim = F._get_softmax_dim  # type: ignore[attr-defined]

running_node = _C._current_autograd_node
next_sequence_number = _C._autograd._get_sequence_nr
saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks
saved_tensor_hooks_are_allowed = _C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks


def run_unseen[T](function: Callable[[], T]) -> T:
    """By autograd, autocast and function modes. `torch.no_grad` would cost six Python calls."""
    records = torch.is_grad_enabled()
    with autocast_off(), torch_function_off():
        try:
            _C._set_grad_enabled(False)
            return function()
        finally:
            _C._set_grad_enabled(records)


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_making_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def has_tracing_mode() -> bool:
    """One of the dispatch modes that stand in for tensors, where others only look on."""
    keys = _C._TorchDispatchModeKey.__members__.values()
    return dispatch_mode_count() > 0 and any(map(_C._get_dispatch_mode, keys))


def is_transformed(tensor: torch.Tensor) -> bool:
    functorch = _C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def remove_function_mode(mode: object) -> None:
    """Wherever it is in this thread's stack."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            _C._push_on_torch_function_stack(other)


def hide_from_dynamo(*functions: object) -> None:
    """`torch.compiler.disable` does the same, at the cost of importing the compiler."""
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        code = function.__code__  # type: ignore[attr-defined]
        eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))

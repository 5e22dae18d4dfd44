"""Loads the compiled extension, if there is one that suits the running torch."""

import functools
import importlib
import warnings
from pathlib import Path
from typing import Any

import torch

from .activation import Activation
from .records import RECORDS


def _load() -> tuple[Any, str]:
    # Checked before importing: a binary built for another torch may load, and then crash.
    stamp = Path(__file__).parent.with_name("_C.torch_version")
    if not stamp.exists():
        failure = stamp.with_suffix(".failure")
        return None, failure.read_text() if failure.exists() else "it has not been built"
    if (built_for := stamp.read_text()) != str(torch.__version__):
        return None, f"it was built for torch {built_for}, and this is torch {torch.__version__}"
    try:
        return importlib.import_module("fused_act._C"), ""
    except ImportError as error:
        return None, f"it failed to load ({error})"


native, _cause = _load()

KERNEL_IDS = {
    name: list(native.KERNELS).index(each.kernel) for name, each in RECORDS.items() if native
}
if native:
    native.KERNEL_IDS.update({name: (position, name) for name, position in KERNEL_IDS.items()})

problem = _cause and (
    f"fused_act's extension is unavailable: {_cause.rstrip('.')}. With GCC or Clang installed, "
    "rebuild it from the fused_act checkout with "
    "`pip install --force-reinstall --no-deps --no-cache-dir .`"
)


def saves_operands(activation: Activation, gated: bool, goes_on: bool) -> bool:
    """Whether a fused call keeps its operands for backward, and not just bits or its output.

    `goes_on` says that the activation is not the chain's last step.
    """
    return native is None or native.saves_operands(activation, gated, goes_on)


@functools.cache
def warn_once() -> None:
    warnings.warn(
        f"{problem}. Until then, calls use plain torch ops, and `convert` still saves memory.",
        RuntimeWarning,
        stacklevel=2,
    )

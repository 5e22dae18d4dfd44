"""Fused activation functions for PyTorch."""

from . import autograd, functional, nn, stylegan
from ._core.backends import backend
from ._monitor import Monitor, Report, monitor
from .conversion import convert, explain, revert

__version__ = "0.1.0"

__all__ = [
    "Monitor",
    "Report",
    "autograd",
    "backend",
    "convert",
    "explain",
    "functional",
    "monitor",
    "nn",
    "revert",
    "stylegan",
]

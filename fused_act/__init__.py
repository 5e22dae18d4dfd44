"""Fused activation functions for PyTorch."""

from . import autograd, functional, nn, stylegan
from ._core.backends import backend
from ._monitor import monitor
from .conversion import convert, explain, revert

__all__ = [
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

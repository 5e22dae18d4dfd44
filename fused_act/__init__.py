"""Fused activation functions for PyTorch."""

from . import autograd, functional, nn, stylegan
from .backends import backend
from .conversion import convert, explain, revert
from .health import monitor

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

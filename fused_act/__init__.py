"""Fused activation functions for PyTorch."""

from . import autograd, functional, nn, stylegan
from .backends import backend

__all__ = ["autograd", "backend", "functional", "nn", "stylegan"]

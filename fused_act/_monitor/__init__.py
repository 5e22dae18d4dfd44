"""Finds dead units, saturation and vanishing gradients."""

from .report import LayerHealth, Report
from .watching import Monitor, monitor

__all__ = ["LayerHealth", "Monitor", "Report", "monitor"]

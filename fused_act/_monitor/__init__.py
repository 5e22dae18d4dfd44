"""Finds non-finite and exploding values, dead units, saturation and vanishing gradients.

watching    sees each activation, with the help of `progress` and `functions`
recording   gives each call site a row; `fused` recovers an activation from inside a chain
statistics  keeps a call site's recent past on its device
verdicts    reads those, and makes a `report`, which `plot` draws
"""

from .report import Report
from .watching import Monitor, monitor

__all__ = ["Monitor", "Report", "monitor"]

"""Fuses the activations of a whole model with their neighbours.

operations    which modules and functions play which role in a chain, while `stock` vouches for them
converted     gives a module a subclass with rewritten methods, through copies and pickles

In `analysis`, which runs none of the model's code:

sites         grows a chain around an activation, and finds the chains in a Sequential
methods       finds them in a function's `source`, with the help of `flow` and `names`
routines      chooses the methods and helper functions to search
obstacles     says which modules must keep their exact class, and where recomputation starts

In `runtime`:

rewriting     compiles a function again, with each step of a chain going through a link
links         defers those steps, in a `pending` value that makes the fused call
watchers      says when hooks, modes or tracers need the original steps; `dropout` keeps its masks

On a `sandbox` copy, `verification` checks a conversion, and `explanation` reports on one.
"""

from .api import convert, revert
from .explanation import explain

__all__ = ["convert", "explain", "revert"]

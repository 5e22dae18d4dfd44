"""Fuses the activations of a whole model with their neighbours.

operations    which modules and functions play which role in a chain
sites         grows a chain around an activation, and finds the chains in a Sequential
methods       finds them in a method's source, with the help of `flow` and `names`
rewriting     compiles a method again, with each step of a chain going through a link
links         defers those steps at run time, in a `pending` value that makes the fused call
converted     attaches all that to one module, through copies and pickles
verification  checks a conversion against the model's own results
"""

from .api import convert, explain, revert

__all__ = ["convert", "explain", "revert"]

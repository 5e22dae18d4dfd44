"""Fuses the activations of a whole model with their neighbours.

operations   which modules and functions play which role in a chain
flow         where a value in a method's source goes, if to one place only
sites        finds the chains in a method or a Sequential
rewriting    compiles a method again, with each step of a chain going through a link
links        defers those steps at run time, and makes the fused call
converted    attaches all that to one module, through copies and pickles
verification checks a conversion against the model's own results
"""

from .api import convert, explain, revert

__all__ = ["convert", "explain", "revert"]

"""Keeps a recipe, in place of each saved tensor that is cheap to compute again.

scope       puts a saved-tensor hook around a model's forward, in the calls where that pays
packing     is that hook: it decides which tensors to drop, and checks each kind of recipe once
recipes     reads a recipe from the autograd graph, by the `rules` for each kind of node
exposure    notices `.data` and NumPy views, after which every call is checked
compaction  narrows masks and indices, which have no history
shapes      keeps nothing of an input whose values backward does not read
callers     says which of torch's functions is saving a tensor
values      are what autograd holds: a kept tensor, or a recipe over other values

A recipe repeats the very kernels that made the tensor, so it gives the same bits. Less would not
do: the hook cannot know who reads a tensor, and `amax`'s backward compares it with its maximum.
"""

from .scope import recomputing

__all__ = ["recomputing"]

"""Finds the sites of a model. None of this runs the model's code."""

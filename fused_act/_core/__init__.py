"""The records of the activations, and what sends each call to a back end."""

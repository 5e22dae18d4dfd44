"""Helpers for comparing a converted model with its original."""

import contextlib
import copy
from unittest import mock

import torch

import fused_act
from fused_act._core.backends import AUTO, choice
from fused_act.conversion.runtime import pending
from fused_act.conversion.runtime.pending import Pending


def output_of(model, *args, **kwargs):
    output = model(*args, **kwargs)
    return getattr(output, "logits", output)


def results(model, *args, **kwargs):
    """The output, then every gradient and buffer, and the arguments as the call left them."""
    leaves = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    args = [leaf.clone() for leaf in leaves]
    output = output_of(model, *args, **kwargs)
    wanted = [tensor for tensor in (*leaves, *model.parameters()) if tensor.requires_grad]
    weights = torch.linspace(-1, 2, output.numel(), dtype=output.dtype).view(output.shape)
    grads = torch.autograd.grad(output, wanted, weights, materialize_grads=True)
    return output, grads, list(model.buffers()), args


def assert_same(converted, original, *args, tolerance=1e-9, **kwargs):
    actual, expected = results(converted, *args, **kwargs), results(original, *args, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert actual[0].stride() == expected[0].stride()


def converted_pair(model, *args, **kwargs):
    """In float64, where only a real difference shows."""
    model = model.double()
    original = copy.deepcopy(model)
    assert fused_act.convert(model, *args, **kwargs) is model
    return model, original


@contextlib.contextmanager
def fused_calls():
    """Yields a list of what each site really fused, such as "bias relu dropout"."""
    calls, force = [], Pending.force

    def recording(self):
        if self.activation is not None:
            before = [
                name for name in ("bias", "norm", "residual") if getattr(self, name) is not None
            ]
            after = {
                "sigmoid_gate" if self.sigmoid_gate else "gate": self.gate is not None,
                "gain": self.gain != 1,
                "dropout": self.dropout > 0,
                "skip": self.skip is not None,
            }
            calls.append(" ".join([*before, self.activation.name, *filter(after.get, after)]))
        if self.activation is None:
            return force(self)
        with fused_act.backend("cpp") if choice.backend == AUTO else contextlib.nullcontext():
            return force(self)  # A named back end never falls back to plain ops.

    with mock.patch.object(pending.Pending, "force", recording):
        yield calls


def fusions(model, *args, **kwargs):
    with fused_calls() as calls:
        model(*(arg.clone() for arg in args), **kwargs)
    return calls

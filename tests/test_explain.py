"""Every line of `explain` is true, and every activation left to torch has one."""

import copy
import re

import pytest
import timm
import torch
import torchvision
from support.models import fusions
from torch import nn

import fused_act


def stack(activation=nn.ReLU, depth=3):
    block = nn.Sequential(nn.Linear(16, 16), activation(), nn.Dropout(0.5))
    return nn.Sequential(*(copy.deepcopy(block) for _ in range(depth)))


def lines(model, *inputs):
    return [" ".join(line.split()) for line in fused_act.explain(model, *inputs).splitlines()]


def test_identical_sites_are_grouped_under_a_count():
    model = fused_act.convert(stack().append(nn.RReLU()))
    assert lines(model)[:3] == [
        "3 of 4 activations fused",
        "fused 3 x Sequential (0, ...): bias of 0 (Linear) → 1 (ReLU) → 2 (Dropout)",
        "not fused 1 x Sequential: 3: the kernels do not compute RReLU",
    ]


def test_nothing_is_fused_before_convert():
    assert lines(stack())[0] == "0 of 3 activations fused"


def test_convert_warns_when_it_can_do_nothing():
    with pytest.warns(UserWarning, match="found nothing to fuse in Sequential;"):
        fused_act.convert(model := nn.Sequential(nn.Linear(4, 4), nn.RReLU()), recompute=False)
    assert type(model) is nn.Sequential
    assert lines(model)[0] == "0 of 1 activations fused"
    with pytest.warns(UserWarning, match="in Sequential, and only recomputes"):
        fused_act.convert(model)


def test_a_layer_replaced_since_is_not_called_fused():
    model = fused_act.convert(stack(depth=2))
    model[0][0], model[1][1] = nn.LayerNorm(16), nn.RReLU()
    assert lines(model)[:2] == [
        "1 of 2 activations fused",
        "fused 1 x Sequential (0): 1 (ReLU) → 2 (Dropout)",
    ]


def test_a_gate_that_broadcasts_is_not_called_fused():
    model, x = fused_act.convert(timm.layers.SEModule(16)), torch.randn(2, 16, 4, 4)
    assert fusions(model, x) == ["bias relu", "bias sigmoid"]
    for inputs in ((), (x,)):
        assert "fused 1 x SEModule: bias of self.fc2 → self.gate" in lines(model, *inputs)


def test_a_class_without_source_names_its_activations():
    namespace = {"nn": nn}
    exec("class Typed(nn.Module):\n def forward(self, x): return self.act(x)", namespace)
    model = namespace["Typed"]()
    model.act = nn.ReLU()
    reason = "act: forward() cannot be read, as its source is not available"
    assert lines(model) == ["0 of 1 activations fused", f"not fused 1 x Typed: {reason}"]


def test_the_count_is_that_of_the_fused_calls():
    model = fused_act.convert(torchvision.models.efficientnet_b0(dropout=0.0))
    calls = fusions(model, torch.randn(2, 3, 32, 32))
    assert len(calls) - calls.count("norm identity") == 65
    assert lines(model)[0] == "65 of 65 activations fused"


@pytest.mark.default_sizes
def test_with_inputs_it_reports_that_call():
    model = fused_act.convert(stack())
    assert lines(model, torch.randn(1, 16))[0] == "0 of 3 activations fused"
    assert lines(model, torch.randn(4096, 16))[0] == "3 of 3 activations fused"


@pytest.mark.parametrize("is_converted", [False, True])
def test_with_inputs_it_measures_and_changes_nothing(is_converted):
    model = stack(depth=1).append(nn.BatchNorm1d(16))
    x = torch.randn(2**14, 16)  # 1 MiB
    kind = type((fused_act.convert(model) if is_converted else model)[0])
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    report = fused_act.explain(model, x)
    assert re.search(r"kept for backward +5\.00 MiB +3\.03 MiB +-39%", report)
    assert re.search(r"peak of a step .* MiB .*%\ntime of a step .* ms .*%", report)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (type(model[0]), model[0][0].weight.grad) == (kind, None)


class Scattered(nn.Module):
    @staticmethod
    def squash(x):
        return torch.tanh(x)

    def forward(self, x):
        x = torch.add(nn.RReLU()(x), other := self.squash(x)).softmax(-1)
        return nn.ReLU()(torch.add(x, other))


def test_activations_outside_the_usual_places_have_lines():
    model = fused_act.convert(Scattered())
    assert fusions(model, torch.randn(4, 4)) == ["residual relu"]
    report = fused_act.explain(model)
    assert report.startswith("1 of 4 activations fused")
    for part in ("nn.RReLU(): convert has no kernel", "tanh: squash()", "where other has the same"):
        assert part in report


def test_a_branch_that_is_switched_off_is_not_counted():
    block = fused_act.convert(timm.models.vision_transformer.Block(16, 2))
    assert lines(block)[0] == "1 of 1 activations fused"
    block.attn.fused_attn = False
    assert lines(block)[0] == "1 of 2 activations fused"


def test_a_batch_that_is_a_slice_does_not_count_its_data_set():
    def kept(x):
        return next(line for line in fused_act.explain(model, x).splitlines() if "kept" in line)

    model, data = nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(16384, 64)
    assert kept(data[:512]) == kept(data[:512].clone())

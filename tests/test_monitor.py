"""Each failure is planted, and must be found exactly."""

import copy
import pickle

import pytest
import torch
from support.models import fused_calls
from support.table import each
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fused_act

each_form = each("converted", [False, True])


def mlp(kind, depth=3, width=32):
    layers = [module for _ in range(depth) for module in (nn.Linear(width, width), kind())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu" if kind is nn.ReLU else "linear")
    return nn.Sequential(*layers, nn.Linear(width, 1))


def watch(model, shape=(64, 32), steps=3, converted=False, **options):
    if converted:
        fused_act.convert(model, torch.randn(shape))
    torch.manual_seed(1)
    with fused_act.monitor(model, **options) as health:
        for _ in range(steps):
            model(torch.randn(shape)).square().mean().backward()
    return health


def problems(health):
    return {
        path: layer.problems for path, layer in health.report().layers.items() if layer.problems
    }


@each("kind", [nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.GELU, nn.ELU, fused_act.nn.SiLU, nn.Softplus])
@each_form
def test_a_healthy_network_has_no_problem(kind, converted):
    health = watch(mlp(kind), converted=converted)
    assert list(health.report().layers) == ["1", "3", "5"]
    assert problems(health) == {}
    assert "No problems found" in str(health.report())


def test_a_healthy_resnet_has_a_row_for_each_call_site():
    model = pytest.importorskip("torchvision").models.resnet18()
    plain = watch(copy.deepcopy(model), (4, 3, 64, 64), 1).report()
    fused = watch(model, (4, 3, 64, 64), 1, converted=True).report()
    assert list(plain.layers) == list(fused.layers)
    assert list(plain.layers)[:3] == ["relu", "layer1.0.relu", "layer1.0.relu#2"]
    assert len(plain.layers) == 17
    assert not any(layer.problems for layer in plain.layers.values())
    assert fused.as_dict() == pytest.approx(plain.as_dict(), rel=0.02)


@each_form
def test_dead_units(converted):
    model = mlp(nn.ReLU)
    model[0].bias.data[[3, 7]] = -100
    model[2].bias.data[:20] = -100
    health = watch(model, converted=converted)
    layers = health.report().layers
    assert layers["1"].dead_units == [3, 7]
    assert layers["3"].dead_units == list(range(20))
    assert problems(health) == {"3": {"dying"}}
    assert "lower the learning rate" in str(health.report())


def test_a_wholly_dead_layer_is_not_also_called_vanishing():
    model = mlp(nn.ReLU, 2)
    model[2].bias.data[:] = -100
    assert problems(watch(model)) == {"3": {"dying"}}


def test_a_unit_that_fires_on_an_unsampled_step_is_not_dead():
    relu = nn.ReLU()
    with fused_act.monitor(relu) as health:
        for x in ([-1.0, -1, 1], [-1.0, 1, -1]):
            relu(torch.tensor([x]))
    assert health.report().layers["ReLU"].dead_units == [0]
    assert problems(health) == {}


@each("kind", [nn.Sigmoid, nn.Tanh])
@each_form
def test_saturation(kind, converted):
    model = mlp(kind)
    model[2].weight.data *= 40
    health = watch(model, converted=converted)
    assert problems(health) == {"3": {"saturated"}}
    assert health.report().layers["3"].saturated > 0.7 > 0.2 > health.report().layers["1"].saturated


@each_form
def test_vanishing_gradients(converted):
    model = mlp(nn.Tanh)
    model[2].weight.data *= 1e-30
    health = watch(model, converted=converted)
    assert problems(health) == {"1": {"vanishing"}}
    assert 0 < health.report().layers["1"].grad_rms < 1e-29


def test_the_figures_are_exact():
    model, x, grad = nn.Sequential(nn.Tanh()), torch.randn(50, 8) * 3, torch.randn(50, 8)
    with fused_act.monitor(model, every=2) as health:
        for scale in (1, 100, float("inf")):
            model(x.requires_grad_()).backward(grad * scale)
    assert health.report().as_dict() == pytest.approx(
        {
            "0/dead": 0,
            "0/saturated": (x.tanh().abs() > 0.96).float().mean().item(),
            "0/grad_rms": grad.square().mean().sqrt().item(),
            **dict.fromkeys(("0/is_dying", "0/is_saturated", "0/is_vanishing"), 0),
        }
    )
    health.reset()
    assert health.report().layers == {}


@each_form
def test_the_unit_dimension_follows_the_layer_before(converted):
    for layer, shape, units in (
        (nn.Conv1d(3, 5, 1), (4, 3, 7), 5),
        (nn.Conv2d(3, 5, 1), (4, 3, 7, 7), 5),
        (nn.Conv2d(3, 5, 1), (3, 7, 7), 5),
        (nn.Linear(3, 6), (4, 7, 3), 6),
        (nn.Linear(3, 6), (4, 7, 7, 3), 6),
    ):
        layer.bias.data[1] = -100
        row = (
            watch(nn.Sequential(layer, nn.ReLU()), shape, converted=converted).report().layers["1"]
        )
        assert (row.units, row.dead_units) == (units, [1])


def test_the_unit_dimension_can_be_set():
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU())
    for unit_dim in (1, {"1": 1}):
        assert watch(model, (4, 7, 3), unit_dim=unit_dim).report().layers["1"].units == 7
    with pytest.raises(ValueError, match="'2'"):
        fused_act.monitor(model, unit_dim={"2": 1})
    with pytest.raises(IndexError, match="unit_dim 5"):
        watch(model, (4, 3), unit_dim=5)
    with pytest.raises(ValueError, match="every"):
        fused_act.monitor(model, every=0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.tanh, self.sigmoid = nn.Linear(32, 32), nn.Tanh(), nn.Sigmoid()
        self.tail = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.5))

    def forward(self, x):
        return self.tail(self.tanh(self.fc(x) * 3) * self.sigmoid(x))


def test_fused_sites_report_their_activation_and_not_their_output():
    model = nn.Sequential(nn.Linear(32, 32), Gated())
    plain = watch(copy.deepcopy(model), (2000, 32)).report()
    fused = watch(model, (2000, 32), converted=True).report()
    assert fused.as_dict() == pytest.approx(plain.as_dict(), rel=0.03)


def test_the_gradient_is_taken_back_through_the_real_mask_gain_and_clamp():
    module = fused_act.nn.BiasAct(32, "identity", gain=-3.0, clamp=2.0, dropout=0.5)
    x = torch.randn(9, 32, requires_grad=True)
    with fused_act.monitor(module) as health:
        module(x).square().sum().backward()
    expected = x.grad.square().mean().sqrt().item()
    assert health.report().layers["BiasAct"].grad_rms == pytest.approx(expected)


def test_our_fused_modules_are_watched():
    model = nn.Sequential(
        fused_act.nn.BiasAct(32, "relu", dropout=0.9),
        fused_act.stylegan.FusedLeakyReLU(32),
        fused_act.nn.BatchNormAct(32),
    )
    for module, unit in zip(model, (1, 2, 3), strict=True):
        module.bias.data[unit] = -100
    layers = watch(model).report().layers
    assert [layers["0"].dead_units, layers["1"].dead_units] == [[1], [1, 2]]
    assert 3 in layers["2"].dead_units
    assert layers["0"].saturated == pytest.approx(0.5, abs=0.05)


@each(
    "run", [lambda model, x: model(x), lambda model, x: checkpoint(model, x, use_reentrant=False)]
)
def test_it_changes_nothing_and_leaves_no_trace(run):
    x = torch.randn(8, 32)
    model = fused_act.convert(Gated(), x)

    def step():
        torch.manual_seed(2)
        with fused_calls() as calls:
            y = run(model, x)
        return calls, (
            y,
            torch.autograd.grad(y.sum(), list(model.parameters())),
            torch.get_rng_state(),
        )

    hooks = {
        name: value
        for name, value in vars(nn.modules.module).items()
        if name.startswith("_global_") and isinstance(value, dict)
    }
    before, stored, expected = copy.deepcopy(hooks), pickle.dumps(model), step()
    with fused_act.monitor(model, every=1) as health:
        actual = step()
        assert len(pickle.dumps(model)) == len(stored)
    assert actual[0] == expected[0] == ["tanh sigmoid_gate", "bias relu dropout"]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0)
    assert hooks == before
    report = health.report()
    step()
    assert list(report.layers) == ["tanh", "sigmoid", "tail.1"]
    assert health.report() == report


def test_an_exception_does_not_confuse_the_call_sites():
    model = mlp(nn.ReLU, 1)
    with fused_act.monitor(model) as health:
        with pytest.raises(RuntimeError):
            model(torch.randn(2, 5))
        for call in (model, model, model.forward, model.forward):
            call(torch.randn(2, 32))
    assert list(health.report().layers) == ["1"]
    assert health.report().layers["1"].grad_rms is None


def test_statistics_neither_grow_nor_reach_the_host():
    model = mlp(nn.ReLU)

    def footprint(steps):
        with torch.profiler.profile() as profile:
            rows = watch(model, steps=steps, every=1)._rows.values()
        assert "aten::item" not in {event.name for event in profile.events()}
        return [
            value.nbytes for row in rows for value in vars(row).values() if torch.is_tensor(value)
        ]

    assert footprint(2) == footprint(20)


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    health = watch(mlp(nn.Sigmoid, 6))
    top, bottom = health.plot(tmp_path / "health.png").axes
    assert (tmp_path / "health.png").read_bytes().startswith(b"\x89PNG")
    assert list(top.lines[0].get_ydata()) == [
        layer.grad_rms for layer in health.report().layers.values()
    ]
    assert len(bottom.patches) == 12


class SharedActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.act = nn.Linear(32, 32), nn.Linear(32, 32), nn.ReLU()

    def forward(self, x):
        return self.act(self.second(self.act(self.first(x))))


@each_form
def test_call_sites_stay_apart_when_forward_is_called_directly(converted):
    model, x = SharedActivation(), torch.randn(64, 32)
    model.second.bias.data[:] = -100
    if converted:
        fused_act.convert(model, x)
    with fused_act.monitor(model) as health:
        model.forward(x)
        for _ in range(3):
            model.forward(x)
    assert list(health.report().layers) == ["act", "act#2"]
    assert problems(health) == {"act#2": {"dying"}}


def test_gradients_are_sampled_from_the_passes_that_have_one():
    model, x = mlp(nn.Tanh, 1), torch.randn(4, 32, requires_grad=True)
    with fused_act.monitor(model) as health:
        torch.autograd.functional.jacobian(model, x, vectorize=True)
        traced = make_fx(model)(x)
        model(x).sum().backward()
    assert health.report().layers["1"].grad_rms > 0
    assert traced.code == make_fx(model)(x).code

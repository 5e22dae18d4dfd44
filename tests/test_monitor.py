"""Each failure is planted, and must be found exactly."""

import copy
import gc
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.models import fused_calls
from support.recomputing import Calls
from support.table import each
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_act
from fused_act._monitor import statistics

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
        for x in ([-1.0, -1, 1, 1], [-1.0, 1, -1, 1]):
            relu(torch.tensor([x] * 64))
    assert health.report().layers["ReLU"].dead_units == [0]
    assert problems(health) == {}


def test_too_few_samples_give_no_verdict():
    model = mlp(nn.ReLU, 1)
    model[0].bias.data[:] = -100
    health = watch(model, (8, 32))
    assert problems(health) == {}
    assert "Too few samples to judge the units of 1 of 1 layers" in str(health.report())
    assert problems(watch(model, (8, 32), steps=8)) == {"1": {"dying"}}


@each("inplace", [False, True])
def test_rare_firing_is_not_death(inplace):
    model = nn.Sequential(nn.Linear(32, 2048), nn.ReLU(inplace))
    model[0].bias.data.uniform_(-2.3, -1.3)
    for steps in (1, 5):
        layer = watch(model, (256, 32), steps).report().layers["1"]
        assert (layer.problems, layer.dead_units) == (set(), [])
    model[0].bias.data[:1700] = -100
    assert problems(watch(model, (256, 32))) == {"1": {"dying"}}


@each("bias, found", [(-1.5, {}), (-8.0, {"1": {"dying"}})])
def test_a_smooth_unit_is_dead_only_where_it_cannot_learn(bias, found):
    model = mlp(nn.GELU, 1)
    model[0].weight.data *= 0.1
    model[0].bias.data[:] = bias
    assert problems(watch(model)) == found


def run(model, steps, change=lambda step: None, scale=lambda step: 1.0):
    with fused_act.monitor(model) as health:
        for step in range(steps):
            with torch.no_grad():
                change(step)
            (model(torch.randn(64, 32)).square().mean() * scale(step)).backward()
    return health.report()


def since(report):
    return {path: layer.since for path, layer in report.layers.items() if layer.since}


def test_verdicts_describe_the_recent_past_and_say_when_it_began():
    model = mlp(nn.ReLU, 2)
    healthy = model[2].bias.detach().clone()

    def change(step):
        model[2].bias.copy_(healthy - 100 * (23 <= step < 120))

    assert since(run(model, 100, change)) == {"3": {"dying": 23}}
    assert since(run(model, 125, change)) == {}
    model = mlp(nn.Tanh, 2)
    report = run(model, 100, lambda step: step == 30 and model[2].weight.mul_(100))
    assert since(report) == {"3": {"saturated": 30}}


@each_form
def test_the_first_nan_in_forward(converted):
    model = fused_act.convert(mlp(nn.ReLU)) if converted else mlp(nn.ReLU)
    report = run(model, 70, lambda step: step == 7 and model[2].bias[5].fill_(torch.nan))
    assert report.first_non_finite == ("3", 7, "forward")
    assert since(report) == {"3": {"non-finite": 7}}
    assert "first appeared at 3, in the forward pass of step 7" in str(report)


def test_a_nan_after_the_last_activation():
    model = mlp(nn.ReLU)
    report = run(model, 3, lambda step: step == 1 and model[-1].bias.fill_(torch.nan))
    assert since(report) == {"(result)": {"non-finite": 1}}


def test_the_first_nan_in_backward_is_forgotten_in_time():
    def scale(step):
        return torch.inf if step == 13 else 1.0

    assert run(mlp(nn.Tanh), 15, scale=scale).first_non_finite == ("(result)", 13, "backward")
    assert run(mlp(nn.Tanh), 70, scale=scale).problems == set()


def test_a_loss_scalers_overflows_are_no_problem_unless_they_last():
    def found(bad_steps):
        with torch.autocast("cpu", torch.float16):
            return run(
                mlp(nn.Tanh), 25, scale=lambda step: 1e30 if step < bad_steps else 1
            ).problems

    assert (found(8), found(25)) == (set(), {"non-finite"})


def test_masked_logits_are_no_problem():
    model = Calls(lambda net, x: net(x).masked_fill(x > 1, -torch.inf), nn.Tanh())
    model = nn.Sequential(model, nn.LogSoftmax(1))
    with fused_act.monitor(model) as health:
        model(torch.randn(64, 32))
    assert list(health.report().layers) == ["0.layers.0", "1"]
    assert health.report().problems == set()


def test_a_learning_rate_that_blows_the_loss_up():
    model = mlp(nn.ReLU)
    optimizer = torch.optim.SGD(model.parameters(), 3.0)
    with fused_act.monitor(model) as health:
        while (loss := model(torch.randn(64, 32)).square().mean()) < 1e12:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert loss.isfinite()
    assert health.report().problems == {"exploding"}


def test_gradients_that_explode_with_depth_or_time():
    assert run(mlp(nn.Tanh), 25, scale=lambda step: 1e7 if step > 15 else 1).problems == {
        "exploding"
    }
    deep = mlp(nn.Tanh, 40)
    for layer in deep[::2]:
        layer.weight.data *= 4
    assert run(deep, 1).problems == {"exploding"}


def test_growth_from_a_tiny_start_is_no_explosion():
    assert run(mlp(nn.Tanh), 25, scale=lambda step: 1.0 if step else 1e-6).problems == set()
    model = mlp(nn.Tanh)
    model[-1].weight.data *= 1e-6
    report = run(model, 25, lambda step: step == 5 and model[-1].weight.mul_(1e6), lambda _: 1e4)
    assert report.problems == set()


def test_a_validation_pass_does_not_hide_the_gradients():
    model, x = mlp(nn.Tanh), torch.randn(64, 32)
    model[2].weight.data *= 1e-9
    with fused_act.monitor(model) as health:
        for step in range(110):
            with torch.set_grad_enabled(step < 50):
                y = model(x)
            if y.requires_grad:
                y.mean().backward()
        assert since(health.report()) == {"1": {"vanishing": 0}}
        model[0].requires_grad_(False)
        for _ in range(50):
            model(x).mean().backward()
    assert health.report().layers["1"].grad_rms is None


def test_a_gate_on_an_empty_state_is_not_vanishing():
    def cell(net, x):
        state = torch.zeros_like(x)
        for _ in range(3):
            state = net(x).sigmoid() * state + x.tanh()
        return state

    health = watch(Calls(cell, nn.Linear(32, 32)), steps=25)
    assert health.report().layers["sigmoid()"].grad_rms == 0
    assert problems(health) == {}


@each("kind, ending", [(nn.Tanh, ()), (nn.ReLU, (nn.Sigmoid(),))])
def test_a_classifier_that_has_learned_is_not_saturated(kind, ending):
    model = nn.Sequential(*mlp(kind, 2), *ending)
    labels = torch.arange(64)[:, None] % 2.0
    x = torch.randn(64, 32) + labels
    loss = F.binary_cross_entropy if ending else F.binary_cross_entropy_with_logits
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    with fused_act.monitor(model) as health:
        for _ in range(100):
            optimizer.zero_grad()
            loss(model(x), labels).backward()
            optimizer.step()
    assert list(health.report().layers.values())[-1].saturated > 0.7
    assert "saturated" not in health.report().problems


def test_it_sees_through_modes_that_only_look_on():
    def selectively(net, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(net, x, use_reentrant=False, context_fn=contexts)

    inner = mlp(nn.ReLU, 2)
    inner[2].bias.data[:] = -100
    assert problems(watch(Calls(selectively, inner))) == {"layers.0.3": {"dying"}}
    with FlopCounterMode(display=False):
        assert problems(watch(inner)) == {"3": {"dying"}}


def test_the_monitor_goes_on_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = nn.Sequential(mlp(nn.ReLU, 1)), torch.randn(64, 32)
    with fused_act.monitor(model) as health:
        with pytest.raises(KeyboardInterrupt), model[0][2].register_forward_hook(interrupt):
            model(x)
        x.relu()
        model(x)
        model(x * torch.nan)
        assert not torch.overrides.has_torch_function((x,))
    assert list(health.report().layers) == ["0.1"]
    assert health.report().first_non_finite == ("0.1", 2, "forward")


def test_large_inputs_are_no_explosion():
    model = mlp(nn.ReLU)
    with fused_act.monitor(model) as health:
        model(torch.randn(64, 32) * 1e6).mean().backward()
    assert health.report().problems == set()


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64)

    def forward(self, x):
        x = F.relu(self.first(x))
        x = fused_act.functional.mish(self.second(x).relu_(), gain=2.0)
        return self.layer(fused_act.functional.group_norm_act(x, 2))


@each_form
def test_activations_called_as_functions(converted):
    model = Functions()
    model.layer.linear1.bias.data[:] = -100
    health = watch(model, converted=converted)
    assert list(health.report().layers) == [
        "relu()",
        "relu()#2",
        "mish()",
        "silu()",
        "layer.relu()",
    ]
    assert problems(health) == {"layer.relu()": {"dying"}}


def test_torchs_inference_kernels_still_run():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 32)
    padding = torch.arange(5) > torch.tensor([[2], [4]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        with fused_act.monitor(model):
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)


@each("kind", sorted(set(fused_act.nn.__all__) - {"Dropout"}))
def test_every_module_of_the_library_is_watched(kind):
    arguments = {
        "Threshold": (0.1, 0.0),
        "Softcap": (3.0,),
        "BiasAct": (8, "relu"),
        "GroupNormAct": (2, 8),
    }
    arguments |= dict.fromkeys(("Snake", "BatchNormAct"), (8,))
    arguments |= dict.fromkeys(("Softmax", "LogSoftmax", "Softmin"), (1,))
    model = nn.Sequential(nn.Linear(8, 8), getattr(fused_act.nn, kind)(*arguments.get(kind, ())))
    health = watch(model, (16, 8, 8))
    assert list(health.report().layers) == ["1"]
    assert health.report().layers["1"].grad_rms > 0
    assert problems(health) == {}


def test_an_interrupt_leaves_no_mode_behind():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), fused_act.monitor(model := Calls(interrupted)):
        model(torch.ones(1))
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_compiled_parts_run_as_they_would():
    part = torch.compile(mlp(nn.ReLU, 1), backend="eager", fullgraph=True)
    function = torch.compile(lambda x: F.gelu(x).sin(), backend="aot_eager", fullgraph=True)
    model = Calls(lambda net, x: function(net(x)).tanh(), part)
    expected = model(x := torch.randn(64, 32))
    with fused_act.monitor(model) as health:
        assert torch.equal(model(x), expected)
    assert list(health.report().layers) == ["tanh()"]


def test_a_report_is_a_table_in_a_notebook():
    page = watch(mlp(nn.ReLU)).report()._repr_html_()
    assert page.count("<tr>") == 4
    assert "<td>relu</td>" in page
    assert page.endswith("<p>No problems found.</p>")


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
        for scale in (1, 100, 1):
            model(x.requires_grad_()).backward(grad * scale)
    assert health.report().as_dict() == pytest.approx(
        {
            "0/dead": 0,
            "0/saturated": (x.tanh().abs() > 0.96).float().mean().item(),
            "0/grad_rms": grad.square().mean().sqrt().item(),
            **dict.fromkeys(("0/is_dying", "0/is_saturated", "0/is_vanishing"), 0),
            **dict.fromkeys(("0/is_exploding", "0/is_non-finite"), 0),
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
    layers = watch(model, (1024, 32)).report().layers
    assert [layers["0"].dead_units, layers["1"].units] == [[1], 0]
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


def test_statistics_neither_grow_nor_reach_the_host(monkeypatch):
    model = mlp(nn.ReLU)

    def tensors(steps):
        health = watch(model, steps=steps, every=1)
        health.report()
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    monkeypatch.setattr(statistics, "_MOST_IN_HISTORY", 2)
    assert tensors(400) < tensors(100) + 20  # A period takes about that many.
    with torch.profiler.profile() as profile:
        watch(model, steps=20, every=3)
    assert "aten::item" not in {event.name for event in profile.events()}


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    health = watch(mlp(nn.Sigmoid, 6))
    top, history, bottom, _ = health.plot(tmp_path / "health.png").axes
    assert len(history.lines) == 6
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

"""`nn` and `stylegan`."""

import copy
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.table import assert_matches, each, formula, grid

from fused_act import nn, stylegan


def scripted(module):
    return [torch.jit.script(module)] if hasattr(torch.jit, "script") else []


ARGUMENTS = {"LeakyReLU": (0.3,), "Threshold": (0.5, -2.0), "ELU": (0.7,), "GELU": ("tanh",)}
ARGUMENTS |= {"Softplus": (2.0, 3.0), "Softmax": (0,), "GLU": (0,)}
ARGUMENTS |= {"LogSoftmax": (0,), "Softmin": (1,), "Hardtanh": (-0.5, 2.0), "CELU": (2.0,)}
ARGUMENTS |= {"Hardshrink": (1.0,), "Softshrink": (1.0,), "PReLU": (6, -0.5)}


@each("kind", sorted({*torch.nn.modules.activation.__all__} - {"RReLU", "MultiheadAttention"}))
def test_drop_ins(kind):
    ours, theirs = (getattr(space, kind)(*ARGUMENTS.get(kind, ())) for space in (nn, torch.nn))
    assert isinstance(ours, type(theirs))
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    assert repr(ours) == repr(theirs)
    x, theirs = grid(4, 6, 3).requires_grad_(), theirs.double()
    assert ours(x).grad_fn.name().startswith("Fused")
    for module in (
        ours,
        copy.deepcopy(ours),
        pickle.loads(pickle.dumps(ours)),
        *scripted(ours),
    ):
        assert_matches(module, theirs, [x], rounded_slope=True)


def test_in_place_modules():
    x = torch.randn(5)
    assert nn.ReLU(inplace=True)(x) is nn.SiLU(inplace=True)(x) is x


def test_the_modules_that_torch_lacks():
    x = grid(9)
    assert_matches(nn.SquaredReLU(), lambda x: formula("squared_relu", x), [x])
    assert_matches(nn.Step(), lambda x: formula("step", x), [x])
    assert_matches(nn.Step(True), lambda x: formula("step_straight_through", x), [x])


def test_bias_act(target):
    module = nn.BiasAct(5, torch.nn.ELU(1.5), bias_dim=1, gain=2.0, clamp=1.3, dropout=0.5)
    assert list(module.state_dict()) == ["bias"]
    assert module.bias.eq(0).all()
    x = grid(4, 5, 30)
    assert module(x.abs() + 1).eq(0).any()
    module.eval().bias.data = grid(5)
    assert_matches(
        module,
        lambda x, residual, gate: formula(
            "elu", x, module.bias.double(), 1, residual, gate, 2.0, 1.3
        ),
        [x, grid(4, 5, 30), grid(30)],
    )


def test_bad_constructor_arguments():
    with pytest.raises(ValueError, match="got 'rellu'"):
        nn.BiasAct(3, "rellu")
    with pytest.raises(ValueError, match="dropout"):
        nn.BiasAct(3, "relu", dropout=2)
    with pytest.raises(ValueError, match="got Softmax"):
        nn.BatchNormAct(3, activation=torch.nn.Softmax(1))


@each("kind", ["ReLU", "LeakyReLU", "Sigmoid", "Tanh"])
def test_a_network_trains_to_the_same_loss(target, kind):
    def losses(space):
        torch.manual_seed(0)
        x = torch.randn(32, 4)
        activation = getattr(space, kind)
        model = torch.nn.Sequential(torch.nn.Linear(4, 16), activation(), torch.nn.Linear(16, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(25):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x[:, :1].sin() - x[:, 1:2])
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours, theirs = list(losses(nn)), list(losses(torch.nn))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0] / 2


STYLEGAN = {
    "linear": (lambda x: x, 1),
    "relu": (F.relu, math.sqrt(2)),
    "lrelu": (lambda x: F.leaky_relu(x, 0.2), math.sqrt(2)),
    "tanh": (torch.tanh, 1),
    "sigmoid": (torch.sigmoid, 1),
    "elu": (F.elu, 1),
    "selu": (F.selu, 1),
    "softplus": (F.softplus, 1),
    "swish": (F.silu, math.sqrt(2)),
}


@each("act", list(STYLEGAN))
@each("impl", ["cuda", "ref"])
def test_stylegan_bias_act(act, impl):
    function, gain = STYLEGAN[act]
    assert stylegan.activation_funcs[act].def_gain == gain
    assert stylegan.activation_funcs[act].def_alpha == (0.2 if act == "lrelu" else 0)
    x, b = grid(2, 3, 4, 4).requires_grad_(), grid(3)
    assert_matches(
        lambda x, b: stylegan.bias_act(x, b, act=act, clamp=1.1, impl=impl),
        lambda x, b: (function(x + b[:, None, None]) * gain).clamp(-1.1, 1.1),
        [x, b],
    )
    on_kernels = stylegan.bias_act(x, b, act=act, impl=impl).grad_fn.name() == "FusedActBackward"
    assert on_kernels == (impl == "cuda")


def test_stylegan_arguments():
    x, b = grid(2, 3), grid(2)
    expected = F.leaky_relu(x + b[:, None], 0.5) * 3
    torch.testing.assert_close(stylegan.bias_act(x, b, 0, "lrelu", 0.5, 3), expected)
    with pytest.raises(ValueError, match=r"act must be one of .* 'gelu'"):
        stylegan.bias_act(x, act="gelu")
    with pytest.raises(ValueError, match="impl"):
        stylegan.bias_act(x, impl="fast")
    with pytest.raises(ValueError, match="bias has 2 elements, but the input has 3"):
        stylegan.bias_act(x, b, impl="ref")


def test_fused_leaky_relu():
    module, x = stylegan.FusedLeakyReLU(3), grid(2, 3, 5)
    assert module.state_dict()["bias"].tolist() == [0, 0, 0]
    module.load_state_dict({"bias": grid(3)})
    expected = F.leaky_relu(x + module.bias[:, None], 0.2) * math.sqrt(2)
    torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(stylegan.fused_leaky_relu(x, module.bias), expected)
    without_bias = stylegan.FusedLeakyReLU(3, False, 0.1, 2)
    assert not without_bias.state_dict()
    torch.testing.assert_close(without_bias(x), F.leaky_relu(x, 0.1) * 2)
    with pytest.raises(TypeError, match=r"negative_slope=0\.2"):
        stylegan.FusedLeakyReLU(3, 0.2)

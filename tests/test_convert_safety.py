"""Neither `convert` nor a tool that meets its result can tell a model from its twin."""

import abc
import collections
import copy
import functools
import gc
import pickle
import types
import weakref

import diffusers
import pytest
import torch
import torch.nn.functional as F
import torchvision
from captum.attr import DeepLift, GuidedBackprop
from diffusers.hooks._helpers import TransformerBlockRegistry
from support.models import assert_same, converted_pair, fusions
from support.table import each
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

import fused_act


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return F.relu(self.layer(x))


@pytest.fixture
def x():
    return torch.randn(4, 8, dtype=torch.float64)


@each("call", [fused_act.convert, fused_act.explain])
def test_a_diffusers_model_keeps_its_config(call):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = diffusers.UNet2DModel(block_out_channels=(32,), layers_per_block=1, **blocks)
    config = model.to_json_string()
    call(model, torch.randn(1, 3, 8, 8), 3)
    assert model.to_json_string() == config


class Stateful(Block):
    def __init__(self, error=None):
        super().__init__()
        self.recent, self.error = collections.deque(), error
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += torch.relu(self.layer(x)).sum(0)
        self.recent.append(len(x))
        if self.error:
            raise self.error
        return self.total * 1


@each("call", [fused_act.convert, fused_act.explain])
@each("error", [ValueError, KeyboardInterrupt])
def test_an_example_call_that_fails_leaves_no_trace(call, error):
    model = Stateful(error)
    with pytest.raises(error):
        call(model, torch.randn(4, 8))
    assert (type(model), model.total.any(), len(model.recent)) == (Stateful, False, 0)


def test_an_example_call_leaves_no_trace(x):
    model, original = converted_pair(Stateful(), x)
    assert_same(model, original, x)
    assert model.recent == original.recent


def test_a_model_that_cannot_be_copied_is_fused_and_never_run(x):
    model = Stateful().double()
    model.settings = types.MappingProxyType({})
    fused_act.convert(model, x)
    assert "cannot be copied" in fused_act.explain(model)
    assert "Nothing was run" in fused_act.explain(model, x)
    assert not model.recent
    assert fusions(model, x) == ["bias relu"]


def test_without_examples_no_operator_runs():
    model = torchvision.models.mobilenet_v2()
    with profile() as recorded:
        fused_act.explain(fused_act.convert(model))
    assert [event.name for event in recorded.events() if "aten" in event.name] == []


def test_a_clone_made_through_its_dict_runs_its_own_layers():
    model = fused_act.convert(mlp())
    clone = type(model).__new__(type(model))
    clone.__dict__ = {**model.__dict__, "_modules": copy.deepcopy(model._modules)}
    for parameter in clone.parameters():
        nn.init.zeros_(parameter)
    assert not clone(torch.ones(8)).any()


@each("build", [mlp, Block])
@each("with_examples", [False, True])
def test_del_frees_the_weights(build, with_examples):
    gc.disable()
    try:
        model = fused_act.convert(build(), *[torch.ones(2, 8)] * with_examples)
        model(torch.ones(2, 8))
        weight = weakref.ref(next(model.parameters()))
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_methods_are_methods():
    model = fused_act.convert(Block())
    assert (model.forward.__self__, model.forward.__func__.__name__) == (model, "forward")
    assert vars(model).keys() == vars(Block()).keys()


class Forgetful(Block):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "handle"}


class Abstract(abc.ABC, Block):
    pass


@each("kind", [Forgetful, Abstract])
def test_pickles_of_unusual_classes(kind, x):
    model, original = converted_pair(kind())
    if kind is Forgetful:
        model.handle = lambda: None
    loaded = pickle.loads(pickle.dumps(model))
    assert_same(loaded, original, x)
    assert fusions(loaded, x) == ["bias relu"]


def test_a_registry_of_subclasses_learns_nothing():
    registry = []

    class Registered(nn.Module):
        def __init_subclass__(cls):
            registry.append(cls)

    class Model(Registered, Block):
        pass

    assert fusions(fused_act.convert(Model()), torch.ones(8)) == ["bias relu"]
    assert registry == [Model]


@each("method", [DeepLift, GuidedBackprop])
@pytest.mark.filterwarnings("ignore::UserWarning:captum")
def test_captum_gives_the_same_attributions(method, x):
    assert_close(*(method(model).attribute(x, target=0) for model in converted_pair(mlp())))


def test_a_feature_extractor_gives_the_same_tensor():
    models = converted_pair(torchvision.models.resnet18().eval())
    x = torch.randn(1, 3, 32, 32, dtype=torch.float64)
    assert_close(*(create_feature_extractor(model, ["layer1.0.relu"])(x) for model in models))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantization_fuses_the_same_modules(x):
    fuse = functools.partial(torch.ao.quantization.fuse_modules, modules_to_fuse=["0", "1"])
    model, original = (fuse(twin.eval()) for twin in converted_pair(mlp()))
    assert type(model[0]) is type(original[0])
    assert_same(model, original, x)


@each(
    "owner, name, patch",
    [
        (nn.Linear, "forward", lambda self, x: F.linear(x, self.weight) + self.bias.cos()),
        (nn.ReLU, "forward", lambda self, x: x.cos()),
        (F, "relu", lambda x, inplace=False: x.cos()),
        (torch, "relu", torch.cos),
        (F, "linear", lambda x, weight, bias=None: (x @ weight.T + bias).cos()),
        (Block, "forward", lambda self, x: self.layer(x).cos()),
        (nn.Sequential, "forward", lambda self, x: self[0](x)),
    ],
)
@each("is_before", [False, True])
def test_what_is_patched_is_called(monkeypatch, x, owner, name, patch, is_before):
    if is_before:
        monkeypatch.setattr(owner, name, patch)
    models = converted_pair(nn.Sequential(Block(), *mlp()))
    monkeypatch.setattr(owner, name, patch)
    assert_same(*models, x)


def test_reloaded_code_runs(monkeypatch, x):
    models = converted_pair(Block())
    monkeypatch.setattr(Block.forward, "__code__", (lambda self, x: self.layer(x).cos()).__code__)
    assert_same(*models, x)


def test_a_sequential_runs_what_it_iterates_over(x):
    class FirstTwo(nn.Sequential):
        def __iter__(self):
            return iter(list(super().__iter__())[:2])

    assert_same(*converted_pair(FirstTwo(*mlp())), x)


@each("reentrant", [True, False])
@each("hooked", [0, 1])
def test_a_checkpoint_keeps_its_dropout_mask_when_a_hook_goes(reentrant, hooked):
    model = fused_act.convert(nn.Sequential(nn.GELU(), nn.Dropout(0.5)))
    x = (torch.rand(32, 64) + 1).requires_grad_()
    with model[hooked].register_forward_hook(lambda *_: None):
        y = checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad != 0, y != 0)


@pytest.mark.default_sizes
def test_the_original_code_runs_where_fusion_cannot_pay():
    model = fused_act.convert(mlp())
    assert fusions(model, torch.ones(1, 8)) == []
    assert fusions(model, torch.ones(4096, 8)) == ["bias relu"]


def test_torchvisions_fuse_model_finds_its_blocks():
    original = torchvision.models.quantization.mobilenet_v2().eval()
    model = fused_act.convert(copy.deepcopy(original))
    assert "fuse_model() tests for the exact type Conv2dNormActivation" in fused_act.explain(model)
    for twin in (model, original):
        twin.fuse_model()
    assert list(model.state_dict()) == list(original.state_dict())


def scale_of(module):
    return 2 if type(module) is Picky else 1


class Picky(Block):
    def forward(self, x):
        return F.relu(self.layer(x)) * scale_of(self)


def test_a_module_that_fails_the_check_keeps_its_class(x):
    with pytest.warns(UserWarning, match="found nothing to fuse"):
        model, original = converted_pair(Picky(), x)
    assert_same(model, original, x)
    assert "once converted, the model's results differ" in fused_act.explain(model)


def test_diffusers_finds_a_converted_block_in_its_registry():
    kind = diffusers.models.transformers.transformer_flux.FluxSingleTransformerBlock
    block = fused_act.convert(kind(dim=8, num_attention_heads=2, attention_head_dim=4))
    assert type(block) is not kind
    indices = (
        TransformerBlockRegistry.get(k).return_hidden_states_index for k in (type(block), kind)
    )
    assert len(set(indices)) == 1


def test_a_checkpoint_counts_batches_as_its_twins_does(x):
    twins = converted_pair(nn.Sequential(nn.BatchNorm1d(8, momentum=None), nn.ReLU()))
    for model in twins:
        checkpoint(model, x.requires_grad_(), use_reentrant=False).sum().backward()
    assert_close(*(model.state_dict() for model in twins))

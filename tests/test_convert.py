"""A converted model is still the same model."""

import copy
import inspect
import io
import pickle
import random
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.models import assert_same, converted_pair, fusions
from support.table import each, keep_of, needs_torchscript
from torch import nn

import fused_act
from fused_act.conversion import converted


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True))
        self.fc, self.act = nn.Linear(6, 6), nn.LeakyReLU(0.1)
        self.gain = 2.0

    def forward(self, x):
        return F.dropout(self.act(self.fc(self.stem(x)) + x) * self.gain, 0.0, self.training)


FUSED = ["norm relu", "bias residual leaky_relu gain"]


@pytest.fixture
def x():
    return torch.randn(5, 6, dtype=torch.float64)


@pytest.fixture
def pair(x):
    return converted_pair(Net(), x)


def test_it_keeps_its_identity(x):
    model = Net().double()
    keys, parameters, signature = (
        list(model.state_dict()),
        list(model.parameters()),
        inspect.signature(model.forward),
    )
    fused_act.convert(model, x)
    assert isinstance(model, Net)
    assert repr(model) == repr(Net())
    assert [type(leaf) for leaf in (model.act, *model.stem)] == [
        nn.LeakyReLU,
        *map(type, Net().stem),
    ]
    assert list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert inspect.signature(model.forward) == signature
    assert fusions(model, x) == fusions(model.float(), x.float()) == FUSED


def test_converting_leaves_buffers_gradients_inputs_and_random_state(x):
    class Stateful(Net):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return F.dropout(self.act(self.fc(self.stem(x.add_(random.random())))), 0.5)

    model = Stateful().double()
    model.fc.weight.grad = torch.ones(6, 6, dtype=torch.float64)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    python_state = random.getstate()
    fused_act.convert(model, x)
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert (model.calls, random.getstate(), model.fc.bias.grad) == (0, python_state, None)
    assert model.fc.weight.grad.eq(1).all()
    assert fusions(model, x) == ["norm relu", "bias leaky_relu dropout"]


def test_bad_arguments_change_nothing():
    model = Net()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused_act.convert(model, torch.randn(5, 7))
    assert (type(model), type(model.stem)) == (Net, nn.Sequential)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        fused_act.convert(F.relu)


def test_lazy_modules_stay_lazy_until_their_first_call():
    lazy = fused_act.convert(nn.Sequential(nn.LazyLinear(3), nn.ReLU()), torch.randn(2, 2))
    assert lazy[0].has_uninitialized_params()
    assert fusions(lazy, torch.randn(2, 2)) == ["relu"]


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_converted_and_independent(pair, x, duplicate):
    model, original = pair
    twin = duplicate(model)
    nn.init.zeros_(model.fc.weight)
    assert_same(twin, original, x)
    assert fusions(twin, x) == FUSED
    assert fusions(fused_act.revert(twin), x) == []
    assert type(twin.act) is nn.LeakyReLU
    assert fusions(model, x) == FUSED


def test_weights_only_loading_with_the_documented_allow_list(tmp_path):
    layers = nn.Linear(4, 4), nn.ReLU(), fused_act.nn.BatchNormAct(4)
    model, x = fused_act.convert(nn.Sequential(*layers)), torch.randn(8, 4)
    torch.save(model, tmp_path / "model.pt")
    classes = [nn.Sequential, *map(type, layers), nn.BatchNorm2d, dict]
    with torch.serialization.safe_globals([converted.load, converted.rebuild, *classes]):
        twin = torch.load(tmp_path / "model.pt", weights_only=True)
    assert torch.equal(twin(x), model(x))
    assert fusions(twin, x) == fusions(model, x) == ["bias relu"]


def test_a_shallow_copy_reads_its_own_attributes(pair, x):
    model, _ = pair
    twin = copy.copy(model.eval())
    twin.gain *= 2
    torch.testing.assert_close(twin(x), 2 * model(x))
    assert fusions(twin, x) == FUSED


def test_a_data_parallel_replica_uses_its_own_parameters(pair, x):
    model, _ = pair
    replica, layer = model._replicate_for_data_parallel(), model.fc._replicate_for_data_parallel()
    layer.weight, layer.bias = (p * 0 for p in model.fc.parameters())
    replica._modules["fc"] = layer
    torch.testing.assert_close(replica(x), F.leaky_relu(x, 0.1) * 2)
    assert fusions(replica, x) == FUSED


def test_a_model_stored_in_format_1_opens():
    stored = torch.load(
        Path(__file__).parent / "stored" / "converted_format_1.pt", weights_only=False
    )
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model(x), stored["output"])
    assert fusions(model, x) == ["bias relu", "step", "bias gelu"]


@each("version", [1, 2])
def test_stored_norms_open_whole(version):
    path = Path(__file__).parent / "stored" / f"norms_format_{version}.pt"
    stored = torch.load(path, weights_only=False)
    model, x = stored["model"], stored["input"]
    torch.testing.assert_close(model.state_dict(), stored["state_dict"])
    assert (type(model[4]), type(model[1].norm)) == (nn.GELU, nn.BatchNorm2d)
    assert (model[1].eps, model[1].momentum, model[1].training) == (1e-3, None, False)
    assert fusions(model, x) == ["norm relu", "norm residual relu", "bias gelu"]
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(model(x), stored["output"])


def test_a_newer_format_is_refused(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fused_act.conversion.converted, "FORMAT_VERSION", 99)
        data = pickle.dumps(pair[0])
    with pytest.raises(ValueError, match="newer fused_act"):
        pickle.loads(data)


def test_converting_twice_changes_nothing(pair, x):
    model, original = pair
    explanation, modules = fused_act.explain(model), list(model.modules())
    for examples in ((), (x,)):
        fused_act.convert(model, *examples)
        assert (fused_act.explain(model), list(model.modules())) == (explanation, modules)
    assert_same(model, original, x)


def test_other_models_are_untouched(x):
    model, other = Net().double(), Net().double()
    other.act = model.act
    fused_act.convert(model, x)
    assert type(other.act) is nn.LeakyReLU
    assert fusions(other, x) == []


def test_revert_restores_every_module_and_attribute(x):
    model = Net().double()
    before = [(module, type(module), set(vars(module))) for module in model.modules()]
    assert fused_act.revert(fused_act.convert(model, x)) is model
    assert [(module, type(module), set(vars(module))) for module in model.modules()] == before
    assert b"fused_act" not in pickle.dumps(model)


@each("path", ["stem.0", "stem.1", "stem.2", "fc", "act"])
@each("when", ["before", "after"])
@each("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_hooks_see_what_they_would_have_seen(x, path, when, kind):
    def observed(converts):
        torch.manual_seed(0)
        model, seen = Net().double(), []
        model.stem[2].inplace = False
        module = model.get_submodule(path)
        if converts and when == "after":
            fused_act.convert(model, x)
        handle = getattr(module, f"register_{kind}")(lambda _, *values: seen.append(values))
        if converts and when == "before":
            fused_act.convert(model, x)
            assert path == "stem.0" or "has a hook" in fused_act.explain(model)
            seen.clear()
        model(x.clone().requires_grad_()).square().sum().backward()
        handle.remove()
        assert when == "before" or not converts or fusions(model, x) == FUSED
        return seen

    expected = observed(False)
    assert len(expected) == 1
    torch.testing.assert_close(observed(True), expected)


def test_a_global_hook_sees_every_module(pair, x):
    names = []
    handle = nn.modules.module.register_module_forward_hook(
        lambda m, *_: names.append(type(m).__name__)
    )
    with handle:
        pair[0](x)
    assert names == ["Linear", "BatchNorm1d", "ReLU", "Sequential", "Linear", "LeakyReLU", "Net"]


def test_modules_may_be_changed_afterwards(pair, x):
    for model in pair:
        torch.manual_seed(1)
        model.act = nn.Hardswish()
        model.stem[1] = nn.LayerNorm(6).double()
        nn.utils.parametrizations.weight_norm(model.fc)
    assert_same(*pair, x)
    for model in pair:
        model.stem.insert(0, nn.Tanh())
    assert_same(*pair, x)


def test_sequentials_need_no_example_inputs():
    class Stack(nn.Sequential):
        pass

    layers = [
        nn.Conv1d(2, 4, 3),
        nn.GELU(),
        nn.Dropout(0.0),
        nn.Flatten(),
        nn.Linear(12, 4),
        nn.SELU(),
    ]
    model, original = converted_pair(Stack(*layers, nn.Softmax(1)))
    x = torch.randn(3, 2, 5, dtype=torch.float64)
    assert_same(model, original, x)
    assert fusions(model, x) == ["bias gelu", "bias selu"]
    assert "SoftmaxBackward0" not in model(x).grad_fn.name()


@each(
    "layer", ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]
)
@each("batched", [True, False])
def test_a_convolution_without_its_bias(layer, batched):
    options = {"output_padding": 1} if "Transpose" in layer else {"padding_mode": "reflect"}
    convolution = getattr(nn, layer)(2, 4, 3, stride=2, padding=1, groups=2, **options)
    model, original = converted_pair(nn.Sequential(convolution, nn.ReLU(True)))
    x = torch.randn(*[3] * batched, 2, *[5] * int(layer[-2]), dtype=torch.float64)
    assert_same(model, original, x)
    assert fusions(model, x) == ["bias relu"]


def test_a_linear_layer_keeps_its_bias_unless_that_needs_a_gradient(x):
    model, original = converted_pair(nn.Sequential(nn.Linear(6, 6), nn.ReLU()))
    assert fusions(model, x) == ["bias relu"]
    with torch.no_grad():
        assert fusions(model, x) == ["relu"]
    for each_model in (model, original):
        each_model[0].bias.requires_grad_(False)
    assert fusions(model, x) == ["relu"]
    assert_same(model, original, x)


def test_dropout_against_its_own_mask(x):
    model, original = converted_pair(nn.Sequential(nn.Linear(6, 40), nn.ReLU(), nn.Dropout(0.4)))
    expected = original[:2](x)
    keep = keep_of(expected, 0.4)
    torch.testing.assert_close(model(x), expected * keep)
    torch.testing.assert_close(model.eval()(x), expected)


def test_sync_batch_norm_and_subclasses_are_left_alone(x):
    class Frozen(nn.BatchNorm1d):
        def forward(self, x):
            return x

    for norm in (nn.SyncBatchNorm(6).eval(), Frozen(6)):
        model, original = converted_pair(nn.Sequential(norm, nn.ReLU()), x)
        assert f"is a {type(norm).__name__}" in fused_act.explain(model)
        assert fusions(model, x) == ["relu"]
        assert_same(model, original, x)


def test_a_norm_keeps_torchs_strides_and_dimension_check():
    model, original = converted_pair(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    assert_same(model, original, torch.randn(3, 5, 4, dtype=torch.float64).transpose(1, 2))
    with pytest.raises(ValueError, match="expected 2D or 3D input"):
        model(torch.randn(2, 4, 2, 2, dtype=torch.float64))


def test_a_sequential_subclass_that_calls_super(x):
    class Residual(nn.Sequential):
        def forward(self, x):
            x += super().forward(x)
            return F.relu(x)

    layers = (nn.Tanh(), nn.Dropout(1.0), nn.Linear(6, 6), nn.SiLU())
    model, original = converted_pair(Residual(*layers), x)
    assert_same(model, original, x)
    assert fusions(model, x) == ["tanh dropout", "bias silu", "relu"]


def test_unusual_stock_modules(x):
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU6())
    model[0].bias = nn.Parameter(torch.randn(1, 6))
    model[3].max_val = 0.1
    assert_same(*converted_pair(model), x)
    greyscale = torch.randn(2, 5, 5, 1, dtype=torch.float64).permute(0, 3, 1, 2)
    model, original = converted_pair(
        nn.Sequential(nn.BatchNorm2d(1), nn.ReLU(), nn.Conv2d(1, 4, 3))
    )
    assert model(greyscale).stride() == original(greyscale).stride()


@needs_torchscript
def test_verification_leaves_no_trace_of_what_forward_does(x):
    class Restless(Net):
        def __init__(self):
            super().__init__()
            self.scripted = torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.ReLU()).double())
            self.register_buffer("expanded", torch.arange(4.0).expand(3, 4))
            self.register_buffer("growing", torch.empty(0))
            self.average = nn.Parameter(torch.zeros(()), requires_grad=False)
            self.step, self.history, self.generator = torch.zeros(()), [], torch.Generator()

        def forward(self, x, cache):
            self.step += 1
            self.average.data += 1
            self.growing.resize_(len(self.growing) + 1).zero_()
            self.history.append(torch.rand(1, generator=self.generator))
            cache.seen = x.numpy()
            return self.act(self.fc(self.scripted(x)))

    model, cache = Restless().double(), types.SimpleNamespace()
    model.expanded = torch.arange(4.0).expand(3, 4)
    state = model.generator.get_state()
    with torch.no_grad():
        fused_act.convert(model, x, cache)
    assert (model.step, model.average, len(model.growing), model.history) == (0, 0, 0, [])
    assert torch.equal(model.generator.get_state(), state)
    assert not vars(cache)
    assert fusions(model, x, cache=cache) == ["bias leaky_relu"]


@needs_torchscript
def test_torchscript(x):
    model, original = converted_pair(nn.Sequential(nn.Linear(6, 6), nn.ReLU()))
    torch.testing.assert_close(torch.jit.script(model)(x), original(x))


def test_a_wrapper_around_forward_survives(pair, x):
    model, original = pair
    model.inner = model.forward
    model.forward = types.MethodType(lambda self, x: -self.inner(x), model)
    for wrapped in (copy.deepcopy(model.eval()), fused_act.revert(model)):
        torch.testing.assert_close(wrapped(x), -original.eval()(x))


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("stays_registered", [False, True])
def test_a_plain_attribute_stands_in_for_a_layers_parameter(name, stays_registered):
    model, original = converted_pair(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    for layer in (model[0], original[0]):
        value = (getattr(layer, name).detach() + 1).requires_grad_()
        if not stays_registered:
            delattr(layer, name)
        vars(layer)[name] = value
    x = torch.randn(4, 8, dtype=torch.float64)
    torch.testing.assert_close(model(x), original(x))
    assert fusions(model, x) == ["bias relu"]

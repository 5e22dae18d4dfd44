"""A model that recomputes behaves as one that does not."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.recomputing import Calls, assert_exact, gradients, is_dropped, twins
from support.table import assert_identical, each
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import fused_act
from fused_act._core.timing import kept_bytes, peak_bytes
from fused_act._recomputation import values
from fused_act.conversion import converted
from fused_act.conversion.runtime import rewriting

on_each_device = pytest.mark.only_on("portable", "cuda")
MODIFIED = "modified by an inplace operation"


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.batch_norm = nn.LayerNorm(width), nn.BatchNorm1d(width)
        self.first, self.second, self.third = (nn.Linear(width, width) for _ in range(3))
        self.dropout = nn.Dropout(0.25)

    def forward(self, x):
        x = x + self.dropout(self.second(F.gelu(self.first(self.norm(x)))))
        return F.relu(self.batch_norm(self.third(x)) + x)


def network(depth=3):
    return nn.Sequential(*(Block() for _ in range(depth)), nn.Linear(32, 4))


def batch():
    return torch.randn(256, 32)


def kept(model, x):
    return kept_bytes(lambda: model(x), x.device)


def recomputes(model):
    return kept(model, x := batch()) < kept(twins(fused_act.revert(copy.deepcopy(model)))[1], x)


def hooks_in_force():
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@on_each_device
@each("autocast", [None, torch.bfloat16])
def test_gradients_statistics_and_random_numbers_are_the_same(target, autocast):
    pair, x = twins(network()), batch()
    with torch.autocast(target.device, autocast, autocast is not None):
        assert_exact(pair, x)
    after = [(gradients(model, x), torch.rand(3)) for model in pair]
    assert_identical(*after)


@each("name", zoo.QUICK)
def test_public_architectures(name):
    model, keywords = zoo.ARCHITECTURES[name]()

    def output(model):
        result = model(**keywords)
        return result if isinstance(result, torch.Tensor) else result[0]

    pair = twins(Calls(output, model.train()))
    assert_exact(pair)
    with_it, without = (kept_bytes(each, torch.device("cpu")) for each in pair)
    assert with_it < 0.95 * without


def test_memory_falls_after_forward_and_at_the_peak():
    model = nn.Sequential(
        *(m for _ in range(8) for m in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()))
    )
    pair, x = twins(model), torch.randn(4096, 32)
    assert kept(pair[0], x) < 0.4 * kept(pair[1], x)
    peaks = [peak_bytes(lambda m=m: m(x).sum().backward(), x.device) for m in pair]
    assert peaks[0] < 0.5 * peaks[1]


@on_each_device
@each(
    "pool, shape, index_bytes",
    [
        (nn.MaxPool2d(3, 2, 1), (2, 3, 16, 16), 2),
        (nn.MaxPool2d(2), (1, 1, 256, 256), 2),
        (nn.MaxPool2d(2), (1, 1, 256, 258), 4),
        (nn.MaxPool3d(2), (1, 2, 64, 32, 32), 2),
    ],
)
def test_pooling_keeps_narrow_indices(target, pool, shape, index_bytes):
    pair, x = twins(Calls(pool.forward)), torch.randn(shape, requires_grad=True)
    assert_exact(pair, x)
    spared = kept(pair[1], x) - kept(pair[0], x)
    assert spared == pytest.approx((8 - index_bytes) * pool(x).numel(), abs=512)


def test_a_tensor_that_had_no_recipe_gets_one_in_a_larger_call():
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    pair = twins(model)
    for _ in range(3):
        pair[0](torch.randn(2, 32))  # Too small to be worth a copy of the norm's parameters.
    assert kept(pair[0], batch()) < 0.7 * kept(pair[1], batch())


def test_a_residual_run_is_rebuilt_once():
    def run(x):
        for _ in range(12):
            x = torch.relu(F.layer_norm(x.sin(), (32,)) + x)
        return x.sum()

    model, x = twins(Calls(run))[0], batch().requires_grad_()
    for _ in range(2):
        loss = model(x * 1)
    for _ in range(2):
        with profile() as recorded:
            loss.backward(retain_graph=True)
        assert Counter(event.name for event in recorded.events())["aten::relu"] == 12


def test_a_very_long_run_does_not_exhaust_the_stack():
    def run(x):
        for _ in range(1500):
            x = F.silu(x) + 0.5 * x
        return x

    assert_exact(twins(Calls(run)), torch.randn(16) / 1e30)


@on_each_device
def test_higher_derivatives_and_a_double_backward(target):
    def derivatives(model):
        output, first = gradients(model, x, create_graph=True)
        loss = sum(each.square().sum() for each in first)
        parameters = list(model.parameters())
        second = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        part = torch.autograd.grad(output.sum(), parameters[-4], retain_graph=True)
        return second, part, torch.autograd.grad(output.sum(), parameters)

    x = batch()
    assert_identical(*map(derivatives, twins(network())))


def test_forward_may_differentiate():
    def residual(net, x):
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        return slope * net(x)

    mlp = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 1))
    assert_exact(twins(Calls(residual, mlp)), batch())


@each(
    "transform",
    [
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sum())),
        lambda f: torch.func.vmap(f),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: torch.func.jacrev(f)(x[0]),
    ],
)
def test_forward_may_call_a_function_transform(transform):
    mlp = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.SiLU(), nn.Linear(32, 2))
    torchs = torch.autograd.graph.disable_saved_tensors_hooks
    pair = twins(Calls(lambda net, x: F.silu(transform(net)(F.silu(x))).square(), mlp))
    assert_exact(pair, batch())
    assert torch.autograd.graph.disable_saved_tensors_hooks is torchs


def test_under_a_function_transform():
    mlp = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.SiLU(), nn.Linear(32, 2))
    x = batch()
    assert_identical(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in twins(mlp)))


def test_a_reader_that_compares_values_gets_the_same_bits():
    model = Calls(lambda norm, x: norm(x).amax(-1), nn.GroupNorm(4, 32, 0.1))
    assert_exact(twins(model), batch())


def test_backward_calls_no_module_or_hook():
    model, calls = twins(network())[0], []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    loss = model(batch()).sum()
    calls.clear()
    loss.backward()
    assert not calls


@each("victim", ["dropped", "operand", "kept", "parameter"])
def test_a_changed_tensor_gets_autograds_error(victim):
    def function(layer, x):
        tensors.update(operand=x * 2, kept=x.exp(), parameter=layer.weight)
        tensors["dropped"] = F.silu(tensors["operand"])
        return layer(tensors["dropped"]) * tensors["kept"]

    tensors = {}
    for model in twins(Calls(function, nn.Linear(32, 32))):
        output = model(batch().requires_grad_())
        tensors[victim].detach().add_(1)
        with pytest.raises(RuntimeError, match=MODIFIED):
            output.sum().backward()


def test_what_only_a_side_branch_saved_may_be_changed():
    def function(x):
        other = x * 2
        function.unused = other.sin()
        y = (F.silu(x) + other).square()
        other.add_(1)
        return y

    assert_exact(twins(Calls(function)), batch())


@each("norm", [nn.LayerNorm(32), nn.BatchNorm1d(32), nn.GroupNorm(2, 32), nn.RMSNorm(32)])
@each("training", [True, False])
def test_a_norms_parameters_may_be_stepped_before_a_partial_backward(norm, training):
    def gradient(model):
        output = model(x)
        with torch.no_grad():
            for tensor in (*model[1].parameters(), *model[1].buffers()):
                tensor.add_(1)
        return torch.autograd.grad(output.square().sum(), model[2].weight)

    x = batch()
    model = nn.Sequential(nn.Linear(32, 32), norm, nn.Linear(32, 32)).train(training)
    assert recomputes(twins(model)[0])
    assert_identical(*map(gradient, twins(model)))


def _without_grad(y):
    with torch.no_grad():
        y.mul_(2)


def _rebound(y):
    y.data = y.data.sign()


HIDDEN_WRITES = [_without_grad, _rebound, lambda y: y.data.mul_(2), lambda y: y.detach().mul_(2)]


@each("write", HIDDEN_WRITES)
@each("after", [lambda y: y, torch.relu, lambda y: y.double()])
def test_a_write_that_the_graph_does_not_show(write, after):
    def function(x):
        write(y := F.silu(x))
        return after(y)

    assert not is_dropped(function, batch()) or after(batch()).dtype == torch.float64


def test_a_write_through_data_after_another_node_has_saved_the_tensor():
    def function(x):
        y = torch.sigmoid(F.silu(x))
        x.cos()
        y.data.mul_(2)
        return y

    assert not is_dropped(function, batch())


@each(
    "clip",
    [lambda y: y.data.clamp_(max=9), lambda y: (array := y.detach().numpy()).clip(None, 9, array)],
)
def test_a_hidden_write_that_at_first_changes_nothing(clip):
    def function(layer, x):
        clip(y := F.silu(x))
        return layer(y)

    pair = twins(Calls(function, nn.Linear(32, 32)))
    for scale in (1, 20):
        assert_exact(pair, batch() * scale)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.other, self.last = (nn.Linear(256, 256) for _ in range(3))
        self.norm = nn.BatchNorm1d(256)

    def forward(self, x):
        return self.last(torch.tanh(self.norm(self.first(x)) + self.other(x)))


@pytest.mark.default_sizes
@each(
    "build, rows",
    [
        (lambda: nn.Sequential(nn.Linear(256, 256), nn.GroupNorm(8, 256), nn.ReLU()), 1024),
        (lambda: nn.Sequential(nn.Linear(256, 16384), nn.BatchNorm1d(16384), nn.ReLU()), 4),
        (lambda: nn.Sequential(nn.Linear(256, 256), nn.ELU(inplace=True)), 1024),
        (Branches, 1024),
    ],
)
def test_fusion_alone_keeps_at_most_a_mask_more_than_torch(build, rows):
    model, x = build(), torch.randn(rows, 256)
    eager = kept_bytes(lambda: model(x), x.device)
    fused_act.convert(model, recompute=False)
    mask = model(x).numel() // 8
    assert kept_bytes(lambda: model(x), x.device) <= eager + mask


def test_a_function_mode_sees_nothing_of_the_hook():
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function.__name__)
            return function(*args, **kwargs or {})

    seen, x = [], batch()
    for model in twins(Calls(lambda norm, x: norm(x).square(), nn.LayerNorm(32))):
        model(x)
        seen.append([])
        with Recorder():
            model(x)
    assert seen[0] == seen[1]


def test_a_hook_that_begins_to_write_through_data():
    pair = twins(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)))
    assert_exact(pair, x := batch())
    for model in pair:
        model[1].register_forward_hook(lambda module, args, y: y.data[:, 3].zero_() is None or None)
    assert_exact(pair, x)


@each("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_hook_behind(error):
    def function(x):
        assert hooks_in_force()
        F.silu(x).square()
        raise error

    torchs = torch.autograd.graph.disable_saved_tensors_hooks
    with pytest.raises(error):
        twins(Calls(function))[0](batch().requires_grad_())
    assert hooks_in_force() is None
    assert torch.autograd.graph.disable_saved_tensors_hooks is torchs


def test_nothing_outlives_the_output_or_the_model():
    model, x = twins(network())[0], batch()
    gc.collect()
    gc.disable()
    try:
        model(x)
        model(x).sum().backward(retain_graph=True)
        assert not [each for each in gc.get_objects() if type(each) is values.Value]
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


@on_each_device
@each("reentrant", [False, True])
@each("outside", [False, True])
def test_with_a_checkpoint(target, reentrant, outside):
    def grads(model):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        (run(model, leaf) if outside else model(leaf)).square().sum().backward()
        return leaf.grad, [each.grad for each in model.parameters()]

    def run(module, x):
        return checkpoint(module, x, use_reentrant=reentrant)

    x = batch()
    inside = Calls(lambda a, b, c, x: c(run(b, a(x))), Block(), Block(), Block())
    assert_identical(*map(grads, twins(network() if outside else inside)))


def test_another_hook_sees_every_saved_tensor():
    def saved(model):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.append(t.shape) or t.detach(), lambda t: t
        ):
            return gradients(model, x), shapes

    x = batch()
    assert_identical(*map(saved, twins(network())))


def test_under_torch_compile_and_around_it():
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
    x, graphs = batch(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(twins(model)[0], fullgraph=True, backend=backend)
    assert_identical(gradients(compiled, x), gradients(model, x))

    def with_a_break(net, x):
        y = net(x)
        torch._dynamo.graph_break()
        return y.sin()

    graphs.clear()
    around = Calls(torch.compile(with_a_break, backend=backend), model)
    assert_identical(gradients(twins(around)[0], x), gradients(around, x))
    assert len(graphs) <= 4


def test_with_the_monitor():
    pair, x = twins(network()), batch()
    with fused_act.monitor(pair[0], every=1), fused_act.monitor(pair[1], every=1):
        assert_exact(pair, x)


def test_without_the_extension(monkeypatch):
    monkeypatch.setattr(rewriting, "native", None)
    pair = twins(network())
    assert_exact(pair, batch())
    assert kept(pair[0], batch()) < 0.7 * kept(pair[1], batch())


def test_from_several_threads():
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
    pair, x, results = twins(model), batch(), []

    def work(model):
        results.extend(torch.autograd.grad(model(x).sum(), model[3].weight) for _ in range(20))

    threads = [threading.Thread(target=work, args=(each,)) for each in (*pair, pair[0], pair[0])]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert_identical(results, results[:1] * 80)


@each("recompute", [True, False])
def test_the_choice_survives_copies_and_pickles(recompute):
    model = fused_act.convert(network(), recompute=recompute)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert recomputes(twin) == recompute
    assert recomputes(fused_act.convert(model, recompute=not recompute)) != recompute
    assert not any(map(converted.conversion_of, fused_act.revert(model).modules()))


def test_recompute_is_true_or_false():
    model = network()
    with pytest.raises(TypeError, match="recompute must be True or False, got 'no'"):
        fused_act.convert(model, recompute="no")
    assert type(model) is nn.Sequential


def test_a_models_main_parts_recompute_when_called_alone():
    model = fused_act.convert(nn.ModuleDict({"whole": Calls(None, network(), network())}))
    assert recomputes(model["whole"].layers[0])
    assert inspect.signature(model["whole"].forward) == inspect.signature(Calls(None).forward)


@pytest.mark.default_sizes
def test_calls_too_small_to_gain_go_without_the_hook():
    def function(net, x):
        hooked.append(hooks_in_force() is not None)
        return net(x)

    hooked = []
    model = twins(Calls(function, network()))[0]
    for rows in (8, 8, 4, 8192, 8192, 8):
        model(torch.randn(rows, 32))
    assert hooked == [True, False, False, True, True, False]

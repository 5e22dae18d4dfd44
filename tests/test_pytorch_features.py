"""Our functions, modules and converted models under the rest of PyTorch."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from support.models import results
from support.table import each, formula
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import checkpoint

import fused_act
from fused_act import functional as ours
from fused_act._core.extension import KERNEL_IDS

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.tail = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.2, inplace=True), nn.Softmax(1))
        self.bias = nn.Parameter(torch.randn(8))

    def forward(self, x):
        hidden = (F.leaky_relu(self.fc(x) + self.bias, 0.1) * 1.5).clamp(-1.2, 1.2)
        hidden = F.relu(self.norm(hidden) + x)
        return (
            self.tail(torch.tanh(hidden) * torch.sigmoid(x))
            + F.glu(torch.cat([x, hidden], 1)).tanh()
        )


class Functional(Plain):
    def forward(self, x):
        hidden = ours.leaky_relu(self.fc(x), 0.1, bias=self.bias, gain=1.5, clamp=1.2)
        norm = self.norm
        running = (norm.running_mean, norm.running_var)
        hidden = ours.batch_norm_act(hidden, *running, norm.weight, norm.bias, residual=x)
        tail = ours.softmax(ours.leaky_relu_(self.tail[0](ours.gated_tanh(hidden, x)), 0.2), 1)
        return tail + fused_act.autograd.TanhFunction.apply(ours.glu(torch.cat([x, hidden], 1)))


class Modules(Plain):
    def __init__(self):
        super().__init__()
        self.first = fused_act.nn.BiasAct(8, nn.LeakyReLU(0.1), gain=1.5, clamp=1.2)
        self.first.bias = self.bias
        self.norm = fused_act.nn.BatchNormAct(8)
        self.tail[1], self.tail[2] = fused_act.nn.LeakyReLU(0.2, True), fused_act.nn.Softmax(1)
        self.tanh, self.sigmoid, self.glu = (
            fused_act.nn.Tanh(),
            fused_act.nn.Sigmoid(),
            fused_act.nn.GLU(),
        )

    def forward(self, x):
        hidden = self.norm(self.first(self.fc(x)), x)
        return self.tail(self.tanh(hidden) * self.sigmoid(x)) + self.tanh(
            self.glu(torch.cat([x, hidden], 1))
        )


def build(kind):
    torch.manual_seed(0)
    model = {"functions": Functional, "modules": Modules}.get(kind, Plain)().eval()
    return fused_act.convert(model, torch.randn(4, 8)) if kind == "converted" else model


@pytest.fixture(params=["functions", "modules", "converted"])
def model(request):
    torch._dynamo.reset()
    return build(request.param)


@pytest.fixture
def plain():
    return build("plain")


@pytest.fixture
def x():
    return torch.randn(5, 8)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_compile_with_dynamic_shapes(model, plain):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    has_ours = isinstance(model, (Functional, Modules))  # A converted model's code is its own.
    for rows, compiles, uses_operators in (
        (5, True, False),
        (11, False, False),
        (5000, has_ours, has_ours),
        (7001, False, False),
    ):
        graphs.clear()
        x = torch.randn(rows, 8)
        torch.testing.assert_close(
            results(compiled, x)[:2], results(plain, x)[:2], rtol=1e-3, atol=1e-3
        )
        assert (bool(graphs), "masked_forward" in "".join(graphs)) == (compiles, uses_operators)


def test_inductor_calls_the_operators_in_any_layout():
    function = lambda x, bias: ours.leaky_relu(x.cos(), bias=bias, bias_dim=1, clamp=0.5).sum(0)  # noqa: E731
    x = torch.randn(8, 3, 41, 41).contiguous(memory_format=torch.channels_last).requires_grad_()
    bias = torch.randn(3, requires_grad=True)
    outputs = (torch.compile(function, fullgraph=True, dynamic=True)(x, bias), function(x, bias))
    close(*((y, torch.autograd.grad(y.sum(), (x, bias))) for y in outputs))


@each("recompute", [False, True])
def test_compiled_autograd_over_our_nodes(recompute):
    def gradients(rows, slope, is_compiled):
        torch.manual_seed(0)
        model = fused_act.convert(
            nn.Sequential(
                *(nn.Linear(8, 8), nn.LeakyReLU(slope), nn.Dropout(0.5)),
                *(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.SiLU()),
                *(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(1)),
            ),
            recompute=recompute,
        )
        output = model(torch.randn(rows, 8))
        assert output.grad_fn.name() == "FusedSoftmaxBackward"
        loss = output.square().sum()
        with torch._dynamo.config.patch(compiled_autograd=is_compiled):
            torch.compile(lambda: loss.backward(), backend="aot_eager", disable=not is_compiled)()
        return [each.grad for each in model.parameters()]

    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters["compiled_autograd"]
    counts.clear()
    # A graph is reused, and must not keep the sizes or the settings of its first call.
    for case in ((16, 0.1), (16, 0.3), (24, 0.3)):
        close(gradients(*case, True), gradients(*case, False))
    assert 0 < counts["captures"] < 3


def test_a_gradient_from_compiled_autograd_can_be_differentiated():
    x = torch.randn(4, 6, requires_grad=True)
    loss = ours.relu(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    close(torch.autograd.grad(slope.square().sum(), x)[0], torch.zeros_like(x))


@each("name", ["ReLU", "LeakyReLU", "Sigmoid"])
def test_compiled_autograd_functions(name, x):
    function = getattr(fused_act.autograd, f"{name}Function")
    arguments = (0.3,) * (name == "LeakyReLU")
    compiled = torch.compile(
        lambda x: function.apply(x, *arguments), backend="aot_eager", fullgraph=True
    )
    x.requires_grad_()
    close(
        *(
            (y, torch.autograd.grad(y.sum(), x))
            for y in (compiled(x), getattr(nn, name)(*arguments)(x))
        )
    )


def test_compiled_dropout_and_training_statistics():
    block = nn.Sequential(
        fused_act.nn.BatchNormAct(8), fused_act.nn.BiasAct(8, "sigmoid", dropout=0.5)
    )
    eager, x = copy.deepcopy(block), torch.randn(5000, 8, requires_grad=True)
    y = torch.compile(block, backend="aot_eager", fullgraph=True)(x)
    expected = eager[1].eval()(eager[0](x))
    assert 0.45 < (y == 0).float().mean() < 0.55
    close(y, expected * 2 * (y != 0))
    close(block.state_dict(), eager.state_dict())


@each("name, clamp", [("relu", None), ("leaky_relu", None), ("leaky_relu", 0.5)])
@each("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(name, clamp, dtype):
    x, residual = (torch.randn(7, 5, dtype=dtype).T.requires_grad_() for _ in range(2))
    for bias, bias_dim in ((None, None), (torch.randn(5, requires_grad=True), 0)):
        settings = (KERNEL_IDS[name], 0.1, 0.0, 2.0, clamp, bias_dim)
        torch.library.opcheck(
            torch.ops.fused_act.masked_forward.default, (x, bias, residual, *settings)
        )
        y, *masks = torch.ops.fused_act.masked_forward(x, bias, residual, *settings)
        arguments = (torch.randn(5, 7, dtype=dtype), *masks, y.stride(), *settings)
        torch.library.opcheck(torch.ops.fused_act.masked_backward.default, arguments)


def test_the_operator_is_twice_differentiable():
    x, bias = (
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4,))
    )
    settings = (KERNEL_IDS["leaky_relu"], 0.1, 0.0, 2.0, 1.0, 1)
    function = lambda x, bias: torch.ops.fused_act.masked_forward(x, bias, None, *settings)[0] ** 2  # noqa: E731
    assert torch.autograd.gradcheck(function, (x, bias))
    assert torch.autograd.gradgradcheck(function, (x, bias))


def test_autocast(model, plain, x):
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = results(model, x), results(plain, x)
    # A module's own fp32 bias does not widen its result, so only the values are compared.
    torch.testing.assert_close(actual[:2], expected[:2], rtol=0.05, atol=0.05, check_dtype=False)
    assert actual[0].dtype == expected[0].dtype


@each("options", [{"use_reentrant": True}, {"use_reentrant": False}])
def test_checkpointing(model, plain, x, options):
    x.requires_grad_()
    checkpoint.checkpoint(model, x, **options).square().sum().backward()
    expected = torch.autograd.grad(plain(x).square().sum(), (x, *plain.parameters()))
    close([x.grad, *(parameter.grad for parameter in model.parameters())], list(expected))


def test_function_transforms(model, plain, x):
    for transform in (
        lambda f: torch.vmap(f)(x[:, None].expand(5, 2, 8)),
        lambda f: torch.func.grad(lambda x: f(x).square().sum())(x),
        lambda f: torch.func.jacfwd(f)(x),
        lambda f: torch.func.hessian(lambda x: f(x).square().sum())(x[:1]),
        lambda f: torch.func.functionalize(f)(x),
    ):
        close(transform(model), transform(plain))
    doubled = {"fc.weight": plain.fc.weight * 2}
    close(*(torch.func.functional_call(f, doubled, x) for f in (model, plain)))


def test_forward_mode(model, plain, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        close(*(tuple(forward_ad.unpack_dual(f(dual))) for f in (model, plain)))


def test_forward_mode_through_an_operand_alone(x):
    with forward_ad.dual_level():
        bias = forward_ad.make_dual(*torch.randn(2, 8))
        outputs = (ours.tanh(x, bias=bias), formula("tanh", x, bias))
        close(*(tuple(forward_ad.unpack_dual(y)) for y in outputs))


def test_inference_mode(model, plain, x):
    with torch.inference_mode():
        close(model(x.clone()), plain(x))


TRACERS = {
    "export": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    ).module(),
    "strict_export": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=True
    ).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(
        model, tracing_mode="symbolic", _allow_non_fake_inputs=True
    )(x),
    "jit": lambda model, x: torch.jit.trace(model, x),
}


@each("tracer", [name for name in TRACERS if name != "jit" or hasattr(torch.jit, "trace")])
def test_tracers_record_standard_operators(model, plain, tracer):
    traced = TRACERS[tracer](model, torch.randn(5000, 8))
    code = str(traced.inlined_graph) if tracer == "jit" else str(traced.graph)
    assert not any(
        word in code
        for word in (
            "fused_act::",
            "ops.fused_act",
            "target=fused_act",
            "PythonOp",
            "autograd_function",
        )
    )
    x = torch.randn(9, 8, requires_grad=True)
    close(*((y, torch.autograd.grad(y.square().sum(), x)) for y in (traced(x), plain(x))))


def test_onnx(model, plain, x):
    runtime = pytest.importorskip("onnxruntime")
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    assert {node.domain for node in program.graph.node} == {""}
    session = runtime.InferenceSession(program.SerializeToString())
    (output,) = session.run(None, {session.get_inputs()[0].name: (2 * x).numpy()})
    close(torch.from_numpy(output), plain(2 * x))

"""What only a device can show. The rest of the case table runs on it too."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import targets
from support.models import fusions
from support.recomputing import twins
from support.table import assert_identical, each, with_grads
from torch import nn

import fused_act
from fused_act import functional as ours

pytestmark = [
    pytest.mark.skipif(not targets.HAS_GPU, reason="needs a GPU"),
    pytest.mark.only_on("cuda", "triton"),
]

OPERATIONS = {
    "chain": lambda x, bias: ours.gelu(x, bias=bias, gain=2.0),
    "softmax": lambda x, bias: ours.softmax(x + bias, 1),
    "batch_norm": lambda x, bias: ours.batch_norm_act(x, None, None, bias, bias, True),
    "snake": lambda x, bias: ours.snake(x, bias, bias.exp(), bias=bias),
    "group_norm": lambda x, bias: ours.group_norm_act(
        x.view(8, -1, len(bias)).mT, 32, bias, bias
    ).mT.flatten(0, 1),
}


@each("name", list(OPERATIONS))
def test_a_side_stream_without_synchronising(target, name):
    x, grad = torch.randn(2, 512, 1024)
    bias = torch.randn(1024)
    expected = with_grads(OPERATIONS[name], [x, bias], grad)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # A kernel on another stream would read zeros.
            actual = with_grads(OPERATIONS[name], [late.copy_(x), bias], grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_identical(actual, expected)


def captured(step):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = step()
    return graph, outputs


@each("name", list(OPERATIONS))
def test_a_graph_replays_forward_and_backward(target, name):
    x, grad = torch.randn(2, 64, 96)
    bias = torch.randn(96)
    graph, outputs = captured(lambda: with_grads(OPERATIONS[name], [x, bias], grad))
    x.normal_()
    graph.replay()
    assert_identical(outputs, with_grads(OPERATIONS[name], [x, bias], grad))


def test_each_replay_of_a_converted_model_draws_a_new_mask(target):
    model = fused_act.convert(nn.Sequential(nn.Linear(8, 4096), nn.Sigmoid(), nn.Dropout(0.5)))
    x = torch.randn(4, 8)
    graph, y = captured(lambda: model(x))
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(y != 0)
    assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


def test_a_graph_replays_recomputation_with_each_replays_masks(target):
    layers = (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.5), nn.Linear(64, 4))
    pair, x = twins(nn.Sequential(*layers)), torch.randn(128, 64)

    def step(model):
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    graph, grads = captured(lambda: step(pair[0]))
    for seed in range(2):
        x.normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert_identical(grads, step(pair[1]))


def test_recomputation_waits_for_the_device_only_in_its_first_call(target):
    layers = (nn.Linear(64, 64), nn.LayerNorm(64), nn.Dropout(0.5), nn.Linear(64, 4))
    model, x = twins(nn.Sequential(*layers))[0], torch.randn(128, 64)
    model(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model[3].weight.grad.isfinite().all()


@each("converted", [False, True])
def test_the_monitor_never_waits_for_the_device(target, converted):
    layers = (nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 64), nn.Tanh())
    model, x = nn.Sequential(*layers), torch.randn(128, 64)
    model[0].bias.data[:] = -100
    (fused_act.convert(model) if converted else model)(x)
    with fused_act.monitor(model, every=5) as health:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(18):
                model(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert health.report().layers["1"].since == {"dying": 0}


@each(
    "layers",
    [
        *(
            lambda name=name: [getattr(nn, name)()]
            for name in ("Mish", "LogSigmoid", "CELU", "Softsign", "Tanhshrink", "PReLU")
        ),
        lambda: [nn.LogSoftmax(1)],
        lambda: [nn.Softmin(1)],
        lambda: [nn.GroupNorm(2, 8), nn.SiLU()],
        lambda: [nn.GroupNorm(2, 8), nn.PReLU()],
        lambda: [nn.InstanceNorm1d(8, affine=True), nn.ReLU()],
    ],
)
def test_more_converted_dtypes_under_autocast(target, layers):
    original = nn.Sequential(nn.Conv1d(8, 8, 1), *layers())
    model, x = fused_act.convert(copy.deepcopy(original)), torch.randn(2, 8, 256)
    with torch.autocast("cuda"):
        actual = model(x)
        torch.testing.assert_close(actual, original(x), rtol=1e-2, atol=1e-2)
    assert actual.grad_fn.name().startswith("Fused")


def test_more_than_two_billion_elements(target):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB")
    rows = (1 << 21) + 3
    x = torch.ones(rows, 1024, dtype=torch.bfloat16)
    x[-2:, ::3] = -5
    bias = torch.zeros(1024)
    grad = x.new_ones(()).expand_as(x)
    y, grad_x, grad_bias = with_grads(lambda x, bias: ours.relu(x, bias=bias), [x, bias], grad)
    assert_identical(y[-4:], x[-4:].relu())
    assert_identical(grad_x[-4:], (x[-4:] > 0).to(x.dtype))
    assert_identical(grad_bias, rows - 2.0 * (x[-1] < 0))
    del y, grad_x
    assert 0.4 < ours.identity(x, dropout=0.5)[-3:].eq(0).float().mean() < 0.6
    torch.testing.assert_close(ours.softmax(x, 1)[-4:], x[-4:].softmax(1))


@each("name", list(OPERATIONS))
def test_threads_on_their_own_streams_stay_right_and_leak_nothing(target, name):
    x, grad = torch.randn(2, 64, 96)
    bias = torch.randn(96)
    expected = with_grads(OPERATIONS[name], [x, bias], grad)
    torch.cuda.synchronize()

    def repeat():
        with fused_act.backend(target.backend), torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(200):
                actual = with_grads(OPERATIONS[name], [x, bias], grad)
            stream.synchronize()
            assert_identical(actual, expected)

    def allocated():
        # The autograd engine's thread may hold its last task's tensors until it takes another.
        torch.empty(0, requires_grad=True).clone().backward(torch.empty(0))
        return torch.cuda.memory_allocated()

    before = allocated()
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(repeat) for _ in range(4)]:
            future.result()
    assert allocated() <= before


def test_a_graph_draws_the_masks_that_eager_calls_would(target):
    x = torch.ones(4096)

    def two_masks():
        return [ours.identity(x, dropout=0.5) for _ in range(2)]

    graph, masks = captured(two_masks)
    with fused_act.backend("torch"):
        plain_graph, plain_masks = captured(two_masks)
    torch.manual_seed(3)
    expected = [two_masks() for _ in range(2)]
    for replayed, outputs in ((graph, masks), (plain_graph, plain_masks)):
        torch.manual_seed(3)
        for pair in expected:
            replayed.replay()
            assert_identical(outputs, pair)


def dispatched(function):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        function()
    return [event.name for event in profile.function_events if event.name.startswith("aten::")]


def test_dropout_and_a_widening_softmax_call_no_op_of_torchs(target):
    x = torch.randn(64, 64, dtype=torch.float16)
    assert dispatched(lambda: ours.relu(x, dropout=0.5)) == []
    with torch.autocast("cuda"):
        assert dispatched(lambda: ours.softmax(x, 1)) == []


def bias_act(activation):
    return fused_act.nn.BiasAct(32, activation)


def norm_act(activation):
    return fused_act.nn.BatchNormAct(32, activation=activation)


@each("dtype", [torch.float16, torch.bfloat16])
@each(
    "name, theirs",
    [("softplus", F.softplus), ("squared_relu", lambda x: F.relu(x) ** 2), ("silu", F.silu)],
)
def test_dtypes_under_autocast_are_torchs(target, dtype, name, theirs):
    x = (300 * torch.randn(4, 32)).to(dtype)
    with torch.autocast("cuda", dtype):
        for actual, expected in [
            (getattr(ours, name)(x), theirs(x)),
            (getattr(ours, name)(x, residual=x, gain=0.5), theirs(x + x) * 0.5),
            (bias_act(name)(x), theirs(x)),
            (norm_act(name)(x), theirs(nn.BatchNorm1d(32)(x))),
            (ours.glu(x / 300, 1, name), x[:, :16] / 300 * theirs(x[:, 16:] / 300)),
            (ours.softmax(x, 1), x.softmax(1)),
        ]:
            eps = torch.finfo(dtype).eps
            torch.testing.assert_close(actual, expected, rtol=2 * eps, atol=eps)


@each("with_norm", [False, True])
@each("name", ["softplus", "relu2", "gelu_new", "gelu_accurate", "gelu_fast", "gelu"])
def test_a_converted_models_dtypes_under_autocast_are_its_twins(target, name, with_norm):
    activations = pytest.importorskip("transformers.activations").ACT2FN
    activation = nn.Softplus() if name == "softplus" else activations[name]
    original = nn.Sequential(nn.Linear(8, 8), *[nn.BatchNorm1d(8)] * with_norm, activation)
    model, x = fused_act.convert(copy.deepcopy(original)), torch.randn(16, 8)
    with torch.autocast("cuda"):
        assert len(fusions(model, x)) == 1
        torch.testing.assert_close(model(x), original(x), rtol=1e-2, atol=1e-2)


def test_a_number_on_the_cpu_may_be_a_gate_or_a_residual(target):
    x, grad = torch.randn(2, 6, 4)
    number = torch.tensor(0.75, device="cpu")
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.silu(x, gate=number, residual=number)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for fused, plain in [
        (lambda x, n: ours.silu(x, gate=n, residual=n), lambda x, n: F.silu(x + n) * n),
        (
            lambda x, n: ours.batch_norm_act(x, None, None, training=True, residual=n),
            lambda x, n: F.relu(F.batch_norm(x, None, None, training=True) + n),
        ),
    ]:
        torch.testing.assert_close(*(with_grads(f, [x, number], grad) for f in (fused, plain)))


def test_a_converted_network_trains_to_its_twins_loss(target):
    original = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 8, 3), nn.SiLU()),
        *(nn.Flatten(), nn.Linear(128, 32), nn.GELU(), nn.Linear(32, 4)),
    )
    model, x = fused_act.convert(copy.deepcopy(original)), torch.randn(32, 1, 8, 8)
    labels = torch.randint(4, (32,))
    assert fusions(copy.deepcopy(model), x) == ["norm relu", "bias silu", "bias gelu"]

    def losses(network):
        optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9)
        for _ in range(30):
            optimizer.zero_grad()
            (loss := F.cross_entropy(network(x), labels)).backward()
            optimizer.step()
            yield loss.item()

    actual, expected = list(losses(model)), list(losses(original))
    assert expected[-1] < expected[0] / 10
    assert actual == pytest.approx(expected, abs=0.01)


def in_a_process(code, **environment):
    command = [sys.executable, "-c", f"import torch, fused_act\n{code}"]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.only_on("triton")
def test_triton_without_a_c_compiler_is_passed_over(target, tmp_path):
    code = "print(fused_act._core.extension.native.serves(2, torch.device('cuda', 0)))"
    result = in_a_process(code, CC="/nonexistent", TRITON_CACHE_DIR=str(tmp_path))
    assert result.stdout == "False\n"
    assert "Triton cannot build a kernel for cuda:0" in result.stderr


@pytest.mark.only_on("triton")
def test_with_triton_alone_small_single_ops_are_left_to_torch(target):
    if fused_act._core.extension.native.serves(1, torch.device("cuda", 0)):
        pytest.skip("the CUDA kernels serve this GPU")
    small, large = (torch.randn(n, 1024, requires_grad=True) for n in (4, 4096))
    with fused_act.backend("auto"):
        outputs = ours.relu(small), ours.glu(small), ours.softmax(small, 1)
        assert not any(y.grad_fn.name().startswith("Fused") for y in outputs)
        outputs = ours.relu(large), ours.relu(small, gain=2)
        assert all(y.grad_fn.name().startswith("Fused") for y in outputs)


def test_mixed_devices(target):
    with pytest.raises(ValueError, match="bias is on cpu, but input is on cuda:0"):
        ours.relu(torch.ones(3), bias=torch.ones(3, device="cpu"))


def test_a_converted_convolution_gives_up_its_bias(target):
    original = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(True)).double()
    model, x = fused_act.convert(copy.deepcopy(original)), torch.randn(4, 3, 9, 9).double()
    assert fusions(model, x) == ["bias relu"]
    torch.testing.assert_close(model(x), original(x))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_second_device(target):
    x = torch.randn(1000, device="cuda:1")
    assert_identical(with_grads(ours.relu, [x], x), with_grads(torch.relu, [x], x))
    model = fused_act.convert(nn.Sequential(nn.Linear(10, 10), nn.ReLU()))
    batch = torch.randn(6, 10)
    torch.testing.assert_close(nn.DataParallel(model, [0, 1])(batch), model(batch))

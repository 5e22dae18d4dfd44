"""What only a device can show. The rest of the case table runs on it too."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import targets
from support.models import fusions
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

    before = torch.cuda.memory_allocated()
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(repeat) for _ in range(4)]:
            future.result()
    assert torch.cuda.memory_allocated() <= before


def test_autocast_widens_softmax_and_softplus(target):
    x = torch.randn(4, 32, dtype=torch.float16)
    with torch.autocast("cuda"):
        assert ours.softmax(x, 1).dtype == ours.softplus(x).dtype == torch.float32
        assert ours.relu(x, bias=torch.ones(32)).dtype == torch.float16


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

import math

import pytest
import torch
from support import targets
from support.table import assert_identical, each, each_dtype, saved_bytes, with_grads
from torch.utils.checkpoint import checkpoint

import fused_act
from fused_act import functional as ours
from fused_act._torch.philox import philox


def dropped(x, p=0.3, seed=1, **keywords):
    torch.manual_seed(seed)
    return ours.identity(x, dropout=p, **keywords)


def rng_state(device):
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


def test_philox_gives_the_published_answers():
    """The known-answer vectors of the Random123 library."""
    counter = torch.tensor([[0, 0, 0, 0], [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]])
    key = torch.tensor([[0, 0], [0xA4093822, 0x299F31D0]])
    assert torch.stack(philox(tuple(key.T), tuple(counter.T)), 1).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


@each_dtype
def test_every_back_end_draws_the_same_mask(target, dtype):
    x = torch.ones(3, 5, 21, 23, dtype=dtype).contiguous(memory_format=torch.channels_last)
    keywords = {"bias": torch.ones(5), "bias_dim": 1}
    with fused_act.backend("torch"):
        expected = dropped(x, **keywords)
    assert_identical(dropped(x, **keywords), expected)
    assert_identical(dropped(x.requires_grad_(), **keywords).detach(), expected)
    assert_identical(dropped(x * 2).detach(), expected)


@pytest.mark.kernels
@each("inplace", [False, True])
def test_dropout_alone_keeps_one_bit_an_element(target, inplace):
    x = torch.ones(40, 64, requires_grad=True)
    for function in (
        lambda y: ours.dropout(y, 0.3, True, inplace),
        fused_act.nn.Dropout(0.3, inplace),
    ):
        y = x + 1
        torch.manual_seed(1)
        assert saved_bytes(lambda f=function: f(x + 1)) == x.numel() // 8
        torch.manual_seed(1)
        output = function(y)
        assert (output is y) == inplace
        assert_identical(output, dropped(x + 1))


def test_dropout_alone_has_torchs_edge_cases():
    x = torch.ones(9)
    assert ours.dropout(x, 0.0) is x
    assert ours.dropout(x, training=False) is x
    assert fused_act.nn.Dropout().eval()(x) is x
    assert_identical(ours.dropout(x, 1.0), x * 0)
    with pytest.raises(ValueError, match="between 0 and 1"):
        ours.dropout(x, 1.5)
    with pytest.raises(RuntimeError, match="can't be cast"):
        ours.dropout(x.long())


def test_the_mask_follows_the_seed(target):
    x = torch.ones(999)
    assert_identical(dropped(x), dropped(x))
    assert not torch.equal(dropped(x), dropped(x, seed=2))
    assert not torch.equal(dropped(x), ours.identity(x, dropout=0.3))


def test_the_mask_is_the_same_at_any_thread_count():
    x, threads = torch.ones(300_001), torch.get_num_threads()
    torch.set_num_threads(1)
    alone = dropped(x)
    torch.set_num_threads(3)
    together = dropped(x)
    torch.set_num_threads(threads)
    assert_identical(alone, together)


@each("p", [0.001, 0.1, 0.5, 0.999])
def test_the_keep_rate_is_unbiased_and_neighbours_are_independent(p):
    with fused_act.backend("cpp"):
        kept = (dropped(torch.ones(1 << 19, 8), p) != 0).double()
    deviation = math.sqrt(p * (1 - p) / len(kept))
    assert (kept.mean(0) - (1 - p)).abs().max() < 4.5 * deviation + 2**-16
    correlation = torch.corrcoef(torch.cat([kept[1:], kept[:-1]], 1).T) - torch.eye(16)
    assert correlation.abs().max() < 8 / math.sqrt(len(kept))


@each("function", [ours.relu, ours.leaky_relu, ours.silu])
def test_a_dropped_element_and_its_gradients_are_exactly_zero(target, function):
    x = torch.full((200,), math.nan)
    is_dropped = dropped(torch.ones(200)) == 0
    for tensors in ([x], [x, x]):
        torch.manual_seed(1)
        results = with_grads(lambda x, gate=None: function(x, gate=gate, dropout=0.3), tensors, x)
        for result in results:
            assert result[is_dropped].eq(0).all()
            assert result[~is_dropped].isnan().all()


def test_certain_outcomes_consume_no_random_numbers(target):
    x = torch.randn(50)
    state = rng_state(target.device)
    assert_identical(ours.identity(x, dropout=0.0), x)
    assert_identical(ours.identity(x, dropout=0.5, training=False), x)
    for result in with_grads(lambda x: ours.tanh(x, dropout=1.0), [x], x):
        assert_identical(result, torch.zeros(50))
    assert torch.equal(rng_state(target.device), state)


@each("p", [-0.1, 1.1, math.nan])
@each("training", [True, False])
def test_a_bad_probability_raises(target, p, training):
    with pytest.raises(ValueError, match="dropout must be between 0 and 1"):
        ours.relu(torch.ones(3), dropout=p, training=training)


@each("reentrant", [False, True])
@each("first, second", [("torch", "cpp"), ("cpp", "torch"), ("triton", "auto")])
def test_a_checkpoint_may_be_recomputed_on_another_back_end(first, second, reentrant):
    def block(x, bias):
        x = ours.leaky_relu(x, bias=bias, dropout=0.3, clamp=2.0)
        x = ours.gelu(ours.relu6(x * 4, residual=x), gate=x, dropout=0.2)
        y = ours.batch_norm_act(x, None, None, bias, bias, True, residual=ours.softmax(x, 1))
        return ours.glu(ours.batch_norm_act(ours.tanh(y), None, None, training=True))

    def gradients(run, forward_backend, backward_backend):
        torch.manual_seed(0)
        x, bias = (
            torch.randn(*shape, device=device, requires_grad=True) for shape in ((9, 10), (10,))
        )
        with fused_act.backend(forward_backend):
            y = run(x, bias)
        with fused_act.backend(backward_backend):
            y.square().sum().backward()
        return y.detach(), x.grad, bias.grad

    device = "cuda" if targets.HAS_GPU else "cpu"
    checkpointed = gradients(
        lambda *args: checkpoint(block, *args, use_reentrant=reentrant), first, second
    )
    torch.testing.assert_close(
        checkpointed, gradients(block, "torch", "torch"), rtol=1e-4, atol=1e-4
    )

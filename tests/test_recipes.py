"""Each cheap operation's output is dropped, and comes back with the same bits."""

import pytest
import torch
import torch.nn.functional as F
from support.recomputing import Calls, assert_exact, is_dropped, twins
from support.table import CASES, each, each_case, each_dtype
from torch import nn

from fused_act import functional as ours
from fused_act._core.timing import kept_bytes
from fused_act._recomputation.rules import RULES

on_each_device = pytest.mark.only_on("portable", "cuda")


def normed(x):
    return F.layer_norm(x, x.shape[-1:], eps=0.3)


def rms_norm(x):
    wide = x.float()
    wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x.new_full(x.shape[-1:], 1.5) * wide.to(x.dtype)


def weights(x):
    return (torch.linspace(0.5, 2, x.size(1), dtype=x.dtype) + shift for shift in (0, -1))


TORCHS = {
    **{
        function.__name__: function
        for function in (F.silu, F.mish, F.hardswish, F.hardsigmoid, F.logsigmoid, F.gelu, F.selu)
    },
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardtanh": lambda x: F.hardtanh(x, -0.5, 0.7),
    "clamp": lambda x: x.clamp(max=0.5),
    "softplus": lambda x: F.softplus(x, 2.0, 3.0),
    "hardshrink": lambda x: F.hardshrink(x, 0.3),
    "softshrink": lambda x: F.softshrink(x, 0.3),
    "prelu": lambda x: F.prelu(x, next(weights(x))),
    "glu": lambda x: F.glu(x, -1),
    "leaky_relu": lambda x: F.leaky_relu(x, -0.3),
    "celu": lambda x: F.celu(x, 0.7),
    "pow": lambda x: x**3,
    "gate": lambda x: F.silu(x) * x.cos(),
    "div": lambda x: F.silu(x) / 3,
    "sub": lambda x: torch.sub(F.silu(x), F.gelu(x), alpha=2),
    "cat": lambda x: torch.cat([F.silu(x), F.gelu(x)], -2),
    "permuted": lambda x: F.silu(x).permute(0, -1, 1, 2).transpose(-1, 0).reshape(-1, 2),
    "slice": lambda x: F.silu(x)[1:, ::2],
    "cast": lambda x: F.silu(x).half(),
    "dropout": lambda x: F.dropout(F.silu(x), 0.3),
    "layer_norm": normed,
    "group_norm": lambda x: F.group_norm(x, 2, *weights(x), eps=0.3),
    "instance_norm": lambda x: F.instance_norm(x, None, None, *weights(x), eps=0.3),
    "batch_norm": lambda x: F.batch_norm(x, None, None, *weights(x), True, eps=0.3),
    "batch_norm_eval": lambda x: F.batch_norm(x, *list(weights(x))[::-1], *weights(x)),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=0.3),
    "rms_norm_spelled_out": rms_norm,
    "residual_block": lambda x: F.relu(normed(x).add_(F.silu(x)), inplace=True),
    **{
        f"{function.__name__}_after_a_norm": lambda x, f=function: f(normed(x))
        for function in (torch.relu, torch.sigmoid, torch.tanh, torch.relu_)
    },
    **{
        f"{function.__name__}_in_place": lambda x, f=function: f(normed(x), inplace=True)
        for function in (F.silu, F.hardswish, F.relu6, F.leaky_relu, F.elu, F.celu)
    },
}


@on_each_device
@each("name", list(TORCHS))
@each("dtype", [torch.float32, torch.bfloat16])
@each("layout", [torch.contiguous_format, torch.channels_last])
def test_torchs_operations(target, name, dtype, layout):
    x = torch.randn(3, 4, 9, 10, dtype=dtype).contiguous(memory_format=layout)
    assert is_dropped(TORCHS[name], x)


def test_every_rule_names_a_node_of_torchs():
    assert not [name for name in RULES if not hasattr(torch._C._functions, name)]


@pytest.mark.kernels
@each_case
@pytest.mark.thinned(3)
def test_our_activations(target, name):
    assert is_dropped(lambda x: CASES[name].ours(normed(x)), torch.randn(7, 37))


CHAINS = {
    "gated": lambda x, bias: ours.silu(x, gate=x.cos()),
    "glu": lambda x, bias: ours.glu(x, 1, "gelu"),
    "everything": lambda x, bias: ours.tanh(
        x, bias=bias, residual=x, gate=x, gain=2.0, clamp=0.5, dropout=0.3, skip=normed(x)
    ),
    "bias_gelu_dropout": lambda x, bias: ours.gelu(x, bias=bias, dropout=0.3),
    "gated_dropout": lambda x, bias: ours.gelu(x, gate=x, dropout=0.3),
    "dropout": lambda x, bias: ours.dropout(normed(x), 0.3),
    "relu_dropout": lambda x, bias: ours.relu(normed(x), True, dropout=0.3),
    "leaky_dropout": lambda x, bias: ours.leaky_relu(normed(x), dropout=0.3),
    "norm": lambda x, bias: ours.batch_norm_act(x, None, None, bias, bias, True),
    "norm_residual": lambda x, bias: ours.batch_norm_act(
        x, None, None, bias, bias, True, residual=normed(x)
    ),
    "norm_residual_silu": lambda x, bias: ours.batch_norm_act(
        x, None, None, bias, bias, True, residual=x, activation="silu"
    ),
}


@pytest.mark.kernels
@each("name", list(CHAINS))
@each_dtype
@pytest.mark.thinned(3)
def test_our_chains(target, name, dtype):
    for shape in [(11, 38)] if target.is_emulated else [(11, 38), (70, 512)]:
        assert is_dropped(CHAINS[name], *(torch.randn(s, dtype=dtype) for s in (shape, shape[1])))


@on_each_device
@each(
    "function",
    [
        lambda x: torch.relu(x @ x),
        lambda x: ours.relu(x @ x),
        lambda x: normed(x) + x @ x,
        lambda x: normed(x) + 1,
        lambda x: ours.relu6(normed(x) * 9, dropout=0.3),
        lambda x: torch.layer_norm(x, (32,), eps=0.3),
    ],
)
def test_what_would_need_another_tensor_or_argument_is_kept(target, function):
    assert not is_dropped(function, torch.randn(32, 32))


def kept_by(models, x):
    return [kept_bytes(lambda model=model: model(x), x.device) for model in models]


def test_a_widened_tensor_is_kept_narrow():
    pair, x = twins(Calls(lambda x: (x * 2).float().sin().sum())), torch.randn(4096).bfloat16()
    assert_exact(pair, x)
    with_it, without = kept_by(pair, x.requires_grad_())
    assert without - with_it == 2 * x.numel()


def test_torchs_own_dropout_is_kept_as_bits():
    model = Calls(lambda x: F.dropout(x, 0.3).sum())
    pair, x = twins(model), torch.randn(64, 64, requires_grad=True)
    assert_exact(pair, x)
    assert kept_by(pair, x)[0] < x.numel() // 8 + 64


def test_attentions_dropout_is_kept_as_bits():
    model = Calls(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum())
    pair, x = twins(model), torch.randn(1, 1, 256, 2, requires_grad=True)
    assert_exact(pair, x)
    with_it, without = kept_by(pair, x)
    assert with_it < 1.1 * 4 * 256**2 < without / 2.5


def test_a_factor_that_only_looks_like_dropouts_is_kept():
    pair = twins(Calls(lambda x: x * torch.ones_like(x).bernoulli_().add_(0.5)))
    assert_exact(pair, torch.randn(64))


@each("activation", [nn.ReLU(True), nn.LeakyReLU(0.2, True)])
@each("norm", [nn.Identity(), nn.BatchNorm2d(8)])
def test_no_site_keeps_more_than_eager(activation, norm):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
            self.norm, self.activation = norm, activation

        def forward(self, x):
            return self.second(self.activation(self.norm(self.first(x)) + x.cos()))

    pair, x = twins(eager := Block()), torch.randn(4, 8, 32, 32)
    assert_exact(pair, x)
    ours, fused, theirs = kept_by([*pair, eager], x)
    statistics = 5 * 8 * 4
    assert ours <= theirs + statistics < fused

"""Well-known models give the same outputs and gradients once converted."""

import copy
from collections import Counter

import pytest
import torch
from support.models import assert_same, converted_pair, fusions, output_of
from support.table import each, saved_bytes
from torch import nn

import fused_act

torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")


@each(
    "name, options, expected",
    [
        ("resnet50", {}, {"norm relu": 33, "norm residual relu": 16}),
        ("vgg16", {"dropout": 0.0}, {"bias relu": 15}),
        ("squeezenet1_1", {"dropout": 0.0}, {"bias relu": 26}),
        ("mobilenet_v2", {"dropout": 0.0}, {"norm relu6": 35}),
    ],
)
def test_torchvision(name, options, expected):
    model = torchvision.models.get_model(name, num_classes=5, **options)
    if name == "vgg16":  # Its first Linear alone is 800 MB in float64.
        model.avgpool, model.classifier[0] = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 4096)
    x = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    model, original = converted_pair(model)
    assert_same(model, original, x, tolerance=1e-6)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), original.eval()(x))
    assert Counter(fusions(model, x)) == expected


@each("activation", ["relu", "gelu", nn.SiLU()])
@each("norm_first", [False, True])
def test_transformer_layers(activation, norm_first):
    options = {
        "activation": activation,
        "norm_first": norm_first,
        "batch_first": True,
        "dropout": 0.0,
    }
    x = torch.randn(2, 5, 8, dtype=torch.float64)
    model, original = converted_pair(nn.TransformerEncoderLayer(8, 2, 16, **options))
    assert_same(model, original, x)
    assert fusions(model, x) == [f"bias {activation if isinstance(activation, str) else 'silu'}"]
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), original.eval()(x))

    # A copy of a decoder layer forgets a module activation, converted or not.
    model, original = converted_pair(nn.TransformerDecoderLayer(8, 2, 16, **options))
    assert_same(copy.deepcopy(model), original, x, x)
    assert len(fusions(model, x, x)) == 1


def t5(kind, dropout=0.0):
    sizes = {
        "vocab_size": 30,
        "d_model": 16,
        "d_ff": 64,
        "d_kv": 8,
        "num_heads": 2,
        "num_layers": 1,
    }
    config = transformers.T5Config(**sizes, feed_forward_proj=kind, dropout_rate=dropout)
    return transformers.T5ForConditionalGeneration(config)


def llama():
    sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2))


@each(
    "kind, expected", [("relu", "relu"), ("gated-gelu", "gelu_tanh gate"), ("llama", "silu gate")]
)
@each("with_examples", [False, True])
def test_hugging_face(kind, expected, with_examples):
    tokens = torch.randint(30, (2, 7))
    keywords = {} if kind == "llama" else {"decoder_input_ids": tokens}
    examples = ([tokens], keywords) if with_examples else ([], {})
    model, original = converted_pair(
        llama() if kind == "llama" else t5(kind), *examples[0], **examples[1]
    )
    assert_same(model, original, tokens, tolerance=1e-5, **keywords)  # Their norms round to fp32.
    assert fusions(model, tokens, **keywords) == [expected] * 2


def test_t5_keeps_its_cast_for_a_wider_output_layer():
    original = t5("relu").encoder.block[0].layer[1].DenseReluDense
    model = fused_act.convert(copy.deepcopy(original), torch.randn(3, 16))
    for each_model in (model, original):
        each_model.bfloat16().wo.float()
    x = torch.randn(3, 16).bfloat16()
    torch.testing.assert_close(model(x), original(x))


@each("name", sorted(fused_act.activations._HUGGING_FACE))
def test_hugging_face_activation_wrappers(name):
    wrapper, x = getattr(transformers.activations, name), torch.randn(4, 6, dtype=torch.float64)
    model, original = converted_pair(nn.Sequential(nn.Linear(6, 6), wrapper()))
    assert_same(model, original, x, tolerance=1e-8)
    assert len(fusions(model, x)) == 1


def test_less_is_saved_for_backward():
    def saved(model):
        return saved_bytes(lambda: output_of(model, torch.randn(64, 32)), *model.parameters())

    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4))
    hidden, input = 64 * 256 * 4, 64 * 32 * 4
    assert saved(model) == input + 3 * hidden
    assert saved(fused_act.convert(model)) == input + hidden + hidden // 32

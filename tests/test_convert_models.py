"""Well-known models give the same outputs and gradients once converted."""

import copy
import importlib
from collections import Counter
from functools import partial

import accelerate
import peft
import torch
import torchvision
import transformers
from support import sweep, zoo
from support.models import assert_same, converted_pair, fused_calls, fusions, output_of
from support.recomputing import Calls, assert_exact, twins
from support.table import each, saved_bytes
from torch import nn

import fused_act
from fused_act._core.spellings import FOREIGN
from fused_act._core.timing import kept_bytes


@each(
    "name, options, expected",
    [
        ("resnet50", {}, {"norm relu": 33, "norm residual relu": 16, "norm identity": 4}),
        ("vgg16", {"dropout": 0.0}, {"bias relu": 15}),
        ("squeezenet1_1", {"dropout": 0.0}, {"bias relu": 26}),
        ("mobilenet_v2", {"dropout": 0.0}, {"norm relu6": 35, "norm identity": 17}),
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


@each("path", list(FOREIGN))
def test_other_libraries_activation_modules(path):
    home, _, name = path.rpartition(".")
    module = getattr(importlib.import_module(home), name)(*[6] * (name == "Snake1d"))
    x = torch.randn(4, 6, 5, dtype=torch.float64) * 3
    model, original = converted_pair(nn.Sequential(nn.Conv1d(6, 6, 1), module))
    assert_same(model, original, x, tolerance=1e-8)
    assert len(fusions(model, x)) == 1


@each("name", zoo.QUICK)
def test_public_architectures(name):
    reach = sweep.compare(name)
    assert reach.fused_activations == reach.activations > 0
    assert reach.fused_norms == reach.norms


@each("order", ["convert first", "wrap first"])
def test_swiglu_under_lora(order):
    def wrapped(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config).double()

    base, tokens = llama(), torch.randint(30, (2, 7))
    original = wrapped(copy.deepcopy(base))
    is_first = order == "convert first"
    model = wrapped(fused_act.convert(base)) if is_first else fused_act.convert(wrapped(base))
    assert_same(model, original, tokens, tolerance=1e-5)
    assert fusions(model, tokens) == ["silu gate"] * 2


def test_recomputation_under_lora():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(), config)
    pair = twins(Calls(output_of, model))
    tokens = torch.randint(30, (8, 32))
    assert_exact(pair, tokens)
    with_it, without = (kept_bytes(partial(each, tokens), tokens.device) for each in pair)
    assert with_it < 0.8 * without


def test_a_converted_model_generates_and_is_saved_as_the_original(tmp_path):
    model, original = converted_pair(llama().eval())
    tokens = torch.randint(30, (2, 7))
    assert torch.equal(*(each.generate(tokens, max_new_tokens=4) for each in (model, original)))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(original)
    torch.testing.assert_close(loaded.double().state_dict(), original.state_dict())


@each("hooked_first", [False, True])
def test_under_accelerates_hooks(hooked_first):
    def hook(model):
        accelerate.hooks.attach_execution_device_hook(model, "cpu")

    model, tokens = llama().double(), torch.randint(30, (2, 7))
    original = copy.deepcopy(model)
    for step in (hook, fused_act.convert) if hooked_first else (fused_act.convert, hook):
        step(model)
    assert_same(model, original, tokens, tolerance=1e-5)
    assert fusions(model, tokens) == ["silu gate"] * 2
    assert fusions(fused_act.revert(model), tokens) == []


@each("reentrant", [False, True])
def test_checkpointing_layers(reentrant):
    model, original = converted_pair(llama())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.randint(30, (2, 7))
    with fused_calls() as calls:
        for twin in (model, original):
            twin(tokens).logits.square().sum().backward()
    gradients = ([p.grad for p in twin.parameters()] for twin in (model, original))
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-5)
    assert calls == ["silu gate"] * 4


def test_frozen_batch_norms():
    frozen = torchvision.ops.FrozenBatchNorm2d
    block = torchvision.models.resnet.BasicBlock(4, 4, norm_layer=frozen)
    for statistic in block.buffers():
        statistic.uniform_(0.5, 2)
    model, original = converted_pair(block)
    x = torch.randn(2, 4, 5, 5, dtype=torch.float64)
    assert_same(model, original, x)
    assert fusions(model, x) == ["bias relu", "bias residual relu"]


def test_less_is_saved_for_backward():
    def saved(model):
        return saved_bytes(lambda: output_of(model, torch.randn(64, 32)), *model.parameters())

    model = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 4))
    hidden, input = 64 * 256 * 4, 64 * 32 * 4
    assert saved(model) == input + 3 * hidden
    assert saved(fused_act.convert(model)) == input + hidden + hidden // 32

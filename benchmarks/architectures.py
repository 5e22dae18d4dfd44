"""The models that are timed whole. They have their published widths, and some have fewer layers."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import peft
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    """One-dimensional for tokens, unless the model takes features."""
    batches: tuple[int, int]
    """On a CPU, and on a GPU."""
    blocks: tuple[str, ...] = ()
    """The classes that a user would checkpoint."""
    call: Callable[[Any, Tensor], Tensor] = lambda model, x: model(x)
    takes_tokens: bool = False


def _from_config(kind: str, **sizes: Any) -> nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))


_text = partial(_from_config, vocab_size=1000, num_hidden_layers=4, use_cache=False)
_llama = partial(_text, "llama", hidden_size=768, intermediate_size=2048, num_attention_heads=12)


def _llama_with_lora() -> nn.Module:
    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), _llama())


def _unet() -> nn.Module:
    """The one for CIFAR-10 in the DDPM paper, with one layer in each block."""
    return diffusers.UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )


def _first_output(model: Any, x: Tensor) -> Tensor:
    return model(x)[0]


def _language_model(build: Any, block: str, call: Any = _first_output) -> Architecture:
    return Architecture(build, (128,), (4, 256), (block,), call, takes_tokens=True)


IMAGE = (3, 224, 224)
_timm, _torchvision = timm.create_model, torchvision.models

PUBLIC = {
    "BERT": _language_model(partial(_text, "bert"), "BertLayer"),
    "GPT-2": _language_model(partial(_text, "gpt2", bos_token_id=0, eos_token_id=0), "GPT2Block"),
    "Llama": _language_model(_llama, "LlamaDecoderLayer"),
    "Llama, LoRA": _language_model(_llama_with_lora, "LlamaDecoderLayer"),
    "T5": _language_model(
        partial(_from_config, "t5", vocab_size=1000, num_layers=3, use_cache=False),
        "T5Block",
        lambda model, tokens: model(tokens, decoder_input_ids=tokens)[0],
    ),
    "CLIP, images": Architecture(
        partial(_from_config, "clip_vision_model", num_hidden_layers=4),
        *(IMAGE, (8, 512), ("CLIPEncoderLayer",), _first_output),
    ),
    "ViT-S": Architecture(
        partial(_timm, "vit_small_patch16_224", depth=6), IMAGE, (4, 256), ("Block",)
    ),
    "Swin-T": Architecture(_torchvision.swin_t, IMAGE, (2, 128), ("SwinTransformerBlock",)),
    "ConvNeXt-atto": Architecture(
        partial(_timm, "convnext_atto"), IMAGE, (8, 256), ("ConvNeXtBlock",)
    ),
    "ResNet-50, timm": Architecture(partial(_timm, "resnet50"), IMAGE, (4, 128), ("Bottleneck",)),
    "ResNet-50": Architecture(_torchvision.resnet50, IMAGE, (4, 128), ("Bottleneck",)),
    "DenseNet-121": Architecture(_torchvision.densenet121, IMAGE, (4, 128), ("_DenseLayer",)),
    "EfficientNet-B0": Architecture(
        partial(_timm, "efficientnet_b0"),
        *(IMAGE, (8, 256), ("DepthwiseSeparableConv", "InvertedResidual")),
    ),
    "MobileNetV2": Architecture(_torchvision.mobilenet_v2, IMAGE, (8, 256), ("InvertedResidual",)),
    "MobileNetV3-L": Architecture(
        _torchvision.mobilenet_v3_large, IMAGE, (8, 256), ("InvertedResidual",)
    ),
    "VGG-16": Architecture(lambda: _torchvision.vgg16().features, IMAGE, (2, 64), ("Sequential",)),
    "SqueezeNet": Architecture(_torchvision.squeezenet1_1, IMAGE, (8, 256), ("Fire",)),
    "UNet2D": Architecture(
        *(_unet, (3, 32, 32), (4, 256), ("ResnetBlock2D", "Attention")),
        lambda model, x: model(x, x.new_ones(len(x)))[0],
    ),
}


class Vocoder(nn.Module):
    """Residual blocks of dilated convolutions after Leaky ReLUs, as in HiFi-GAN."""

    def __init__(self, channels: int = 64) -> None:
        super().__init__()
        self.first = nn.ModuleList(
            nn.Conv1d(channels, channels, 3, padding=d, dilation=d) for d in (1, 3, 5) * 2
        )
        self.second = nn.ModuleList(nn.Conv1d(channels, channels, 3, padding=1) for _ in self.first)

    def forward(self, x: Tensor) -> Tensor:
        for first, second in zip(self.first, self.second, strict=True):
            x = x + second(F.leaky_relu(first(F.leaky_relu(x, 0.1)), 0.1))
        return x


def _narrow_mlp() -> nn.Module:
    """So small that the cost of each call is all there is to time."""
    return nn.Sequential(*itertools.chain(*((nn.Linear(64, 64), nn.ReLU()) for _ in range(3))))


def _mlp() -> nn.Module:
    blocks = [(nn.Linear(512, 512), nn.ReLU(), nn.Dropout(0.1)) for _ in range(4)]
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(512, 10))


HOME_MADE = {
    "MLP": Architecture(_mlp, (512,), (1024, 65536)),
    "Narrow MLP": Architecture(_narrow_mlp, (64,), (4096, 1 << 18)),
    "TransformerEncoderLayer": Architecture(
        partial(nn.TransformerEncoderLayer, 512, 8, batch_first=True), (128, 512), (8, 256)
    ),
    "HiFi-GAN-style stack": Architecture(Vocoder, (64, 4096), (8, 256)),
}

ARCHITECTURES = PUBLIC | HOME_MADE


def sample_input(architecture: Architecture, shape: tuple[int, ...]) -> Tensor:
    return torch.randint(1000, shape) if architecture.takes_tokens else torch.randn(shape)

"""Public architectures, built from small configs. Each builder returns a model and its keywords."""

from functools import partial

import diffusers
import timm
import torch
import torchvision
import transformers


def _images(size, channels=3):
    return torch.randn(2, channels, size, size)


def _torchvision(name, size=64, **options):
    return torchvision.models.get_model(name, num_classes=5, **options), {"x": _images(size)}


def _timm(name, size=64, **options):
    return timm.create_model(name, num_classes=5, **options), {"x": _images(size)}


def _tokens():
    return torch.randint(3, 60, (2, 8))


_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "d_ff", "hidden_dim"), 64),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("num_decoder_layers", "num_attention_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **{"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    **{"vocab_size": 64, "word_embed_proj_dim": 32, "rotary_dim": 8, "image_size": 32},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}


def _transformers(kind, inputs="text", **options):
    usual = transformers.AutoConfig.for_model(kind)
    known = {*vars(usual), *usual.attribute_map}
    sizes = {name: size for name, size in _SIZES.items() if name in known}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    keywords = {
        "text": {"input_ids": _tokens()},
        "text to text": {"input_ids": _tokens(), "decoder_input_ids": _tokens()},
        "images": {"pixel_values": _images(32)},
        "audio": {"input_values": torch.randn(2, 800)},
        "speech": {"input_features": torch.randn(2, 80, 16), "decoder_input_ids": _tokens()},
    }
    experts = {"experts_implementation": "eager"} if "num_experts_per_tok" in known else {}
    return transformers.AutoModel.from_config(config, **experts), keywords[inputs]


def _diffusers(name, keywords, **config):
    return getattr(diffusers, name)(**config), keywords()


def _noisy(channels, key="sample", **more):
    return lambda: {
        key: _images(8, channels),
        "timestep": torch.tensor([3, 4]),
        **{name: make() for name, make in more.items()},
    }


_context = partial(torch.randn, 2, 5, 32)
_BLOCKS = {"block_out_channels": (32, 32), "layers_per_block": 1}
_CODEC = {
    **_BLOCKS,
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_DIT = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "sample_size": 8}


def _family(prefix, build, plain, **special):
    options = {name: {} for name in plain.split()} | special
    return {f"{prefix}/{name}": partial(build, name, **each) for name, each in options.items()}


ARCHITECTURES = {
    **_family(
        "torchvision",
        _torchvision,
        "resnet18 resnext50_32x4d densenet121 mobilenet_v2 mobilenet_v3_small efficientnet_b0 "
        "regnet_y_400mf shufflenet_v2_x0_5 squeezenet1_1 mnasnet0_5 convnext_tiny swin_t",
        googlenet={"aux_logits": False, "init_weights": False},
    ),
    **_family(
        "timm",
        _timm,
        "resnet18 seresnet18 efficientnet_b0 mobilenetv2_050 convnext_atto regnety_002 "
        "resnetv2_50 densenet121 ghostnet_050 dla34 cspresnet50 repvgg_a0 poolformer_s12 "
        "mobilevit_xxs pvt_v2_b0 res2net50_26w_4s",
        vit_tiny_patch16_224={"img_size": 64, "depth": 2},
        eva02_tiny_patch14_224={"img_size": 56, "size": 56, "depth": 2},
        mixer_s32_224={"img_size": 64},
        gmlp_ti16_224={"img_size": 64},
    ),
    **_family(
        "transformers",
        _transformers,
        "bert roberta distilbert albert electra deberta-v2 modernbert gpt2 gptj gpt_neox opt "
        "llama mistral qwen2 qwen3 gemma gemma2 phi phi3 olmo2 starcoder2 nemotron mixtral "
        "qwen2_moe qwen3_moe mamba",
        t5={"inputs": "text to text"},
        mt5={"inputs": "text to text"},
        bart={"inputs": "text to text"},
        marian={"inputs": "text to text"},
        whisper={"inputs": "speech", "max_source_positions": 8},
        wav2vec2={"inputs": "audio", "conv_dim": (16,) * 7, "mask_time_prob": 0.0},
        vit={"inputs": "images"},
        dinov2={"inputs": "images", "use_swiglu_ffn": True},
        siglip_vision_model={"inputs": "images"},
        resnet={"inputs": "images", "hidden_sizes": [32, 64], "depths": [2, 1]},
        convnext={"inputs": "images", "hidden_sizes": [16] * 4, "depths": [1] * 4},
    ),
    **_family(
        "diffusers",
        _diffusers,
        "",
        UNet2DModel={
            "keywords": _noisy(3),
            **_BLOCKS,
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        UNet2DConditionModel={
            "keywords": _noisy(4, encoder_hidden_states=_context),
            **_BLOCKS,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
            "cross_attention_dim": 32,
        },
        AutoencoderKL={"keywords": lambda: {"sample": _images(16)}, **_CODEC},
        VQModel={"keywords": lambda: {"sample": _images(16)}, **_CODEC},
        DiTTransformer2DModel={
            "keywords": _noisy(4, "hidden_states", class_labels=partial(torch.tensor, [1, 2])),
            **_DIT,
        },
        SD3Transformer2DModel={
            "keywords": _noisy(
                16,
                "hidden_states",
                encoder_hidden_states=_context,
                pooled_projections=partial(torch.randn, 2, 32),
            ),
            **_DIT,
            **dict.fromkeys(
                ("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), 32
            ),
        },
    ),
}

QUICK = (
    *("torchvision/efficientnet_b0", "timm/efficientnet_b0", "timm/seresnet18"),
    *("transformers/gpt2", "transformers/whisper", "transformers/mixtral", "transformers/mamba"),
    *("transformers/nemotron", "diffusers/UNet2DModel", "diffusers/UNet2DConditionModel"),
)

"""The configs of the published models, for what needs their sizes but not their weights."""

import json
import shutil


def _clip_config(width, layers, heads):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return sizes | {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": 49408,
        "max_position_embeddings": 77,
    }


CLIP_L, CLIP_G = _clip_config(768, 12, 12), _clip_config(1280, 32, 20)
T5_XXL = {"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_layers": 24, "num_heads": 64, "vocab_size": 32128}
T5_XXL |= {"feed_forward_proj": "gated-gelu", "is_gated_act": True}
VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32, "sample_size": 1024}
VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}

# The published sizes of SD3.5 Large, FLUX.1-dev, SDXL, SD 1.5, PixArt Sigma, F Lite, IF-I-XL and Google's
# 256-pixel DDPMs, as changes to the tiny models' configs.
FULL_SIZES = {
    "sd3": {
        "transformer": {
            "sample_size": 128,
            "in_channels": 16,
            "out_channels": 16,
            "num_layers": 38,
            "attention_head_dim": 64,
            "num_attention_heads": 38,
            "joint_attention_dim": 4096,
            "caption_projection_dim": 2432,
            "pooled_projection_dim": 2048,
            "pos_embed_max_size": 192,
            "dual_attention_layers": [],
        },
        "vae": VAE | {"latent_channels": 16},
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
        "text_encoder_3": T5_XXL,
    },
    "flux": {
        "transformer": {
            "in_channels": 64,
            "num_layers": 19,
            "num_single_layers": 38,
            "attention_head_dim": 128,
            "num_attention_heads": 24,
            "joint_attention_dim": 4096,
            "pooled_projection_dim": 768,
            "axes_dims_rope": [16, 56, 56],
        },
        "vae": VAE | {"latent_channels": 16},
        "text_encoder": CLIP_L,
        "text_encoder_2": T5_XXL,
    },
    "sdxl": {
        "unet": {
            "sample_size": 128,
            "block_out_channels": [320, 640, 1280],
            "layers_per_block": 2,
            "norm_num_groups": 32,
            "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            "attention_head_dim": [5, 10, 20],
            "transformer_layers_per_block": [1, 2, 10],
            "cross_attention_dim": 2048,
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        "vae": VAE,
        "text_encoder": CLIP_L,
        "text_encoder_2": CLIP_G,
    },
    "sd": {
        "unet": {
            "sample_size": 64,
            "block_out_channels": [320, 640, 1280, 1280],
            "layers_per_block": 2,
            "norm_num_groups": 32,
            "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
            "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
            "attention_head_dim": 8,
            "cross_attention_dim": 768,
        },
        "vae": VAE,
        "text_encoder": CLIP_L,
    },
    "pixart-sigma": {
        "transformer": {
            "_class_name": "Transformer2DModel",
            "sample_size": 128,
            "num_layers": 28,
            "attention_head_dim": 72,
            "num_attention_heads": 16,
            "cross_attention_dim": 1152,
            "caption_channels": 4096,
            "interpolation_scale": 2,
        },
        "vae": VAE,
        "text_encoder": T5_XXL,
    },
    "f-lite": {
        "dit_model": {
            "in_channels": 16,
            "hidden_size": 3072,
            "depth": 40,
            "num_heads": 12,
            "cross_attn_input_size": 4096,
        },
        "vae": VAE | {"latent_channels": 16},
        "text_encoder": T5_XXL,
    },
    "deepfloyd-if": {
        "unet": {
            "sample_size": 64,
            "block_out_channels": [704, 1408, 2112, 2816],
            "layers_per_block": 3,
            "norm_num_groups": 32,
            "down_block_types": ["ResnetDownsampleBlock2D"] + ["SimpleCrossAttnDownBlock2D"] * 3,
            "up_block_types": ["SimpleCrossAttnUpBlock2D"] * 3 + ["ResnetUpsampleBlock2D"],
            "attention_head_dim": 64,
            "cross_attention_dim": 2816,
            "encoder_hid_dim": 4096,
            "addition_embed_type_num_heads": 64,
        },
        "text_encoder": T5_XXL,
    },
    "ddpm": {
        ".": {
            "sample_size": 256,
            "block_out_channels": [128, 128, 256, 256, 512, 512],
            "layers_per_block": 2,
            "norm_num_groups": 32,
            "down_block_types": ["DownBlock2D"] * 4 + ["AttnDownBlock2D", "DownBlock2D"],
            "up_block_types": ["UpBlock2D", "AttnUpBlock2D"] + ["UpBlock2D"] * 4,
        },
    },
}


def full_size_configs(family, tiny_folder, folder):
    """A pipeline with the real model's configs, and weight files that are empty."""
    shutil.copytree(tiny_folder, folder)
    changes = {f"{part}/config.json": values for part, values in FULL_SIZES[family].items()}
    changes |= {f"{each.name}/tokenizer_config.json": {"model_max_length": 77} for each in folder.glob("tokenizer*")}
    for name, values in changes.items():
        config = json.loads((folder / name).read_text()) | values
        config.pop("_use_default_values", None)
        (folder / name).write_text(json.dumps(config))
    for weights in folder.rglob("*.safetensors"):
        weights.write_bytes(b"")
    return folder

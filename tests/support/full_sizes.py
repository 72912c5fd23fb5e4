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

QWEN_VAE = {"base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
QWEN_VAE |= {"temperal_downsample": [False, True, True], "latents_mean": [0] * 16, "latents_std": [1] * 16}
FLUX_WIDTH = {"attention_head_dim": 128, "num_attention_heads": 24, "axes_dims_rope": [16, 56, 56]}
FLUX2 = {"in_channels": 128, "attention_head_dim": 128, "timestep_guidance_channels": 256, "axes_dims_rope": [32] * 4}


def _language(width, mlp, layers, heads, kv_heads=8, vocabulary=151936, **more):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return sizes | attention | more


def _vision_language(language, width, mlp, depth):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    vision = {"hidden_size": width, "intermediate_size": mlp, "depth": depth, "num_heads": 16}
    vision |= {"out_hidden_size": language["hidden_size"]}
    return {"text_config": language | {"rope_parameters": rope}, "vision_config": vision}


QWEN3_4B, QWEN3_8B = _language(2560, 9728, 36, 32), _language(4096, 12288, 36, 32)
QWEN_IMAGE = {
    "transformer": FLUX_WIDTH | {"in_channels": 64, "out_channels": 16, "num_layers": 60, "joint_attention_dim": 3584},
    "vae": QWEN_VAE,
    "text_encoder": _vision_language(_language(3584, 18944, 28, 28, 4, 152064), 1280, 3420, 32),
}

# The published sizes, as changes to the tiny models' configs. Where a family has several, they are those of SD3.5
# Large, FLUX.2 klein 9B, SD 1.5, IF-I-XL and Google's 256-pixel DDPMs.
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
    "krea2": {
        "transformer": {
            "in_channels": 64,
            "num_layers": 28,
            "attention_head_dim": 128,
            "num_attention_heads": 48,
            "num_key_value_heads": 12,
            "intermediate_size": 16384,
            "timestep_embed_dim": 256,
            "text_hidden_dim": 2560,
            "num_text_layers": 12,
            "text_num_attention_heads": 20,
            "text_num_key_value_heads": 20,
            "text_intermediate_size": 6912,
            "num_layerwise_text_blocks": 2,
            "num_refiner_text_blocks": 2,
            "axes_dims_rope": [32, 48, 48],
        },
        "vae": QWEN_VAE,
        "text_encoder": _vision_language(QWEN3_4B, 1024, 4096, 24),
    },
    "z-image": {
        "transformer": {"in_channels": 16, "dim": 3840, "n_layers": 30, "n_refiner_layers": 2, "n_heads": 30}
        | {"n_kv_heads": 30, "cap_feat_dim": 2560, "axes_dims": [32, 48, 48]},
        "vae": VAE | {"latent_channels": 16},
        "text_encoder": QWEN3_4B,
    },
    "flux2-klein": {
        "transformer": FLUX2
        | {"num_layers": 8, "num_single_layers": 24, "num_attention_heads": 32, "joint_attention_dim": 12288},
        "vae": VAE | {"latent_channels": 32},
        "text_encoder": QWEN3_8B | {"tie_word_embeddings": False},
    },
    "flux2": {
        "transformer": FLUX2
        | {"num_layers": 8, "num_single_layers": 48, "num_attention_heads": 48, "joint_attention_dim": 15360},
        "vae": VAE | {"latent_channels": 32},
        "text_encoder": {
            "text_config": _language(5120, 32768, 40, 32, vocabulary=131072),
            "vision_config": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
            | {"num_attention_heads": 16, "head_dim": 64},
        },
    },
    "qwen-image": QWEN_IMAGE,
    "qwen-image-edit": QWEN_IMAGE,
    "qwen-image-edit-plus": QWEN_IMAGE,
    "qwen-image-2.1": {
        "transformer": FLUX_WIDTH
        | {"in_channels": 64, "out_channels": 64, "num_layers": 32, "num_attention_heads": 32, "context_in_dim": 4096},
        "vae": {"base_dim": 96, "decoder_base_dim": 144, "z_dim": 64, "dim_mult": [1, 2, 4, 8, 8], "num_res_blocks": 2}
        | {"latents_mean": [0] * 64, "latents_std": [1] * 64},
        "text_encoder": _vision_language(QWEN3_8B, 1152, 4304, 27),
    },
    "chroma": {
        "transformer": FLUX_WIDTH
        | {"in_channels": 64, "num_layers": 19, "num_single_layers": 38, "joint_attention_dim": 4096}
        | {"approximator_hidden_dim": 5120, "approximator_layers": 5},
        "vae": VAE | {"latent_channels": 16},
        "text_encoder": T5_XXL,
    },
}
FULL_SIZES["flux-kontext"] = FULL_SIZES["flux"]
WAN_14B = {"num_attention_heads": 40, "attention_head_dim": 128, "num_layers": 40, "ffn_dim": 13824, "freq_dim": 256}
WAN_14B |= {"text_dim": 4096, "in_channels": 16, "out_channels": 16}
FULL_SIZES["wan"] = {
    "transformer": WAN_14B,
    "vae": QWEN_VAE | {"scale_factor_spatial": 8},
    "text_encoder": T5_XXL | {"vocab_size": 256384},
}
FULL_SIZES["wan-i2v"] = FULL_SIZES["wan"] | {
    "transformer": WAN_14B | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    "image_encoder": _clip_config(1280, 32, 16) | {"image_size": 224, "patch_size": 14},
}
FULL_SIZES["wan2.2"] = FULL_SIZES["wan"] | {"transformer_2": WAN_14B}


def _merged(config, changes):
    nested = {key: _merged(config[key], each) for key, each in changes.items() if key.endswith("_config")}
    return {key: each for key, each in config.items() if key != "layer_types"} | changes | nested


def full_size_configs(family, tiny_folder, folder):
    """A pipeline with the real model's configs, and weight files that are empty."""
    shutil.copytree(tiny_folder, folder)
    changes = {f"{part}/config.json": values for part, values in FULL_SIZES[family].items()}
    changes |= {f"{each.name}/tokenizer_config.json": {"model_max_length": 77} for each in folder.glob("tokenizer*")}
    for name, values in changes.items():
        config = _merged(json.loads((folder / name).read_text()), values)
        config.pop("_use_default_values", None)
        (folder / name).write_text(json.dumps(config))
    for weights in folder.rglob("*.safetensors"):
        weights.write_bytes(b"")
    return folder

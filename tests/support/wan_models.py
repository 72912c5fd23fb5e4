"""Tiny random Wan pipelines: 2.1 from text and from an image, 2.2's two experts, and TI2V-5B."""

import diffusers
import torch
import transformers

from tests.support.llm_models import _like_a_trained_vae
from tunerd_trainer.demo import text

WORDS = ("a", "red", "blue", "fox", "owl", "picture")


def _vae(**more):
    """It shrinks each side by 4, and time by 4."""
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1, 1], "temperal_downsample": [True, True]}
    vae = diffusers.AutoencoderKLWan(num_res_blocks=1, **sizes | {"scale_factor_spatial": 4} | more)
    mean, std = _like_a_trained_vae(vae, torch.rand(4, 3, 5, 32, 32))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae


def _transformer(in_channels=4, **more):
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    return diffusers.WanTransformer3DModel(in_channels=in_channels, out_channels=4, num_layers=2, **sizes, **more)


def _parts(**vae):
    t5, tokenizer = text.t5(WORDS, 32)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=t5.config.vocab_size, **sizes)).eval()
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return {"tokenizer": tokenizer, "text_encoder": encoder, "vae": _vae(**vae), "scheduler": scheduler}


def wan():
    return diffusers.WanPipeline(transformer=_transformer(), **_parts())


def wan_i2v():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(image_size=16, patch_size=8, projection_dim=8, **sizes)
    return diffusers.WanImageToVideoPipeline(
        transformer=_transformer(12, image_dim=16, added_kv_proj_dim=64),
        image_encoder=transformers.CLIPVisionModelWithProjection(config).eval(),
        image_processor=transformers.CLIPImageProcessorPil(size={"height": 16, "width": 16}, do_center_crop=False),
        **_parts(),
    )


def wan2_2():
    experts = {"transformer": _transformer(), "transformer_2": _transformer()}
    return diffusers.WanPipeline(boundary_ratio=0.875, **experts, **_parts())


def wan2_2_i2v():
    experts = {"transformer": _transformer(12), "transformer_2": _transformer(12)}
    return diffusers.WanImageToVideoPipeline(boundary_ratio=0.9, **experts, **_parts())


def wan2_2_5b():
    """Its VAE first cuts each frame into patches of 2."""
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "is_residual": True, "scale_factor_spatial": 8}
    return diffusers.WanPipeline(transformer=_transformer(), expand_timesteps=True, **_parts(**patches))

"""A million-parameter Stable Diffusion 3, with a VAE fitted to the digits and an untrained denoiser."""

from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from torch.nn.functional import mse_loss
from transformers import CLIPTextModelWithProjection

from tunerd_trainer.demo import text
from tunerd_trainer.demo.digits import INKS, SIDE, WORDS, digit_images

LATENT_CHANNELS = 4
VAE_STEPS = 450


def build_pipeline() -> Any:
    torch.manual_seed(0)
    clip, clip_tokenizer = text.clip(CLIPTextModelWithProjection, WORDS, 32, 4)
    clip_2, clip_tokenizer_2 = text.clip(CLIPTextModelWithProjection, WORDS, 32, 4)
    t5, t5_tokenizer = text.t5(WORDS, 64)
    transformer = SD3Transformer2DModel(
        sample_size=SIDE // 4,
        patch_size=2,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        num_layers=3,
        attention_head_dim=24,
        num_attention_heads=4,
        joint_attention_dim=64,
        caption_projection_dim=96,
        pooled_projection_dim=64,
        pos_embed_max_size=8,
    )
    return StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=1.0),
        vae=_fit_vae(),
        text_encoder=clip,
        tokenizer=clip_tokenizer,
        text_encoder_2=clip_2,
        tokenizer_2=clip_tokenizer_2,
        text_encoder_3=t5,
        tokenizer_3=t5_tokenizer,
    )


def _fit_vae() -> Any:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(8, 16, 32),
        latent_channels=LATENT_CHANNELS,
        norm_num_groups=4,
        sample_size=SIDE,
        mid_block_add_attention=False,
    )
    images = torch.from_numpy(np.concatenate([digit_images(ink)[0] for ink in INKS])).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.AdamW(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=VAE_STEPS, pct_start=0.1)
    for _ in range(VAE_STEPS):
        batch = images[torch.randint(len(images), (16,))]
        posterior = vae.encode(batch).latent_dist
        loss = mse_loss(vae.decode(posterior.sample()).sample, batch) + 1e-6 * posterior.kl().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        latents = vae.encode(images[::8]).latent_dist.mean
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
    return vae.eval()

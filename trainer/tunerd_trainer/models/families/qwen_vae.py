"""Qwen-Image's VAEs, which Krea 2 uses too. They are video VAEs, so an image is a clip of one frame."""

import torch
from torch import Tensor

from tunerd_trainer.models.family import Family, Vae


class QwenVaeFamily(Family):
    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = _statistics(vae)  # First, since a copy to the device waits for the work before it.
        posterior = vae.encode(pixels[:, :, None]).latent_dist
        return (posterior.mean[:, :, 0] - mean) / std, posterior.std[:, :, 0] / std

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        mean, std = _statistics(vae)
        clip: Tensor = vae.decode((latents.float() * std + mean)[:, :, None].to(vae.dtype)).sample
        return clip[:, :, 0]


def _statistics(vae: Vae) -> Tensor:
    return torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)[:, :, None, None]

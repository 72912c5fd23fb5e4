from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.models.families.wan.facts import TEXT_TOKENS
from tunerd_trainer.models.family import DenoiserInput, Pipeline, Text, Vae
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.video_family import VideoFamily

TILE_SIDE, TILE_STRIDE = 256, 192  # In pixels, as diffusers has them.


class Wan(VideoFamily):
    """The denoiser attends to a caption's padding, so it always gets zeros up to 512 tokens, as in its training."""

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, _ = pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=self.spec.max_text_tokens
        )
        return {"prompt_embeds": tokens[:, tokens[0].any(dim=1)]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["d_model"])}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        denoiser = modules[inputs.expert] if inputs.expert else modules.denoiser
        prediction: Tensor = denoiser(
            timestep=inputs.timesteps,
            encoder_hidden_states=_padded(inputs.text)["prompt_embeds"],
            return_dict=False,
            **self.visual_arguments(inputs),
        )[0]
        return prediction

    def visual_arguments(self, inputs: DenoiserInput) -> dict[str, Tensor]:
        return {"hidden_states": inputs.latents}

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        options["negative_prompt_embeds"] = _padded(negative)["prompt_embeds"]
        latents: Tensor = pipeline(**_padded(text), output_type="latent", **options).frames
        return latents

    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = _statistics(vae)
        posterior = vae.encode(pixels).latent_dist
        return (posterior.mean - mean) / std, posterior.std / std

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        mean, std = _statistics(vae)
        pixels: Tensor = vae.decode((latents.float() * std + mean).to(vae.dtype)).sample
        return pixels

    def set_vae_tiling(self, vae: Vae, is_tiled: bool) -> None:
        vae.enable_tiling(TILE_SIDE, TILE_SIDE, TILE_STRIDE, TILE_STRIDE)
        vae.use_tiling = is_tiled

    def tile_of(self, size: Size) -> Size:
        side = TILE_SIDE * (self.layout.configs["vae"].get("patch_size") or 1)  # The encoder cuts after it patches.
        return Size(min(size.width, side), min(size.height, side))

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        """The pipeline would also pad to `max_sequence_length`."""
        return {key: value for key, value in arguments.items() if key != "max_sequence_length"}


def _padded(text: Text) -> Text:
    tokens = text["prompt_embeds"]
    return {"prompt_embeds": pad(tokens, (0, 0, 0, TEXT_TOKENS - tokens.shape[1]))}


def _statistics(vae: Vae) -> Tensor:
    return torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)[:, :, None, None, None]

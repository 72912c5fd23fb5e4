from typing import Any

import torch
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from diffusers.pipelines.flux2.pipeline_flux2 import format_input
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import pad, pixel_shuffle

from tunerd_trainer.models.families.flux2.facts import PATCH
from tunerd_trainer.models.families.tokens import patchify, positions, unpatchify
from tunerd_trainer.models.family import DenoiserInput, Family, LoadTokenizer, Pipeline, Text, Vae
from tunerd_trainer.models.modules import Modules

REFERENCE_STRIDE = 10  # The references are at 10, 20 and so on along the first position axis.


class _SizeKeepingProcessor(Flux2ImageProcessor):  # type: ignore[misc]
    """Leaves references at the sizes that they have in training, which may be past the stock pipeline's limits."""

    @staticmethod
    def check_image_input(image: Image, *limits: int) -> Image:
        return image

    _resize_to_target_area = check_image_input


class Flux2(Family):
    def pipeline(self, **parts: Any) -> Pipeline:
        pipeline = super().pipeline(**parts)
        pipeline.image_processor = _SizeKeepingProcessor(vae_scale_factor=self.layout.latents.factor * PATCH)
        return pipeline

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        """The padding stays, since the denoiser attends to it."""
        return {"prompt_embeds": pipeline.encode_prompt(caption, max_sequence_length=self.spec.max_text_tokens)[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.denoiser["joint_attention_dim"])}

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return len(tokenizer().apply_chat_template(format_input([""])[0], return_dict=False))

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        images, tokens, timesteps = (inputs.latents, *inputs.references), inputs.text["prompt_embeds"], inputs.timesteps
        text_places = torch.arange(tokens.shape[1], device=tokens.device, dtype=torch.float32)
        patches = modules.denoiser(
            hidden_states=patchify(images, PATCH),
            timestep=timesteps / 1000,
            guidance=torch.full_like(timesteps, self.spec.embedded_guidance) if self.layout.embeds_guidance else None,
            encoder_hidden_states=tokens,
            txt_ids=pad(text_places[:, None], (3, 0)),  # A fourth position axis counts the text's tokens.
            img_ids=pad(positions(images, PATCH, REFERENCE_STRIDE), (0, 1)),
            return_dict=False,
        )[0]
        return unpatchify(patches, inputs.latents.shape[2], inputs.latents.shape[3], PATCH)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        patches = pipeline(**text, **options, output_type="latent").images
        return unpatchify(patches, *self.latent_size(options), PATCH)

    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        posterior = vae.encode(pixels).latent_dist
        mean, std = latent_statistics(vae, posterior.mean)
        return (posterior.mean - mean) / std, posterior.std / std

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        mean, std = latent_statistics(vae, latents)
        pixels: Tensor = vae.decode((latents.float() * std + mean).to(vae.dtype)).sample
        return pixels


def latent_statistics(vae: Vae, latents: Tensor) -> Tensor:
    """A mean and a standard deviation for each value. The VAE has them for each channel and place within a patch."""
    statistics = torch.stack(
        [vae.bn.running_mean.float(), (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()]
    )
    rows, columns = (side // PATCH for side in latents.shape[2:])
    return pixel_shuffle(statistics[:, :, None, None].expand(-1, -1, rows, columns), PATCH)

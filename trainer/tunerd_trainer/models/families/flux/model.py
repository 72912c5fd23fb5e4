from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from tunerd_trainer.models.families.flux.facts import PATCH
from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class Flux(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, pooled, _ = pipeline.encode_prompt(caption, max_sequence_length=self.spec.max_text_tokens)
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        tokens = (self.spec.max_text_tokens, configs["text_encoder_2"]["d_model"])
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": (configs["text_encoder"]["hidden_size"],)}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        tokens, timesteps = inputs.text["prompt_embeds"], inputs.timesteps
        rows, columns = (side // PATCH for side in inputs.latents.shape[2:])
        denoiser = modules.denoiser
        guidance = torch.full_like(timesteps, self.spec.embedded_guidance) if denoiser.config.guidance_embeds else None
        patches = denoiser(
            hidden_states=pixel_unshuffle(inputs.latents, PATCH).flatten(2).transpose(1, 2),
            timestep=timesteps / 1000,
            guidance=guidance,
            encoder_hidden_states=tokens,
            pooled_projections=inputs.text["pooled_prompt_embeds"],
            txt_ids=timesteps.new_zeros(tokens.shape[1], 3),
            img_ids=_positions(rows, columns, timesteps.device),
            return_dict=False,
        )[0]
        return _unpack(patches, rows)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        # Guidance is embedded in the model, so there is no negative prompt.
        patches = pipeline(**text, **options, output_type="latent").images
        return _unpack(patches, options["height"] // (pipeline.vae_scale_factor * PATCH))


def _positions(rows: int, columns: int, device: torch.device) -> Tensor:
    # Built on the device, since a copy to it would make the host wait.
    axes = (torch.arange(length, device=device, dtype=torch.float32) for length in (1, rows, columns))
    return torch.cartesian_prod(*axes)


def _unpack(patches: Tensor, rows: int) -> Tensor:
    return pixel_shuffle(patches.transpose(1, 2).unflatten(2, (rows, -1)), PATCH)

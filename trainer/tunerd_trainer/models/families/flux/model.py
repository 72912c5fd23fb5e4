from typing import Any

import torch
from torch import Tensor

from tunerd_trainer.models.families.clip import ClipFamily, Encoders
from tunerd_trainer.models.families.flux.facts import PATCH
from tunerd_trainer.models.families.tokens import patchify, positions, unpatchify
from tunerd_trainer.models.family import DenoiserInput, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class Flux(ClipFamily):
    def frozen_text(self, pipeline: Pipeline, caption: str) -> Text:
        return {"prompt_embeds": self.encode_with_t5(pipeline, caption)}

    def example_frozen_text(self, samples: int, dtype: torch.dtype) -> Text:
        return {"prompt_embeds": torch.zeros(samples, *self.text_shapes()["prompt_embeds"], dtype=dtype)}

    def run_clip(self, encoders: Encoders, text: Text) -> Text:
        (output,) = self.clip_outputs(encoders, text)
        return {"prompt_embeds": text["prompt_embeds"], "pooled_prompt_embeds": output.pooler_output}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        configs = self.layout.configs
        tokens = (self.spec.max_text_tokens, configs["text_encoder_2"]["d_model"])
        return {"prompt_embeds": tokens, "pooled_prompt_embeds": (configs["text_encoder"]["hidden_size"],)}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        tokens, timesteps = inputs.text["prompt_embeds"], inputs.timesteps
        images = (inputs.latents, *inputs.references)  # Only Kontext has references.
        patches = modules.denoiser(
            hidden_states=patchify(images, PATCH),
            timestep=timesteps / 1000,
            guidance=torch.full_like(timesteps, self.spec.embedded_guidance) if self.layout.embeds_guidance else None,
            encoder_hidden_states=tokens,
            pooled_projections=inputs.text["pooled_prompt_embeds"],
            txt_ids=timesteps.new_zeros(tokens.shape[1], 3),
            img_ids=positions(images, PATCH),
            return_dict=False,
        )[0]
        return unpatchify(patches, inputs.latents.shape[2], inputs.latents.shape[3], PATCH)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        # Guidance is embedded in the model, so there is no negative prompt.
        patches = pipeline(**text, **options, output_type="latent").images
        return unpatchify(patches, *self.latent_size(options), PATCH)

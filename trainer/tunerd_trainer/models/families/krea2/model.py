import math
from typing import Any

import torch
from torch import Tensor

from tunerd_proto.v1 import ObjectiveSpec
from tunerd_trainer.models.families.krea2.facts import PATCH
from tunerd_trainer.models.families.qwen_image.model import CLOSING_TOKENS
from tunerd_trainer.models.families.qwen_vae import QwenVaeFamily
from tunerd_trainer.models.families.tokens import masked_text, padded_alike, patchify, positions, unpatchify
from tunerd_trainer.models.family import DenoiserInput, LoadTokenizer, Pipeline, Text
from tunerd_trainer.models.family_facts import Flow
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.objectives import FlowMatching, Objective

TURBO_SHIFT = math.exp(1.15)  # At every size.


class Krea2(QwenVaeFamily):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, mask = pipeline.encode_prompt(caption, max_sequence_length=self.spec.max_text_tokens)
        return {"prompt_embeds": tokens[mask][None]}  # The padding is not at the end, but before the closing tokens.

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.layout.denoiser
        return {"prompt_embeds": (self.spec.max_text_tokens, config["num_text_layers"], config["text_hidden_dim"])}

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return CLOSING_TOKENS

    def objective(self, spec: ObjectiveSpec) -> Objective:
        flow = Flow(lambda height, width: TURBO_SHIFT) if self.layout.index.get("is_distilled") else Flow()
        return FlowMatching(self.layout.scheduler, spec, flow, PATCH)

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        latents, (tokens, mask) = inputs.latents, masked_text(inputs)
        patches = modules.denoiser(
            hidden_states=patchify([latents], PATCH),
            encoder_hidden_states=tokens,
            timestep=inputs.timesteps / 1000,
            position_ids=torch.cat([inputs.timesteps.new_zeros(tokens.shape[1], 3), positions([latents], PATCH)]),
            encoder_attention_mask=mask,
            return_dict=False,
        )[0]
        return unpatchify(patches, latents.shape[2], latents.shape[3], PATCH)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        # The pipeline gives both prompts the same positions, so they must have one length.
        text, negative = padded_alike((text, negative), "prompt_embeds_mask")
        return unpatchify(super().sample(pipeline, text, negative, **options), *self.latent_size(options), PATCH)

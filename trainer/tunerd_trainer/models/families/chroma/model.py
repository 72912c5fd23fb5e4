from typing import Any

import torch
from torch import Tensor

from tunerd_trainer.models.families.flux.facts import PATCH
from tunerd_trainer.models.families.tokens import patchify, positions, unpatchify
from tunerd_trainer.models.family import DenoiserInput, Family, Pipeline, Text
from tunerd_trainer.models.modules import Modules


class Chroma(Family):
    """Chroma was trained with all of a caption's padding hidden but one token, and so it is trained here.

    The stock pipeline passes its mask as floats, which attention adds to the scores, so it hides nothing. The denoiser
    also drops the mask in the single blocks that it recomputes. So the padding is cut off instead of masked, and only
    captions of one length share a microbatch.
    """

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens, _, mask, *_ = pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=self.spec.max_text_tokens
        )
        return {"prompt_embeds": tokens[mask.bool()][None]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["d_model"])}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        latents, tokens = inputs.latents, inputs.text["prompt_embeds"]
        patches = modules.denoiser(
            hidden_states=patchify([latents], PATCH),
            timestep=inputs.timesteps / 1000,
            encoder_hidden_states=tokens,
            txt_ids=inputs.timesteps.new_zeros(tokens.shape[1], 3),
            img_ids=positions([latents], PATCH),
            return_dict=False,
        )[0]
        return unpatchify(patches, latents.shape[2], latents.shape[3], PATCH)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        text, negative = (each | {"prompt_attention_mask": _full_mask(each)} for each in (text, negative))
        return unpatchify(super().sample(pipeline, text, negative, **options), *self.latent_size(options), PATCH)

    def card_setup(self) -> list[str]:
        return [
            "# Chroma needs its padding hidden, which diffusers' mask does only once it is boolean.",
            "pipeline.transformer.register_forward_pre_hook(",
            '    lambda _, args, named: (args, named | {"attention_mask": named["attention_mask"].bool()}),',
            "    with_kwargs=True,",
            ")",
        ]


def _full_mask(text: Text) -> Tensor:
    """The pipeline demands a mask, though the caption has no padding."""
    tokens = text["prompt_embeds"]
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool)

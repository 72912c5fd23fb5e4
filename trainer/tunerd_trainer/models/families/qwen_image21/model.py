from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from tunerd_trainer.core.buckets import Size
from tunerd_trainer.models.families.qwen_image.model import CLOSING_TOKENS, QwenImage
from tunerd_trainer.models.families.qwen_image21.facts import SLOT_SIDE
from tunerd_trainer.models.families.qwen_vision import plain_caption
from tunerd_trainer.models.families.tokens import patchify, unpatchify
from tunerd_trainer.models.family import DenoiserInput, LoadTokenizer, Pipeline, Text, Vae
from tunerd_trainer.models.modules import Modules

LABEL_TOKENS = 8  # At most this many tokens open the user's turn, or introduce and enclose an image.


class QwenImage21(QwenImage):
    """The encoder leaves slots among the caption's tokens, and the denoiser fills them with the references' latents."""

    default_guidance = 1.0

    def pipeline(self, **parts: Any) -> Pipeline:
        """The stock pipeline cannot be built without its processor, and `sample` needs only the parts."""
        return super().pipeline(**parts) if "processor" in parts else SimpleNamespace(**parts)

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        return self.encode_edit(pipeline, caption, ())

    def encode_edit(self, pipeline: Pipeline, caption: str, references: Sequence[Image]) -> Text:
        pipeline.processor.image_processor.do_resize = False  # The slots must match the latents, at any size.
        caption = plain_caption(pipeline.processor.tokenizer, caption, self.spec.max_text_tokens)
        tokens, _, is_slot = pipeline.encode_prompt(caption, image=list(references) or None)
        return {"prompt_embeds": tokens, "image_pad_mask": is_slot}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        tokens = self.spec.max_text_tokens
        return {"prompt_embeds": (tokens, self.layout.denoiser["context_in_dim"]), "image_pad_mask": (tokens,)}

    def added_text_tokens(self, references: Sequence[Size]) -> int:
        return LABEL_TOKENS + sum(self._slots(size) + LABEL_TOKENS for size in references) + CLOSING_TOKENS

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return 0

    def example_text(self, samples: int, references: Sequence[Size], dtype: torch.dtype) -> Text:
        tokens = super().example_text(samples, references, dtype)["prompt_embeds"]
        is_slot, start = torch.zeros(tokens.shape[:2], dtype=torch.bool), 0
        for size in references:
            start += LABEL_TOKENS
            is_slot[:, start : start + self._slots(size)].fill_(True)
            start += self._slots(size)
        return {"prompt_embeds": tokens, "image_pad_mask": is_slot}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        images, is_slot = (*inputs.references, inputs.latents), inputs.text["image_pad_mask"]
        samples, _, height, width = inputs.latents.shape
        outputs = modules.denoiser(
            hidden_states=patchify(images, 1),
            timestep=inputs.timesteps / 1000,
            encoder_hidden_states=inputs.text["prompt_embeds"],
            img_shapes=[[(1, *each.shape[2:]) for each in images]] * samples,
            img_mask=torch.cat([is_slot, is_slot.new_ones(samples, height * width // SLOT_SIDE**2)], dim=1),
            return_dict=False,
        )[0]
        return unpatchify(outputs[:, -height * width :], height, width, 1)  # The text and the references come first.

    def guided(self, prediction: Tensor, negative: Tensor, guidance: float) -> Tensor:
        return negative + guidance * (prediction - negative)

    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """This VAE takes an alpha channel, which is opaque here."""
        return super().encode_image(vae, torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1))

    def _slots(self, size: Size) -> int:
        return size.width * size.height // (self.layout.latents.factor * SLOT_SIDE) ** 2

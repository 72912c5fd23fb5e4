"""DeepFloyd IF, stage I. It has no VAE: its latents are the pixels."""

from typing import Any

from torch import Tensor, nn

from tunerd_trainer.families.interface import DenoiserInput, Pipeline, PixelFamily, Text, padded_tokens
from tunerd_trainer.families.unet import call_unet


class DeepFloydIF(PixelFamily):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens = padded_tokens(pipeline, caption.lower().strip(), self.spec.max_text_tokens)
        return {"prompt_embeds": pipeline.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["d_model"])}

    def denoise(self, denoiser: nn.Module, inputs: DenoiserInput) -> Tensor:
        return call_unet(denoiser, inputs)[:, : inputs.latents.shape[1]]  # The rest is a variance.

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        return super().sample(pipeline, text, negative, **options, output_type="pt")

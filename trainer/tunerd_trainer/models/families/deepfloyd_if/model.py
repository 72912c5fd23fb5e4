from typing import Any

from torch import Tensor

from tunerd_trainer.models.families.unet import call_unet
from tunerd_trainer.models.family import DenoiserInput, Pipeline, PixelFamily, Text, padded_tokens
from tunerd_trainer.models.modules import Modules


class DeepFloydIF(PixelFamily):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        tokens = padded_tokens(pipeline, caption.lower().strip(), self.spec.max_text_tokens)
        return {"prompt_embeds": pipeline.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["d_model"])}

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        return call_unet(modules, inputs)[:, : inputs.latents.shape[1]]  # The other channels are the variance.

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        return super().sample(pipeline, text, negative, **options, output_type="pt")

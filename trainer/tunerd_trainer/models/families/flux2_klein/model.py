from typing import Any

from torch import Tensor

from tunerd_trainer.models.families.flux2.model import Flux2, latent_statistics
from tunerd_trainer.models.family import Family, LoadTokenizer, Pipeline, Text, empty_chat_tokens


class Flux2Klein(Flux2):
    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return empty_chat_tokens(tokenizer(), enable_thinking=False)

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        latents = Family.sample(self, pipeline, text, negative, **options)
        mean, std = latent_statistics(pipeline.vae, latents)  # Unlike dev's, this pipeline undoes the normalization.
        normalized: Tensor = (latents.float() - mean) / std
        return normalized

    def card_arguments(self, arguments: dict[str, str]) -> dict[str, str]:
        """The pipeline takes a negative prompt only as an embedding."""
        if "negative_prompt" not in arguments:
            return arguments
        encoded = (
            f"pipeline.encode_prompt({arguments['negative_prompt']}, max_sequence_length={self.spec.max_text_tokens})"
        )
        return arguments | {"negative_prompt_embeds": f"{encoded}[0]"}

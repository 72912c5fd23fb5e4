from typing import Any

import torch
from torch import Tensor

from tunerd_trainer.models.family import DenoiserInput, Family, LoadTokenizer, Pipeline, Text, empty_chat_tokens
from tunerd_trainer.models.modules import Modules


class ZImage(Family):
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        (tokens,), _ = pipeline.encode_prompt(
            caption, do_classifier_free_guidance=False, max_sequence_length=self.spec.max_text_tokens
        )
        return {"prompt_embeds": tokens[None]}

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"prompt_embeds": (self.spec.max_text_tokens, self.layout.configs["text_encoder"]["hidden_size"])}

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return empty_chat_tokens(tokenizer(), enable_thinking=True)

    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        # The denoiser takes lists: each image as a clip of one frame, and each caption without padding.
        clips = list(inputs.latents[:, :, None])
        captions = [each[:n] for each, n in zip(inputs.text["prompt_embeds"], inputs.text_lengths, strict=True)]
        times = (1000 - inputs.timesteps) / 1000  # Its time runs from noise at 0 to the image at 1.
        return torch.stack(modules.denoiser(clips, times, captions, return_dict=False)[0])[:, :, 0]

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        lists: Any = [{"prompt_embeds": list(each["prompt_embeds"])} for each in (text, negative)]
        return super().sample(pipeline, lists[0], lists[1], **options)

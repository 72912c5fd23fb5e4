"""Prepares a caption and its reference images for Qwen's vision-language encoders."""

import re
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin, Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen2VLProcessor

# The encoder expects the features of an image wherever it finds one of these.
IMAGE_MARKUP = re.compile(r"<\|(image_pad|video_pad|vision_start|vision_end)\|>")


class StillImageProcessor(Qwen2VLProcessor):  # type: ignore[misc]
    """The published processor on Pillow, without its video processor, which needs torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None) -> None:
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id, self.video_token_id = tokenizer.convert_tokens_to_ids([self.image_token, self.video_token])
        ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)

    @classmethod
    def from_pretrained(cls, folder: Path, **options: Any) -> "StillImageProcessor":
        template = cls.get_processor_dict(folder)[0].get("chat_template")
        return cls(Qwen2VLImageProcessorPil.from_pretrained(folder), Qwen2Tokenizer.from_pretrained(folder), template)


def plain_caption(tokenizer: Any, caption: str, max_tokens: int) -> str:
    """Cuts the caption to `max_tokens`. The stock pipelines set no limit, and the images' tokens must stay whole."""
    while IMAGE_MARKUP.search(caption):
        caption = IMAGE_MARKUP.sub("", caption)
    tokens = tokenizer(caption, add_special_tokens=False, verbose=False).input_ids
    return str(tokenizer.decode(tokens[:max_tokens])) if len(tokens) > max_tokens else caption

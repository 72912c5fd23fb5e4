import math
from collections.abc import Sequence

from PIL.Image import Image, Resampling

from tunerd_trainer.core.buckets import Canvas, Size
from tunerd_trainer.models.families.qwen_image.model import CLOSING_TOKENS, QwenImage
from tunerd_trainer.models.families.qwen_vision import plain_caption
from tunerd_trainer.models.family import LoadTokenizer, Pipeline, Text
from tunerd_trainer.models.family_facts import scaled_to_area

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
LABEL_TOKENS = 8  # At most this many tokens introduce and enclose each image.
PLUS_SIDE = 384


class QwenImageEdit(QwenImage):
    """The encoder gives an image's tokens the positions of their rows and columns, as when the model was trained.

    Under transformers 5 it does so only if it gets `mm_token_type_ids`. The stock pipelines drop those, and so give the
    images the positions of text. The encoder is therefore called here, and the model card repairs the pipeline.
    """

    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        return self.encode_edit(pipeline, caption, ())

    def encode_edit(self, pipeline: Pipeline, caption: str, references: Sequence[Image]) -> Text:
        processor, encoder = pipeline.processor, pipeline.text_encoder
        caption = plain_caption(processor.tokenizer, caption, self.spec.max_text_tokens)
        prompt = self.prompt(pipeline.prompt_template_encode.replace(IMAGE, ""), caption, len(references))
        images = [each.resize(self.size_for_encoder(Size(*each.size)), Resampling.LANCZOS) for each in references]
        inputs = processor(text=[prompt], images=images or None, return_tensors="pt").to(encoder.device)
        hidden = encoder.model(**inputs, use_cache=False).last_hidden_state
        return {"prompt_embeds": hidden[:, pipeline.prompt_template_encode_start_idx :]}

    def prompt(self, template: str, caption: str, references: int) -> str:
        return template.format(IMAGE * references + caption)

    def size_for_encoder(self, reference: Size) -> Size:
        return reference

    def added_text_tokens(self, references: Sequence[Size]) -> int:
        config = self.layout.configs["text_encoder"]["vision_config"]
        side = config["patch_size"] * config["spatial_merge_size"]
        grids = ([round(each / side) for each in self.size_for_encoder(size)] for size in references)
        return CLOSING_TOKENS + sum(math.prod(grid) + LABEL_TOKENS for grid in grids)

    def template_tokens(self, tokenizer: LoadTokenizer) -> int:
        return 0

    def card_setup(self) -> list[str]:
        return [
            "# The encoder must be told which tokens are an image's, and diffusers leaves that out.",
            "image_id = pipeline.text_encoder.config.image_token_id",
            "pipeline.text_encoder.register_forward_pre_hook(",
            '    lambda _, args, named: (args, named | {"mm_token_type_ids": (named["input_ids"] == image_id).int()}),',
            "    with_kwargs=True,",
            ")",
        ]


class QwenImageEditPlus(QwenImageEdit):
    """The releases from 2509 on, which take several references and show the encoder a small copy of each."""

    def prompt(self, template: str, caption: str, references: int) -> str:
        return template.format("".join(f"Picture {number + 1}: {IMAGE}" for number in range(references)) + caption)

    def size_for_encoder(self, reference: Size) -> Size:
        return scaled_to_area(reference, PLUS_SIDE, Canvas(32, PLUS_SIDE))

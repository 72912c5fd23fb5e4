from dataclasses import replace

from tunerd_trainer.core.buckets import Canvas, Size
from tunerd_trainer.models.families.qwen_image.facts import FACTS as QWEN_IMAGE
from tunerd_trainer.models.family_facts import References, scaled_to_area

PART_CLASSES = {"processor": "tunerd_trainer.models.families.qwen_vision:StillImageProcessor"}


def _reference_size(source: Size, side: int, canvas: Canvas) -> Size:
    return scaled_to_area(source, side, replace(canvas, multiple=2 * canvas.multiple))  # The pipelines round to 32.


FACTS = replace(
    QWEN_IMAGE,
    name="qwen-image-edit",
    implementation="qwen_image_edit.model:QwenImageEdit",
    pipeline="QwenImageEditPipeline",
    published=("Qwen/Qwen-Image-Edit",),
    other_parts=("vae", "scheduler", "tokenizer"),
    part_classes=PART_CLASSES,
    tokenizer="processor",
    long_tokenizer="processor",
    references=References(1, are_required=True, reach_text_encoder=True, size=_reference_size),
)
PLUS_FACTS = replace(
    FACTS,
    name="qwen-image-edit-plus",
    implementation="qwen_image_edit.model:QwenImageEditPlus",
    pipeline="QwenImageEditPlusPipeline",
    published=("Qwen/Qwen-Image-Edit-2511", "Qwen/Qwen-Image-Edit-2509"),
    references=References(are_required=True, reach_text_encoder=True, size=_reference_size),
)

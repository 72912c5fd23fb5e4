"""Generates class images for prior preservation, with the base model alone."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import groupby

from PIL.Image import Image

from tunerd_proto.internal import Recipe
from tunerd_proto.v1 import LoraSpec
from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.data.generated import INFERENCE_STEPS, caption_and_seed
from tunerd_trainer.data.images import framed
from tunerd_trainer.data.samples import Crop
from tunerd_trainer.engine.setup import load_modules
from tunerd_trainer.hardware.machine import release_memory
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.generation import Generator
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.text_encoders import TextPipeline


def generate_class_images(recipe: Recipe, device: str, crops: Iterable[Crop]) -> Iterator[tuple[Crop, Image]]:
    """Each image is generated alone, from its own seed, so it is the same whichever others are missing."""
    recipe, crops = _of_base_model(recipe), sorted(crops)
    spec, model, placement = recipe.spec, BaseModel(recipe), Placement.of(recipe.spec, device)
    captions = {"", *(caption_and_seed(crop.asset)[0] for crop in crops)}
    pipeline = TextPipeline.load(model, placement)
    texts = {caption: pipeline.encode(caption) for caption in captions}
    del pipeline
    release_memory(placement.device)
    generator = Generator.load(model, load_modules(model, spec, placement).eval(), placement, spec.objective)
    distilled = model.layout.distilled(spec.model.path)
    options: dict[str, float] = {"num_inference_steps": (distilled and distilled.inference_steps) or INFERENCE_STEPS}
    if distilled and distilled.guidance is not None:
        options["guidance_scale"] = distilled.guidance
    for (asset, size), same in groupby(crops, lambda crop: (crop.asset, crop.source)):
        caption, seed = caption_and_seed(asset)
        (image,) = generator.frames(caption, texts[caption], texts[""], Shape(*size), seed, **options)
        yield from ((crop, framed(image, crop)) for crop in same)


def _of_base_model(given: Recipe) -> Recipe:
    """A fresh LoRA adds nothing. With it, the model is loaded as for any adapter: quantized and offloaded."""
    recipe = deepcopy(given)
    recipe.spec.method, recipe.spec.model.assistant_lora = "lora", ""
    recipe.spec.lora.CopyFrom(LoraSpec(rank=1, alpha=1, targets=BaseModel(given).layout.family.lora_targets))
    return recipe

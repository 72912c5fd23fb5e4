"""Generates images with a family's stock pipeline, from text that is already encoded."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from PIL.Image import Image

from tunerd_proto.v1 import ObjectiveSpec
from tunerd_trainer.core.buckets import Size
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.family import Family, Pipeline, Text, Vae
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.problems import refusal


@dataclass(frozen=True)
class Generator:
    family: Family
    modules: Modules
    vae: Vae
    pipeline: Pipeline
    placement: Placement

    @classmethod
    def load(
        cls, model: BaseModel, modules: Modules, placement: Placement, objective: ObjectiveSpec, spacing: str = ""
    ) -> "Generator":
        vae = model.load("vae", placement.image_decoder, placement.device)
        pipeline = model.family.pipeline(vae=vae, scheduler=model.scheduler(objective, spacing), **modules.image_models)
        return cls(model.family, modules, vae, pipeline, placement)

    @torch.no_grad()
    def image(self, prompt: str, text: Text, negative: Text, size: Size, seed: int, **options: Any) -> Image:
        """`text` is the encoded `prompt`. `options` are more arguments of the stock pipeline."""
        options |= {"width": size.width, "height": size.height, "generator": torch.Generator(HOST).manual_seed(seed)}
        with self.placement.autocast():
            latents = self.family.sample(self.pipeline, self._embedded(text), self._embedded(negative), **options)
        pixels = self.family.decode_image(self.vae, latents).float().cpu()
        if not pixels.isfinite().all():
            raise refusal("IMAGE_NOT_FINITE", f"The image for {prompt!r} has values that are not finite.")
        image: Image = VaeImageProcessor().postprocess(pixels)[0]
        return image

    def _embedded(self, text: Text) -> Text:
        on_device = {name: tensor.to(self.placement.device) for name, tensor in text.items()}
        return self.family.embed_text(self.modules, on_device)

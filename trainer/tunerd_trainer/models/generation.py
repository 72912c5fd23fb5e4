"""Generates images and clips with a family's stock pipeline, from text that is already encoded."""

from dataclasses import dataclass
from typing import Any

import torch
from diffusers.image_processor import VaeImageProcessor
from PIL.Image import Image

from tunerd_proto.v1 import ObjectiveSpec
from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.hardware.placement import HOST, Placement
from tunerd_trainer.models.family import Family, Pipeline, Text, Vae
from tunerd_trainer.models.idle_expert import load_idle_expert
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
        model.family.set_vae_tiling(vae, model.family.spec.vae_tiling in ("decoding", "always"))
        parts = modules.image_models | model.load_image_encoder(placement.image_decoder, placement.device)
        parts |= {part: load_idle_expert(model, part, placement) for part in model.layout.idle_experts}
        pipeline = model.family.pipeline(vae=vae, scheduler=model.scheduler(objective, spacing), **parts)
        return cls(model.family, modules, vae, pipeline, placement)

    @torch.no_grad()
    def frames(self, prompt: str, text: Text, negative: Text, shape: Shape, seed: int, **options: Any) -> list[Image]:
        """One image, or a clip's frames. `text` is the encoded `prompt`, and `options` are for the stock pipeline."""
        options |= {"width": shape.width, "height": shape.height, "generator": torch.Generator(HOST).manual_seed(seed)}
        options |= {"num_frames": shape.frames} if self.family.layout.family.video else {}
        with self.placement.autocast():
            latents = self.family.sample(self.pipeline, self._embedded(text), self._embedded(negative), **options)
        pixels = self.family.decode_image(self.vae, latents).cpu().float()
        if not pixels.isfinite().all():
            raise refusal("IMAGE_NOT_FINITE", f"The image for {prompt!r} has values that are not finite.")
        frames = pixels[0].transpose(0, 1) if self.family.layout.family.video else pixels
        return [VaeImageProcessor().postprocess(frame[None])[0] for frame in frames]

    def _embedded(self, text: Text) -> Text:
        on_device = {name: tensor.to(self.placement.device) for name, tensor in text.items()}
        return self.family.embed_text(self.modules, on_device)

"""The one interface through which the trainer uses a family."""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor

from tunerd_proto.v1 import ModelSpec, ObjectiveSpec
from tunerd_trainer.core.buckets import Size
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.models.modules import Modules
from tunerd_trainer.models.objectives import Diffusion, FlowMatching, Objective

# An encoded caption, under the names of the pipeline's own arguments. Each tensor has a batch dimension.
Text = dict[str, Tensor]
ROLE_ARGUMENTS = {"control": "image"}  # The diffusers pipeline argument that takes each role's image.
# diffusers' pipelines and models have no useful static types.
Pipeline = Any
Vae = Any


@dataclass(frozen=True)
class DenoiserInput:
    latents: Tensor  # (batch, channels, height, width), with noise.
    timesteps: Tensor  # (batch,), on the scheduler's scale: usually 0 to 1000.
    text: Text
    framing: Tensor  # (batch, 6), in pixels: the source's height and width, the crop's top and left, height and width.
    paired: dict[str, Tensor]  # The sample's other images, by role: (batch, 3, height, width), as uint8.

    def map(self, change: Callable[[Tensor], Tensor]) -> "DenoiserInput":
        text, paired = ({name: change(tensor) for name, tensor in each.items()} for each in (self.text, self.paired))
        return DenoiserInput(change(self.latents), change(self.timesteps), text, change(self.framing), paired)


class Family(ABC):
    def __init__(self, spec: ModelSpec, layout: Layout) -> None:
        self.spec, self.layout = spec, layout

    @abstractmethod
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        """`pipeline` has only the text parts. The empty caption gives the unconditional embedding for guidance."""

    @abstractmethod
    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that `encode_text` gives, without the batch dimension, from the encoders' configs."""

    @abstractmethod
    def denoise(self, modules: Modules, inputs: DenoiserInput) -> Tensor:
        """The prediction, in the shape of the latents."""

    def example_inputs(self, size: Size, samples: int, roles: Iterable[str], dtype: torch.dtype) -> DenoiserInput:
        """Zeros in the shapes of real inputs, for the dry run and for compiling. `dtype` is that of the text."""
        latents = self.layout.latents
        return DenoiserInput(
            latents=torch.zeros(samples, latents.channels, size.height // latents.factor, size.width // latents.factor),
            timesteps=torch.zeros(samples),
            text={name: torch.zeros(samples, *shape, dtype=dtype) for name, shape in self.text_shapes().items()},
            framing=torch.zeros(samples, 6),
            paired={role: torch.zeros(samples, 3, size.height, size.width, dtype=torch.uint8) for role in roles},
        )

    def objective(self, spec: ObjectiveSpec) -> Objective:
        if flow := self.layout.family.flow:
            return FlowMatching(self.layout.scheduler, spec, flow, self.layout.latents.patch)
        return Diffusion(self.layout.scheduler, spec)

    def pipeline(self, **parts: Any) -> Pipeline:
        """The stock pipeline, with only the given parts."""
        facts = self.layout.family
        pipeline_class = getattr(diffusers, facts.controlnet_pipeline if "controlnet" in parts else facts.pipeline)
        arguments = inspect.signature(pipeline_class).parameters
        absent = {name: None for name, argument in arguments.items() if argument.default is argument.empty}
        settings = {name: value for name, value in self.layout.index.items() if not isinstance(value, list)}
        given = absent | settings | parts | {"requires_safety_checker": False}
        pipeline = pipeline_class(**{name: value for name, value in given.items() if name in arguments})
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def sample(self, pipeline: Pipeline, text: Text, negative: Text, **options: Any) -> Tensor:
        """Generates latents with a pipeline that has no text parts."""
        negatives = {f"negative_{name}": tensor for name, tensor in negative.items()}
        latents: Tensor = pipeline(**text, **negatives, **({"output_type": "latent"} | options)).images
        return latents

    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of the latents, on the denoiser's scale."""
        posterior = vae.encode(pixels).latent_dist
        shift, scale = _latent_scale(vae)
        return (posterior.mean - shift) * scale, posterior.std * scale

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        shift, scale = _latent_scale(vae)
        pixels: Tensor = vae.decode((latents.float() / scale + shift).to(vae.dtype)).sample
        return pixels

    def derived_weights(self) -> dict[str, Tensor]:
        """Tensors that the published denoiser's files have and our class lacks. A full export writes them too."""
        return {}


class PixelFamily(Family):
    def encode_image(self, vae: Vae, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return pixels, torch.zeros_like(pixels)

    def decode_image(self, vae: Vae, latents: Tensor) -> Tensor:
        return latents


def family_class(facts: FamilyFacts) -> type[Family]:
    found: type[Family] = pkgutil.resolve_name(f"{__package__}.families.{facts.implementation}")
    return found


def padded_tokens(pipeline: Pipeline, caption: str, length: int) -> Any:
    tokens = pipeline.tokenizer(caption, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return tokens.to(pipeline.text_encoder.device)


def _latent_scale(vae: Vae) -> tuple[Tensor | float, Tensor | float]:
    config = vae.config
    if config.latents_mean is None or config.latents_std is None:
        return config.shift_factor or 0.0, config.scaling_factor
    mean, std = torch.tensor([config.latents_mean, config.latents_std], device=vae.device)[:, :, None, None]
    return mean, config.scaling_factor / std

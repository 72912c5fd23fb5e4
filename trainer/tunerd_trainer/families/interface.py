"""The one interface through which the trainer uses a family."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tunerd_proto.v1.spec_pb2 import ModelSpec
from tunerd_trainer.families.catalog import FAMILIES, Config
from tunerd_trainer.models.layout import Layout
from tunerd_trainer.training.objectives import Objective

# An encoded caption, under the names of the pipeline's own arguments. Each tensor has a batch dimension.
Text = dict[str, Tensor]
# diffusers' pipelines and models have no useful static types.
Pipeline = Any
Vae = Any


@dataclass(frozen=True)
class DenoiserInput:
    latents: Tensor  # (batch, channels, height, width), with noise.
    timesteps: Tensor  # (batch,), on the scheduler's scale: usually 0 to 1000.
    text: Text
    framing: Tensor  # (batch, 6), in pixels: the source's height and width, the crop's top and left, height and width.


class Family(ABC):
    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @abstractmethod
    def objective(self, scheduler: Config) -> Objective:
        """What the model learned to predict, from its scheduler's config."""

    @abstractmethod
    def encode_text(self, pipeline: Pipeline, caption: str) -> Text:
        """`pipeline` holds only the text parts. The empty caption gives what guidance pushes away from."""

    @abstractmethod
    def text_shapes(self, layout: Layout) -> dict[str, tuple[int, ...]]:
        """The shapes that `encode_text` gives, without the batch dimension, from the encoders' configs."""

    @abstractmethod
    def denoise(self, denoiser: nn.Module, inputs: DenoiserInput) -> Tensor:
        """The prediction, in the shape of the latents."""

    def sample(self, pipeline: Pipeline, text: Text, empty: Text, **options: Any) -> Tensor:
        """Draws latents with the stock pipeline, which holds no text parts."""
        negative = {f"negative_{name}": tensor for name, tensor in empty.items()}
        latents: Tensor = pipeline(**text, **negative, **options, output_type="latent").images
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


def family_named(name: str, spec: ModelSpec) -> Family:
    family: Family = pkgutil.resolve_name(FAMILIES[name].implementation)(spec)
    return family


def _latent_scale(vae: Vae) -> tuple[Tensor | float, Tensor | float]:
    config = vae.config
    if config.latents_mean is None or config.latents_std is None:
        return config.shift_factor or 0.0, config.scaling_factor
    mean, std = torch.tensor([config.latents_mean, config.latents_std], device=vae.device)[:, :, None, None]
    return mean, config.scaling_factor / std

"""What a family of video models adds to `Family`. Its pixels and latents have a frame axis before the height."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from tunerd_trainer.core.buckets import Shape, Size
from tunerd_trainer.models.family import DenoiserInput, Family, Vae


class VideoFamily(Family):
    @abstractmethod
    def tile_of(self, size: Size) -> Size:
        """The largest part of a frame that the VAE has at once, if it works in tiles."""

    def condition_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        """The shapes of what `encode_conditions` gives for a clip."""
        return {}

    def encode_conditions(self, vae: Vae, parts: Mapping[str, Any], pixels: Tensor, first: Image) -> dict[str, Tensor]:
        """What the denoiser is told of a clip, without a batch dimension. It may overwrite the clip's `pixels`.

        `parts` are the layout's `image_encoder_parts`, and `first` is the clip's first frame.
        """
        return {}

    def latent_shape(self, shape: Shape) -> tuple[int, ...]:
        latent = self.layout.latents
        return latent.channels, latent.frames(shape.frames), shape.height // latent.factor, shape.width // latent.factor

    def example_inputs(
        self, size: Shape, samples: int, roles: Iterable[str], references: Sequence[Size], dtype: torch.dtype
    ) -> DenoiserInput:
        return replace(
            super().example_inputs(size, samples, roles, (), dtype),
            latents=torch.zeros(samples, *self.latent_shape(size)),
            paired={name: torch.zeros(samples, *shape) for name, shape in self.condition_shapes(size).items()},
        )

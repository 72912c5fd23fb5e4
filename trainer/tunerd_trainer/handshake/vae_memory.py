"""Counts the memory that a video model's VAE takes, whole and in tiles, on fake tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tunerd_trainer.core.buckets import Shape
from tunerd_trainer.handshake.fake_modules import as_loaded, make_fake
from tunerd_trainer.handshake.memory_timeline import MemoryTimeline
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.loading import BaseModel
from tunerd_trainer.models.quantization import count_weights
from tunerd_trainer.models.video_family import VideoFamily

COUNTED_CHUNKS = 2  # The VAE takes a few frames at a time. After this many chunks, only the clip itself grows.
# Of the whole clip: as it is decoded, joined and clamped; and with the tiles and their overlaps besides.
DECODED_COPIES, TILED_COPIES = 2, 5


class VideoVaeMemory:
    """Create it outside the fake mode, and count within. The counts include the VAE and any image encoder."""

    def __init__(self, model: BaseModel, family: VideoFamily, placement: Placement) -> None:
        self._family, self._dtypes = family, (placement.image_encoder, placement.image_decoder)
        self._encoder, self._decoder = (as_loaded(model.skeleton("vae"), dtype) for dtype in self._dtypes)
        self._weights = count_weights(self._encoder, model.skeleton("image_encoder"))
        self.resident = self._weights.bytes(placement.image_decoder.itemsize)  # While the denoiser generates.

    def encoding(self, shapes: Sequence[Shape], *, is_tiled: bool) -> int:
        def pixels(part: Shape) -> Tensor:
            return torch.zeros(1, 3, part.frames, part.height, part.width, dtype=self._dtypes[0])

        return max(
            self._peak(self._family.encode_image, self._encoder, pixels, shape, is_tiled, copies=2)
            for shape in _largest(shapes)
        )

    def decoding(self, shapes: Sequence[Shape], *, is_tiled: bool) -> int:
        def latents(part: Shape) -> Tensor:
            return torch.zeros(1, *self._family.latent_shape(part))

        copies = TILED_COPIES if is_tiled else DECODED_COPIES
        return max(
            self._peak(self._family.decode_image, self._decoder, latents, shape, is_tiled, copies)
            for shape in _largest(shapes)
        )

    def _peak(
        self,
        run: Callable[[Any, Tensor], object],
        vae: nn.Module,
        inputs_of: Callable[[Shape], Tensor],
        shape: Shape,
        is_tiled: bool,
        copies: int,
    ) -> int:
        make_fake(vae)
        frames = min(shape.frames, 1 + COUNTED_CHUNKS * self._family.layout.latents.time_factor)
        part = Shape(*(self._family.tile_of(shape.size) if is_tiled else shape.size), frames)
        with MemoryTimeline(list(vae.parameters())) as timeline, torch.no_grad():
            run(vae, inputs_of(part))
        width: int = next(vae.parameters()).dtype.itemsize
        peak: int = timeline.peak()
        return peak + self._weights.bytes(width) + copies * 3 * width * (math.prod(shape) - math.prod(part))


def _largest(shapes: Sequence[Shape]) -> set[Shape]:
    """The one with the most pixels in all, and the one with the most in a chunk."""
    return {max(shapes, key=math.prod), max(shapes, key=lambda each: math.prod(each.size) * min(each.frames, 5))}

"""Turns a video model's targets into the tensors of their cache entries, one at a time. A still is one frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from tunerd_trainer.core.tensor_files import is_finite
from tunerd_trainer.data.images import pixels_of
from tunerd_trainer.data.samples import Crop
from tunerd_trainer.hardware.placement import Placement
from tunerd_trainer.models.family import Vae
from tunerd_trainer.models.text_encoders import not_finite
from tunerd_trainer.models.video_family import VideoFamily


def encode_clip(
    family: VideoFamily, vae: Vae, parts: Mapping[str, Any], placement: Placement, crop: Crop, frames: Sequence[Image]
) -> dict[str, Tensor]:
    """The `mean` and `std` of the latents, and the family's conditions. `parts` are the image encoder's."""
    size = (1, 3, len(frames), crop.bucket.height, crop.bucket.width)
    pixels = torch.empty(size, dtype=placement.image_encoder, device=placement.device)
    for index, frame in enumerate(frames):
        pixels[0, :, index] = torch.from_numpy(pixels_of(frame))
    (mean,), (std,) = family.encode_image(vae, pixels)
    tensors = {"mean": mean, "std": std} | family.encode_conditions(vae, parts, pixels, frames[0])
    if not all(map(is_finite, tensors.values())):
        raise not_finite(str(crop.asset.location))
    return {name: tensor.cpu() for name, tensor in tensors.items()}

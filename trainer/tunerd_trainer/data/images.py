"""Turns an image file's bytes into pixels."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from tunerd_trainer.data.buckets import Size, centre_crop

# Part of every latent's cache key: raise it when the same bytes would give other pixels.
PREPROCESSING_VERSION = 1


def decode(data: bytes) -> Image.Image:
    """Upright RGB, with transparency composited on white. Raises ValueError for anything that is not a whole image."""
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if image.mode.startswith("I"):  # Pillow would clip 16-bit greys, not scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except UnidentifiedImageError as error:
        raise ValueError("it is not an image in a known format") from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise ValueError(f"it cannot be decoded: {error}") from error


def pixels_for(image: Image.Image, bucket: Size) -> NDArray[np.float32]:
    """(3, height, width), from -1 to 1."""
    scaled, left, top = centre_crop(Size(*image.size), bucket)
    x, y = image.width / scaled.width, image.height / scaled.height
    box = (left * x, top * y, min((left + bucket.width) * x, image.width), min((top + bucket.height) * y, image.height))
    cropped = image.resize(bucket, Image.Resampling.LANCZOS, box)
    return np.ascontiguousarray(np.asarray(cropped, dtype=np.float32).transpose(2, 0, 1)) / np.float32(
        127.5
    ) - np.float32(1)

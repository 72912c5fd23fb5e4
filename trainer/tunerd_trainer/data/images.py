"""Turns an image file's bytes into pixels."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from tunerd_trainer.core.buckets import crop_of
from tunerd_trainer.data.samples import Crop
from tunerd_trainer.data.sources.heic import reads_heic, require_decoder

# Part of every latent's cache key: increase it when the same bytes would decode to different pixels.
PREPROCESSING_VERSION = 1
MAX_PIXELS = 2**28
LFS_POINTER = b"version https://git-lfs"
# A subset of Pillow's formats: for some others, Pillow starts external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", *(["HEIF"] if reads_heic() else []))
TRANSPOSES = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
EXIF_TRANSPOSES = dict(enumerate(TRANSPOSES, 2))  # By EXIF orientation; 1 means upright.

# These two Pillow settings are process-wide. Pillow's default limit is below a phone's 200 megapixels.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
if reads_heic():
    import pillow_heif

    pillow_heif.register_heif_opener()


def decode(name: str, data: bytes, background: str = "white") -> Image.Image:
    """Returns the image upright, opaque and in sRGB. Raises ValueError if `data` is not a complete image."""
    return _decoded(name, data, lambda image: flattened(image, background))


def decode_mask(name: str, data: bytes, *, from_alpha: bool) -> Image.Image:
    """A loss mask in greyscale: the image's alpha channel or its brightness. Transparent pixels are black in both."""
    return _decoded(name, data, _alpha) if from_alpha else decode(name, data, "black").convert("L")


def _decoded(name: str, data: bytes, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    require_decoder(name, data)
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        return convert(_upright(image))
    except UnidentifiedImageError as error:
        if data.startswith(LFS_POINTER):
            raise ValueError("the file is a Git LFS pointer; run `git lfs pull` in its repository") from error
        raise ValueError("the file is not an image in a known format" if data else "the file is empty") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image has more than {MAX_PIXELS:,} pixels") from error
    except MemoryError:  # The machine's fault, not the file's.
        raise
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise ValueError(f"the image cannot be decoded: {' '.join(str(error).split()).rstrip('.')}") from error


def framed(image: Image.Image, crop: Crop) -> Image.Image:
    """Scales, flips and crops an image for the model. `image` may be a resized copy of the `crop.source` size."""
    bucket = crop.bucket
    scaled, left, top = crop_of(crop.source, bucket, crop.place)
    x, y = image.width / scaled.width, image.height / scaled.height
    box = (left * x, top * y, min((left + bucket.width) * x, image.width), min((top + bucket.height) * y, image.height))
    return (ImageOps.mirror(image) if crop.flipped else image).resize(bucket, Image.Resampling.LANCZOS, box)


def pixels_of(image: Image.Image) -> NDArray[np.float32]:
    """(3, height, width), from -1 to 1."""
    channels = np.ascontiguousarray(np.asarray(image, dtype=np.float32).transpose(2, 0, 1))
    return channels / np.float32(127.5) - np.float32(1)


def _upright(image: Image.Image) -> Image.Image:
    """Avoids Pillow's `exif_transpose`, which rewrites the other EXIF tags too and fails on a malformed one."""
    image.load()  # Loading a TIFF already rotates it and drops its orientation tag.
    with suppress(SyntaxError, KeyError, TypeError, struct.error):
        return image.transpose(Image.Transpose[EXIF_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]]])
    return image


def _alpha(image: Image.Image) -> Image.Image:
    return image.convert("RGBA").getchannel("A") if image.has_transparency_data else Image.new("L", image.size, 255)


def flattened(image: Image.Image, background: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these greyscale modes to 8 bits, not scale them.
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() < 2 else 255
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if not image.has_transparency_data:
        return _in_srgb(image, profile)
    with_alpha = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(_in_srgb(with_alpha, profile), mask=with_alpha.getchannel("A"))
    return flat


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Ignores an ICC profile that is damaged or is for other channels, as image viewers do."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        if source and "srgb" not in (source.profile.profile_description or "").lower():
            colours = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB"))
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(colours, source, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")

"""Image sizes: parses resolutions, builds aspect buckets, and crops an image to fit a bucket."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tunerd_proto.v1 import DatasetSpec, RunSpec

MEGAPIXEL_SIDE = 1024
MAX_MEGAPIXELS = 8  # No model trains on sides this short, so a smaller number is megapixels.
MAX_SIDE = 8192
# Each random crop position is cached as its own latent, so there are only a few, evenly spaced from end to end.
CROP_PLACES, CENTRE = 5, 2


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Shape(NamedTuple):
    """The size and the length of a clip. An image has one frame."""

    width: int
    height: int
    frames: int = 1

    @property
    def size(self) -> Size:
        return Size(self.width, self.height)

    def __str__(self) -> str:
        return f"{self.size}x{self.frames}" if self.frames > 1 else str(self.size)


@dataclass(frozen=True)
class Canvas:
    """The pixel sizes, and the lengths of clips, that a model takes."""

    multiple: int
    native_side: int
    max_side: int | None = None
    frame_multiple: int = 1  # A clip has one frame more than a multiple of this.

    def nearest(self, side: float) -> int:
        return min(max(1, round(side / self.multiple)) * self.multiple, self.max_side or MAX_SIDE)

    def longest_clip(self, frames: int) -> int:
        """The most frames, up to `frames`, that the model takes."""
        return frames - (frames - 1) % self.frame_multiple


def buckets_in(spec: RunSpec, canvas: Canvas) -> list[Shape]:
    """Every bucket that the spec's datasets could use, at its greatest length. The one with the most pixels is last."""
    datasets = (*spec.datasets, *spec.validation.datasets)
    shapes = {Shape(*size, each.frames or 1) for each in datasets for size in buckets_of(each, canvas)}
    return sorted(shapes, key=lambda shape: (math.prod(shape), shape))


def buckets_of(dataset: DatasetSpec, canvas: Canvas) -> list[Size]:
    first, *others = buckets_for(dataset.resolution, canvas)
    if dataset.crop == "square" and first.width != first.height:
        raise ValueError(f"{first} is not the square that `crop` asks for")
    if dataset.crop == "square" or _parse(dataset.resolution, canvas)[1]:
        return [first]
    if dataset.sizing != "shorter-edge":
        return [first, *others]
    side, stride = first.width, canvas.nearest(first.width / 16)
    longer = range(side + stride, min(2 * side, canvas.max_side or MAX_SIDE) + 1, stride)
    return [first, *(bucket for long in longer for bucket in (Size(side, long), Size(long, side)))]


def buckets_for(resolution: str, canvas: Canvas) -> list[Size]:
    """`WxH` is that one size. Otherwise: sizes of about that area from 1:4 to 4:1, the square first."""
    width, height = _parse(resolution, canvas)
    if height is not None:
        return [_exact(width, height, canvas)]
    side = canvas.nearest(width)
    stride = canvas.nearest(side / 16)
    buckets = [Size(side, side)]
    for short in range(side - stride, math.ceil(side / 2) - 1, -stride):
        long = side + round((side * side / short - side) / stride) * stride
        if long <= (canvas.max_side or MAX_SIDE):
            buckets += [Size(short, long), Size(long, short)]
    return buckets


def sizes_for(resolutions: str, canvas: Canvas) -> list[Size]:
    """Parses the comma-separated sizes of validation images."""
    sides = (_parse(resolution, canvas) for resolution in resolutions.split(","))
    return list(dict.fromkeys(_exact(width, height or width, canvas) for width, height in sides))


def nearest_bucket(source: Size, buckets: Sequence[Size]) -> Size:
    return min(buckets, key=lambda bucket: abs(math.log(bucket.width * source.height / (bucket.height * source.width))))


def crop_of(source: Size, bucket: Size, place: int = CENTRE) -> tuple[Size, int, int]:
    """The size at which `source` just covers `bucket`, and the left and top of the crop in it."""
    scale = max(bucket.width / source.width, bucket.height / source.height)
    scaled = Size(round(source.width * scale), round(source.height * scale))
    left, top = ((have - need) * place // (CROP_PLACES - 1) for have, need in zip(scaled, bucket, strict=True))
    return scaled, left, top


def crop_loss(source: Size, bucket: Size) -> float:
    """The fraction of the image that is lost to cropping."""
    ratio = bucket.width * source.height / (bucket.height * source.width)
    return 1 - min(ratio, 1 / ratio)


def least_size(dataset: DatasetSpec, canvas: Canvas) -> tuple[int, float]:
    """The shortest side, and the fewest pixels, that an image may have."""
    if not (text := dataset.min_size.strip()):
        return min(buckets_for(dataset.resolution, canvas)[0]) // 8, 0
    if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", text):
        raise ValueError(f"{text!r} is not a side in pixels (512) or megapixels with a decimal point (0.25)")
    return (0, float(text) * MEGAPIXEL_SIDE**2) if "." in text else (int(text), 0)


def _parse(resolution: str, canvas: Canvas) -> tuple[int, int | None]:
    text = resolution.strip().lower()
    if exact := re.fullmatch(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})", text):
        return int(exact[1]), int(exact[2])
    if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", text) or float(text) == 0:
        raise ValueError(f"{resolution!r} is not a side (1024), megapixels (1.0) or WIDTHxHEIGHT (1216x832)")
    number = float(text)
    side = canvas.nearest(math.sqrt(number) * MEGAPIXEL_SIDE) if number < MAX_MEGAPIXELS else round(number)
    if side > (limit := canvas.max_side or MAX_SIDE):
        raise ValueError(f"{side} pixels is more than this model's largest side, {limit}")
    return side, None


def _exact(width: int, height: int, canvas: Canvas) -> Size:
    size, nearest = Size(width, height), Size(canvas.nearest(width), canvas.nearest(height))
    if size != nearest:
        limit = canvas.max_side or MAX_SIDE
        rule = f"this model takes sides that are multiples of {canvas.multiple}, up to {limit}"
        raise ValueError(f"{rule}; the nearest to {size} is {nearest}")
    return size


def generated_shapes(spec: RunSpec, canvas: Canvas) -> list[Shape]:
    """The shapes of the validation images, and of the class images that the run generates."""
    stills = (Shape(*size) for each in spec.datasets if each.generate for size in sizes_for(each.resolution, canvas))
    validation = spec.validation
    return [*(Shape(*size, validation.frames or 1) for size in sizes_for(validation.resolution, canvas)), *stills]

"""Image sizes: what a resolution means, the buckets that it gives, and how an image is cut to fit one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MEGAPIXEL_SIDE = 1024
LARGEST_MEGAPIXELS = 8  # No model trains on sides this short, so a smaller number is megapixels.
LARGEST_SIDE = 8192


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Canvas:
    """The pixel sizes that a model takes."""

    multiple: int
    native_side: int
    max_side: int | None = None

    def nearest(self, side: float) -> int:
        return min(max(1, round(side / self.multiple)) * self.multiple, self.max_side or LARGEST_SIDE)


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
        if long <= (canvas.max_side or LARGEST_SIDE):
            buckets += [Size(short, long), Size(long, short)]
    return buckets


def size_for(resolution: str, canvas: Canvas) -> Size:
    """The one size of a validation image."""
    width, height = _parse(resolution, canvas)
    return _exact(width, height or width, canvas)


def nearest_bucket(source: Size, buckets: Sequence[Size]) -> Size:
    return min(buckets, key=lambda bucket: abs(math.log(bucket.width * source.height / (bucket.height * source.width))))


def centre_crop(source: Size, bucket: Size) -> tuple[Size, int, int]:
    """The size at which `source` just covers `bucket`, and the left and top of the crop in it."""
    scale = max(bucket.width / source.width, bucket.height / source.height)
    scaled = Size(round(source.width * scale), round(source.height * scale))
    return scaled, (scaled.width - bucket.width) // 2, (scaled.height - bucket.height) // 2


def _parse(resolution: str, canvas: Canvas) -> tuple[int, int | None]:
    text = resolution.strip().lower()
    if exact := re.fullmatch(r"(\d{1,9})\s*[x\N{MULTIPLICATION SIGN}]\s*(\d{1,9})", text):
        return int(exact[1]), int(exact[2])
    if not re.fullmatch(r"\d{0,9}\.?\d{1,9}", text) or float(text) == 0:
        raise ValueError(f"{resolution!r} is not a side (1024), megapixels (1.0) or WIDTHxHEIGHT (1216x832)")
    number = float(text)
    side = canvas.nearest(math.sqrt(number) * MEGAPIXEL_SIDE) if number < LARGEST_MEGAPIXELS else round(number)
    if side > (limit := canvas.max_side or LARGEST_SIDE):
        raise ValueError(f"{side} pixels is more than this model's largest side, {limit}")
    return side, None


def _exact(width: int, height: int, canvas: Canvas) -> Size:
    size, nearest = Size(width, height), Size(canvas.nearest(width), canvas.nearest(height))
    if size != nearest:
        limit = canvas.max_side or LARGEST_SIDE
        rule = f"this model takes sides that are multiples of {canvas.multiple}, up to {limit}"
        raise ValueError(f"{rule}; the nearest to {size} is {nearest}")
    return size

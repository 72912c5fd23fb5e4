"""Digits in Pillow's built-in font, with random slant, size, position and weight, so that no download is needed."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

SIDE, COUNT = 32, 1000
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
INKS = {"white": (1.0, 1.0, 1.0), "orange": (1.0, 0.5, 0.0)}
DRAWN_SIDE = 4 * SIDE  # Drawn large and scaled down, for smooth edges.


def digit_images(ink: str) -> tuple[NDArray[np.uint8], list[str]]:
    """(count, side, side, 3) on black, with each image's caption."""
    return (_greys()[..., None] * INKS[ink]).astype(np.uint8), [WORDS[index % 10] for index in range(COUNT)]


def write_digits(folder: Path, ink: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, (image, caption) in enumerate(zip(*digit_images(ink), strict=True)):
        Image.fromarray(image).save(folder / f"{index:04d}.png")
        (folder / f"{index:04d}.txt").write_text(caption)


@cache
def _greys() -> NDArray[np.uint8]:
    random = np.random.default_rng(0)
    return np.array([_drawn(index % 10, random) for index in range(COUNT)])


def _drawn(digit: int, random: np.random.Generator) -> Image.Image:
    image, font = Image.new("L", (DRAWN_SIDE, DRAWN_SIDE)), ImageFont.load_default(int(random.integers(112, 132)))
    x, y = DRAWN_SIDE / 2 + random.uniform(-5, 5, 2)
    ImageDraw.Draw(image).text((x, y), str(digit), 255, font, anchor="mm", stroke_width=int(random.integers(3, 7)))
    return image.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR).resize((SIDE, SIDE), Image.Resampling.BOX)

"""The 1,797 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI Machine Learning Repository)."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from sklearn.datasets import load_digits

SIDE = 32
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
INKS = {"white": (1.0, 1.0, 1.0), "orange": (1.0, 0.5, 0.0)}


def digit_images(ink: str) -> tuple[NDArray[np.uint8], list[str]]:
    """(count, side, side, 3) on black, with each image's caption."""
    digits = load_digits()
    small = (digits.images / 16 * 255).astype(np.uint8)
    greys = np.array([Image.fromarray(image).resize((SIDE, SIDE), Image.Resampling.BICUBIC) for image in small])
    return (greys[..., None] * INKS[ink]).astype(np.uint8), [WORDS[label] for label in digits.target]


def write_digits(folder: Path, ink: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, (image, caption) in enumerate(zip(*digit_images(ink), strict=True)):
        Image.fromarray(image).save(folder / f"{index:04d}.png")
        (folder / f"{index:04d}.txt").write_text(caption)

"""Small folders of captioned images."""

from pathlib import Path

import numpy as np
from PIL import Image

CASES = Path(__file__).parents[1] / "cases"
MIXED_SIZES = ((32, 32), (40, 40), (64, 32), (30, 60), (33, 31), (70, 36), (48, 48))
CAPTIONS = ("a red fox", "a blue owl", "a picture")


def picture(size, seed):
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def write_images(folder, sizes=MIXED_SIZES, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for index, size in enumerate(sizes):
        picture(size, (seed, index)).save(folder / f"{index:03d}.png")
        (folder / f"{index:03d}.txt").write_text(CAPTIONS[index % len(CAPTIONS)])
    return folder


def write_edits(folder, sizes=((32, 32),) * 4, reference_sizes=((64, 64),), seed=0):
    """Targets in `after`, and a folder of references for each size. Returns the dataset's spec."""
    dataset = {"path": str(write_images(folder / "after", sizes, seed)), "resolution": 32, "references": []}
    for number, size in enumerate(reference_sizes, 1):
        (references := folder / f"before-{number}").mkdir()
        for index in range(len(sizes)):
            picture(size, (seed, index, number)).save(references / f"{index:03d}.png")
        dataset["references"].append(str(references))
    return dataset

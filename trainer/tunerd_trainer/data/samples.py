"""A sample is a target image, its paired images and its captions. A view picks one caption, crop and flip."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tunerd_trainer.core.buckets import CENTRE, CROP_PLACES, Size
from tunerd_trainer.data.sources.entries import Location

TARGET = "target"  # The role of the image that the model learns to generate.


class Asset(NamedTuple):
    location: Location
    sha256: str
    role: str = TARGET


class Sample(NamedTuple):
    assets: tuple[Asset, ...]  # The target comes first.
    captions: tuple[str, ...]
    source: Size  # The size of the target image in its file.
    bucket: Size
    dataset: int = 0
    repeats: int = 1  # From a kohya-style folder. Excludes the dataset's `repeats`, which can change without a scan.
    random_crop: bool = False
    flip: bool = False
    background: str = "white"

    @property
    def target(self) -> Asset:
        return self.assets[0]


class Crop(NamedTuple):
    """One asset, with everything that determines the pixels that the model gets from it."""

    asset: Asset
    background: str  # Shows through transparency.
    source: Size
    bucket: Size
    place: int
    flipped: bool


class View(NamedTuple):
    sample: Sample
    caption: str
    place: int = CENTRE  # The crop's position along the side that is too long.
    flipped: bool = False  # The flip is applied before the crop.

    def crops(self) -> list[Crop]:
        """One per asset. A control image gets its target's crop and flip, and a black background like an edge map."""
        sample, geometry = self.sample, (self.sample.source, self.sample.bucket, self.place, self.flipped)
        return [Crop(each, sample.background if each.role == TARGET else "black", *geometry) for each in sample.assets]


def plain_view(sample: Sample) -> View:
    return View(sample, sample.captions[0])


def covering_views(sample: Sample) -> Iterator[View]:
    """Yields views that together cover every caption, crop and flip of the sample."""
    crops = range(CROP_PLACES) if sample.random_crop else [CENTRE]
    for crop, flipped in product(crops, {False, sample.flip}):
        yield View(sample, sample.captions[0], crop, flipped)
    yield from (View(sample, caption) for caption in sample.captions[1:])

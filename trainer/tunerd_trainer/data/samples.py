"""A sample is its images by role, with its captions. A view is one way in which training shows it."""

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
    source: Size  # Of the target's file.
    bucket: Size
    dataset: int = 0
    repeats: int = 1  # Its own, from a kohya-style folder. The dataset's can change without a scan.
    random_crop: bool = False
    flip: bool = False
    background: str = "white"

    @property
    def target(self) -> Asset:
        return self.assets[0]


class Crop(NamedTuple):
    """One asset, with all that decides the pixels that the model gets from it."""

    asset: Asset
    background: str  # Shows through transparency.
    source: Size
    bucket: Size
    place: int
    flipped: bool


class View(NamedTuple):
    sample: Sample
    caption: str
    place: int = CENTRE  # Of the crop, along the side that is too long.
    flipped: bool = False  # Before it is cropped.

    def crops(self) -> list[Crop]:
        """One for each asset. A control image takes its target's crop and flip, on black, as an edge map is."""
        sample, geometry = self.sample, (self.sample.source, self.sample.bucket, self.place, self.flipped)
        return [Crop(each, sample.background if each.role == TARGET else "black", *geometry) for each in sample.assets]


def plain_view(sample: Sample) -> View:
    return View(sample, sample.captions[0])


def covering_views(sample: Sample) -> Iterator[View]:
    """Between them they have each of its captions, and each of its crops and flips."""
    crops = range(CROP_PLACES) if sample.random_crop else [CENTRE]
    for crop, flipped in product(crops, {False, sample.flip}):
        yield View(sample, sample.captions[0], crop, flipped)
    yield from (View(sample, caption) for caption in sample.captions[1:])

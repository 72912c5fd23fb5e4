"""A sample is a target image or video, its paired images and its captions. A view is one way to train on it."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tunerd_proto.dataset_files import ALPHA, CONTROL, MASK, REFERENCE
from tunerd_trainer.core.buckets import CENTRE, CROP_PLACES, Shape, Size, crop_loss
from tunerd_trainer.core.clips import Clip, Span
from tunerd_trainer.data.sources.entries import Location

TARGET = "target"  # The role of the image that the model learns to generate.
MASK_ROLES = (MASK, ALPHA)
MAX_MISALIGNMENT = 0.02  # As a fraction of a side. A paired image may be a smaller copy with rounded sides.


class Geometry(NamedTuple):
    source: Size  # In the file.
    bucket: Size  # As the model gets it.


class Asset(NamedTuple):
    location: Location
    sha256: str
    role: str = TARGET
    geometry: Geometry | None = None  # Only a reference has its own.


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
    clip: Clip | None = None  # If the target is a video.

    @property
    def target(self) -> Asset:
        return self.assets[0]

    @property
    def shape(self) -> Shape:
        return Shape(*self.bucket, self.clip.frames if self.clip else 1)


class Crop(NamedTuple):
    """One asset, with everything that determines the pixels that the model gets from it."""

    asset: Asset
    background: str  # Shows through transparency.
    source: Size
    bucket: Size
    place: int
    flipped: bool
    span: Span | None = None  # If the asset is a video.

    @property
    def shape(self) -> Shape:
        return Shape(*self.bucket, self.span.frames if self.span else 1)


class View(NamedTuple):
    sample: Sample
    caption: str
    place: int = CENTRE  # The crop's position along the side that is too long.
    flipped: bool = False  # The flip is applied before the crop.
    start: int = 0  # Which of a clip's starts.

    def crops(self) -> list[Crop]:
        """One per asset, each with the target's flip."""
        return [self._crop(asset) for asset in self.sample.assets]

    def references(self) -> tuple[Crop, ...]:
        return tuple(self._crop(asset) for asset in self.sample.assets if asset.role == REFERENCE)

    def _crop(self, asset: Asset) -> Crop:
        sample = self.sample
        geometry = asset.geometry or Geometry(sample.source, sample.bucket)
        place = self.place if are_aligned(geometry.source, sample.source) else CENTRE
        background = "black" if asset.role in (CONTROL, *MASK_ROLES) else sample.background  # As in an edge map.
        span = sample.clip.span(self.start) if sample.clip and asset.role == TARGET else None
        return Crop(asset, background, *geometry, place, self.flipped, span)


def are_aligned(first: Size, second: Size) -> bool:
    """True if two images have one aspect ratio, so that the same crop shows the same part of each."""
    return crop_loss(first, second) <= MAX_MISALIGNMENT


def plain_view(sample: Sample) -> View:
    return View(sample, sample.captions[0])


def covering_views(sample: Sample) -> Iterator[View]:
    """Yields views that together cover every caption, crop, flip and start of the sample."""
    crops = range(CROP_PLACES) if sample.random_crop else [CENTRE]
    # A text encoder may see the references, and each caption is then encoded with each of their crops and flips.
    combined = len(sample.captions) if any(asset.role == REFERENCE for asset in sample.assets) else 1
    starts = range(len(sample.clip.starts) if sample.clip else 1)
    for caption, crop, flipped, start in product(sample.captions[:combined], crops, {False, sample.flip}, starts):
        yield View(sample, caption, crop, flipped, start)
    yield from (View(sample, caption) for caption in sample.captions[combined:])

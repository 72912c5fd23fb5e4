"""Reads scanned images again, and sees that they are still the same."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby

from PIL import Image

from tunerd_trainer.data.images import decode, framed
from tunerd_trainer.data.samples import Sample, View
from tunerd_trainer.problems import refusal
from tunerd_trainer.sources.entries import Location
from tunerd_trainer.sources.listing import readers
from tunerd_trainer.storage.paths import Storage
from tunerd_trainer.threads import map_ahead

# Each may hold an image of the greatest size, which is a few gigabytes.
READING_THREADS = 4


def images_of(storage: Storage, views: Sequence[View]) -> Iterator[Image.Image]:
    """`views` are in the order of their locations. All the crops of an image come from one reading of it."""
    groups = [list(group) for _, group in groupby(views, lambda view: view.sample)]
    reads = readers(storage, [group[0].sample.location for group in groups])
    return chain.from_iterable(map_ahead(lambda pair: _crops(*pair), zip(groups, reads, strict=True), READING_THREADS))


def conditioning_of(storage: Storage, views: Sequence[View]) -> Iterator[Image.Image]:
    """Each is cropped and mirrored as its view is. Black shows through transparency, as in an edge map."""

    def swapped(sample: Sample) -> Sample:
        location = Location(sample.conditioning)
        return sample._replace(location=location, sha256=sample.conditioning_sha256, background="black")

    return images_of(storage, [view._replace(sample=swapped(view.sample)) for view in views])


def _crops(views: Sequence[View], read: Callable[[], bytes]) -> list[Image.Image]:
    sample = views[0].sample
    try:
        data = read()
    except OSError:
        data = b""
    if hashlib.sha256(data).hexdigest() != sample.sha256:
        reason = f"{sample.location} must be encoded, but has changed or gone since it was scanned."
        raise refusal("SOURCE_CHANGED", reason, "Put the file back, or swap the run to its data as it is now.")
    image = decode(str(sample.location), data, sample.background)
    return [framed(image, view) for view in views]

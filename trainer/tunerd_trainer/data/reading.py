"""Reads scanned images again, and sees that they are still the same."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

from PIL import Image

from tunerd_trainer.data.images import framed
from tunerd_trainer.data.samples import View
from tunerd_trainer.problems import refusal
from tunerd_trainer.sources.listing import readers
from tunerd_trainer.storage.paths import Storage
from tunerd_trainer.threads import map_ahead

# Each may hold an image of the greatest size, which is a few gigabytes.
READING_THREADS = 4


def images_of(storage: Storage, views: Sequence[View]) -> Iterator[Image.Image]:
    """`views` are in the order of their locations."""
    reads = readers(storage, [view.sample.location for view in views])
    return map_ahead(lambda pair: _unchanged(*pair), zip(views, reads, strict=True), READING_THREADS)


def _unchanged(view: View, read: Callable[[], bytes]) -> Image.Image:
    try:
        data = read()
    except OSError:
        data = b""
    if hashlib.sha256(data).hexdigest() != view.sample.sha256:
        reason = f"{view.sample.location} must be encoded, but has changed or gone since it was scanned."
        raise refusal("SOURCE_CHANGED", reason, "Put the file back, or start a new run.")
    return framed(data, view)

"""Reads scanned images again, and checks that they have not changed."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby

from PIL import Image

from tunerd_proto.dataset_files import ALPHA
from tunerd_trainer.core.threads import map_ahead
from tunerd_trainer.data.images import decode, decode_mask, framed
from tunerd_trainer.data.samples import MASK_ROLES, Crop
from tunerd_trainer.data.sources.listing import readers, reading_order
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.paths import Storage

READING_THREADS = 4  # Few, since each may decode an image of the maximum size, which takes a few gigabytes.


def read_in_order(storage: Storage, crops: Iterable[Crop]) -> Iterator[tuple[Crop, Image.Image]]:
    """Each distinct crop with its pixels, in the order that is fastest to read."""
    ordered = sorted(dict.fromkeys(crops), key=lambda crop: reading_order(crop.asset.location))
    return zip(ordered, read_crops(storage, ordered), strict=True)


def read_crops(storage: Storage, crops: Sequence[Crop]) -> Iterator[Image.Image]:
    """Reads each image, and each column of a table of images, once if `crops` are sorted by `reading_order`."""
    groups = [list(group) for _, group in groupby(crops, lambda crop: (crop.asset, crop.background))]
    reads = readers(storage, [group[0].asset.location for group in groups])
    return chain.from_iterable(map_ahead(lambda pair: _crop(*pair), zip(groups, reads, strict=True), READING_THREADS))


def _crop(crops: Sequence[Crop], read: Callable[[], bytes]) -> list[Image.Image]:
    asset = crops[0].asset
    try:
        data = read()
    except OSError:
        data = b""
    if hashlib.sha256(data).hexdigest() != asset.sha256:
        reason = f"{asset.location} must be encoded, but has changed or been removed since the dataset was scanned."
        raise refusal("SOURCE_CHANGED", reason, "Restore the file, or swap the run to the dataset as it is now.")
    if asset.role in MASK_ROLES:
        image = decode_mask(str(asset.location), data, from_alpha=asset.role == ALPHA)
    else:
        image = decode(str(asset.location), data, crops[0].background)
    return [framed(image, crop) for crop in crops]

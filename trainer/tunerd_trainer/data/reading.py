"""Reads scanned images and videos again, and checks that they have not changed."""

import hashlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, groupby

from PIL import Image

from tunerd_proto.dataset_files import ALPHA
from tunerd_trainer.core.clips import MAX_FRAMES
from tunerd_trainer.core.threads import map_ahead
from tunerd_trainer.data.images import decode, decode_mask, framed
from tunerd_trainer.data.samples import MASK_ROLES, Asset, Crop
from tunerd_trainer.data.sources.listing import readers, reading_order
from tunerd_trainer.data.videos import open_video
from tunerd_trainer.problems import refusal
from tunerd_trainer.storage.paths import Storage

READING_THREADS = 4  # Few, since each may decode an image of the maximum size, which takes a few gigabytes.
READ_AHEAD_PIXELS = 2**29  # Of the clips that are decoded before they are wanted: 2 GiB.

Frames = list[Image.Image]


def read_in_order(storage: Storage, crops: Iterable[Crop]) -> Iterator[tuple[Crop, Image.Image]]:
    """Each distinct crop with its pixels, in the order that is fastest to read. A clip gives its first frame."""
    return ((crop, first) for crop, (first,) in read_frames_in_order(storage, crops, at_most=1))


def read_crops(storage: Storage, crops: Sequence[Crop]) -> Iterator[Image.Image]:
    return (first for (first,) in read_frames(storage, crops, at_most=1))


def read_frames_in_order(
    storage: Storage, crops: Iterable[Crop], at_most: int = MAX_FRAMES
) -> Iterator[tuple[Crop, Frames]]:
    ordered = sorted(dict.fromkeys(crops), key=lambda crop: reading_order(crop.asset.location))
    return zip(ordered, read_frames(storage, ordered, at_most), strict=True)


def read_frames(storage: Storage, crops: Sequence[Crop], at_most: int = MAX_FRAMES) -> Iterator[Frames]:
    """Each crop's one image, or `at_most` evenly spaced frames of its clip.

    Reads each image, and each column of a table of images, once if `crops` are sorted by `reading_order`.
    """
    groups = [list(group) for _, group in groupby(crops, lambda crop: (crop.asset, crop.background))]
    reads = readers(storage, [group[0].asset.location for group in groups])

    def tasks() -> Iterator[Callable[[], list[Frames]]]:
        for group, read in zip(groups, reads, strict=True):
            if group[0].span:  # A task for each crop, since all of a video's would take gigabytes together.
                data = _shared(partial(_unchanged, group[0].asset, read))
                yield from (partial(_crop_video, crop, data, at_most) for crop in group)
            else:
                yield partial(_crop_image, group, read)

    largest = max((math.prod(crop.bucket) * min(crop.span.frames, at_most) for crop in crops if crop.span), default=1)
    threads = min(READING_THREADS, max(1, READ_AHEAD_PIXELS // (2 * largest)))
    return chain.from_iterable(map_ahead(lambda task: task(), tasks(), threads))


def _shared(read: Callable[[], bytes]) -> Callable[[], bytes]:
    """Reads once, however many threads ask at the same time."""
    lock, read_once = threading.Lock(), cache(read)

    def shared() -> bytes:
        with lock:
            return read_once()

    return shared


def _crop_image(crops: Sequence[Crop], read: Callable[[], bytes]) -> list[Frames]:
    data = _unchanged(asset := crops[0].asset, read)
    if asset.role in MASK_ROLES:
        image = decode_mask(str(asset.location), data, from_alpha=asset.role == ALPHA)
    else:
        image = decode(str(asset.location), data, crops[0].background)
    return [[framed(image, crop)] for crop in crops]


def _crop_video(crop: Crop, read: Callable[[], bytes], at_most: int) -> list[Frames]:
    assert crop.span
    video = open_video(crop.asset.location, read(), crop.span.fps)
    assert video
    return [[framed(each, crop) for each in video.pictures(crop.span, crop.bucket, crop.background, at_most)]]


def _unchanged(asset: Asset, read: Callable[[], bytes]) -> bytes:
    try:
        data = read()
    except OSError:
        data = b""
    if hashlib.sha256(data).hexdigest() != asset.sha256:
        reason = f"{asset.location} must be encoded, but has changed or been removed since the dataset was scanned."
        raise refusal("SOURCE_CHANGED", reason, "Restore the file, or swap the run to the dataset as it is now.")
    return data

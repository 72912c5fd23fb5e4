"""What a scan reads from one file. Each result is a list, so that the scan's cache can keep it as JSON."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from tunerd_proto.dataset_files import SIGNATURE, is_video
from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.buckets import Canvas
from tunerd_trainer.core.clips import clip_of
from tunerd_trainer.core.text import MAX_CAPTION_FILE, decode_text
from tunerd_trainer.data.embedded_captions import embedded_caption
from tunerd_trainer.data.images import LFS_POINTER, decode, decode_mask
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.data.videos import open_video
from tunerd_trainer.storage.interface import File, without_upload
from tunerd_trainer.storage.paths import Storage

Source = tuple[Location, Callable[[], bytes]]


def read_image(source: Source) -> list[Any]:
    """The SHA-256, the width and the height."""
    location, read = source
    data = read()
    return [hashlib.sha256(data).hexdigest(), *decode(str(location), data).size]


def read_captioned_image(source: Source, code_page: str, *, is_optional: bool) -> list[Any]:
    """As `read_image`, followed by the caption in the file's metadata. If it `is_optional`, the file may have none."""
    location, read = source
    data = read()
    found = read_image((location, lambda: data))
    with suppress(ValueError) if is_optional else nullcontext():
        found.append(embedded_caption(data, code_page))
    return found


def read_image_or_video(
    source: Source, read_still: Callable[[Source], list[Any]], dataset: DatasetSpec, canvas: Canvas
) -> list[Any]:
    """As `read_still`. For a video, that is followed by its clip, its duration and its own frame rate."""
    location, read = source
    if not (data := read()) and is_video(location.path) and location.path != without_upload(location.path):
        raise ValueError("the video is empty or was not uploaded; upload it with a spec that names the model")
    if not (video := open_video(location, data, dataset.fps)):
        if is_video(str(location)) and data and not data.startswith(LFS_POINTER) and not SIGNATURE.match(data):
            raise ValueError("the file is not a video in a known format; convert it to MP4")
        return read_still((location, lambda: data))
    clip = clip_of(video.seconds, dataset, canvas)
    size, *_ = map(video.size_of, clip.spans())
    facts = {"clip": clip, "seconds": video.seconds, "fps": video.frame_count / video.seconds}
    return [hashlib.sha256(data).hexdigest(), *size, facts]


def read_mask(source: Source, *, from_alpha: bool) -> list[Any]:
    """As `read_image`, followed by the darkest and the brightest value."""
    location, read = source
    mask = decode_mask(str(location), data := read(), from_alpha=from_alpha)
    return [hashlib.sha256(data).hexdigest(), *mask.size, *mask.getextrema()]


def read_caption(file: File, storage: Storage, code_page: str) -> list[Any]:
    """The text and its encoding."""
    if file.size > MAX_CAPTION_FILE:
        raise ValueError("the file is over 1 MiB")
    return list(decode_text(storage.read(file.path), code_page))

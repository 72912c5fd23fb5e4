"""What a scan reads from one file. Each result is a list, so that the scan's cache can keep it as JSON."""

import hashlib
import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from tunerd_proto.v1 import DatasetSpec
from tunerd_trainer.core.text import MAX_CAPTION_FILE, decode_text
from tunerd_trainer.data.embedded_captions import embedded_caption
from tunerd_trainer.data.images import decode, decode_mask
from tunerd_trainer.data.sources.cells import cell_of, variants_in
from tunerd_trainer.data.sources.entries import Location
from tunerd_trainer.storage.interface import File
from tunerd_trainer.storage.paths import Storage

JSON_CAPTION_KEYS = ("caption", "text", "prompt")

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


def captions_in(text: str, dataset: DatasetSpec) -> tuple[str, ...]:
    """The variants in a caption file. JSON with no caption key is itself the caption, as a structured prompt is."""
    if dataset.captions.lower() == ".json":
        try:
            record = json.loads(text, strict=False)
        except (ValueError, RecursionError):
            raise ValueError("the caption file is not JSON") from None
        keys = [dataset.caption_column] if dataset.caption_column else JSON_CAPTION_KEYS
        if isinstance(record, dict) and (key := next((key for key in keys if key in record), dataset.caption_column)):
            return variants_in(cell_of(record, key))
    return tuple(text.splitlines()) if dataset.caption_per_line else (text,)
